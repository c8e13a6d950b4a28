"""Random numbers. Each is a hash of the seed and of its position, so devices agree on every bit.

They use only integer ops, and float sums and products, which all devices round alike.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import FLOAT32, FLOATS, INT32, INT64, INTEGERS, Array, DType
from xgraph.ir.node import Op, check_limits
from xgraph.ops.method import DimLike, common_dtype, method

if TYPE_CHECKING:
    import numpy.typing as npt

    from xgraph.value import Value

#: Numbers the runs of the reference session that is running.
RUNS: ContextVar[Iterator[int]] = ContextVar("runs", default=itertools.repeat(0))  # noqa: B039

#: How many runs of the session have read it before.
RUN_COUNT = Op("run_count", lambda: ((), INT64), lambda: next(RUNS.get()), is_opaque=True)
#: Another number for each node, run and session.
ENTROPY = Op(
    "entropy", lambda: ((), INT64), lambda: np.frombuffer(os.urandom(8), INT64)[0], is_opaque=True
)

#: SplitMix64's step and multipliers, as signed numbers.
_STEP, _FIRST, _SECOND = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15
_FRACTION_BITS, _SEGMENT_BITS = 23, 8


def _scrambled(bits: Value) -> Value:
    bits = (bits ^ bits.shift_right_logical(30)) * _FIRST
    bits = (bits ^ bits.shift_right_logical(27)) * _SECOND
    return bits ^ bits.shift_right_logical(31)


def _random_bits(seed: Value, shape: Shape) -> Value:
    """SplitMix64's sequence from the scrambled seed, so that close seeds give unrelated numbers."""
    common_dtype(INTEGERS, seed)
    if dims.differ(seed.element_count, 1):
        raise Error(f"the seed must be one integer, not {seed.signature}")
    check_limits(shape)
    state = _scrambled(seed.reshape(()).astype(INT64)) + _STEP
    for axis, size in enumerate(shape):
        offsets = seed.new_range(0, size, dims.product(shape[axis + 1 :]))
        state = state.expand_dims(-1) + offsets * _STEP
    return _scrambled(state)


def seed_of_run(seed: Value) -> Value:
    """A seed for each run of a session, in a sequence that `seed` decides."""
    return _random_bits(seed, ()) + seed.apply(RUN_COUNT)


def _fraction(bits: Value, count: int) -> Value:
    """The lowest bits as a float32 from 0 up to 1."""
    return (bits & (1 << count) - 1).astype(FLOAT32) * 2.0**-count


def _float_dtype(dtype: npt.DTypeLike) -> DType:
    if (result := dtypes.as_dtype(dtype)) not in FLOATS:
        raise Error(f"dtype must be a float type, not {result}")
    return result


@functools.cache
def _normal_quantiles() -> Array:
    """The sizes that normal numbers exceed with probability 1, down to 2^-32.

    Each halving of that probability is cut into equal segments.
    """
    from statistics import NormalDist  # Slow to import, and seldom needed.

    halvings, segment = np.divmod(np.arange((32 << _SEGMENT_BITS) + 1), 1 << _SEGMENT_BITS)
    chances = 0.5**halvings * (1 - segment / (2 << _SEGMENT_BITS))
    return np.array([abs(NormalDist().inv_cdf(chance / 2)) for chance in chances], FLOAT32)


class RandomOps:
    __slots__ = ()

    @method
    def random_uniform(
        seed: Value, shape: DimLike | Sequence[DimLike], dtype: npt.DTypeLike = np.float32
    ) -> Value:
        """Numbers from 0 up to 1, without 1. One integer seed gives the same on every device."""
        result = _float_dtype(dtype)
        bits = _random_bits(seed, dims.as_shape(shape)).astype(INT32)
        return _fraction(bits, ml_dtypes.finfo(result).nmant + 1).astype(result)  # type: ignore[no-untyped-call]

    @method
    def random_normal(
        seed: Value, shape: DimLike | Sequence[DimLike], dtype: npt.DTypeLike = np.float32
    ) -> Value:
        """Normal numbers with mean 0 and deviation 1. The seed is as for `random_uniform`."""
        bits, quantiles = _random_bits(seed, dims.as_shape(shape)), _normal_quantiles()
        high = (bits >> 32).astype(INT32)
        halvings = (bits.astype(INT32) | 1).count_leading_zeros()
        segment = halvings << _SEGMENT_BITS | high >> _FRACTION_BITS & (1 << _SEGMENT_BITS) - 1
        start, rise = (seed.lift(table).take(segment) for table in (quantiles, np.diff(quantiles)))
        size = start + rise * _fraction(high, _FRACTION_BITS)
        return (high < 0).where(-size, size).astype(_float_dtype(dtype))
