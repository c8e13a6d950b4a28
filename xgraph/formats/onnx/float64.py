"""Graphs have no float64, so such a tensor must be gone by the time that the model runs.

Arithmetic on constants and on sizes is done at import. Any other tensor may only be moved, and the
cast that ends its path is then done first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np
import onnx

from xgraph.compiler.rewrite import size_arithmetic, sizes
from xgraph.errors import Error
from xgraph.formats.onnx.node_lists import MOVES
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import FLOAT32, INT64, Array, DType
from xgraph.ops.elementwise import cast_array
from xgraph.value import Value

FLOAT64: DType = np.dtype(np.float64)
UNSUPPORTED = (
    "float64 is supported only for arithmetic on constants and sizes, and for tensors that are"
    " moved and then cast to floats or integers"
)
_MAX_COMPUTED = 1 << 24


@attrs.frozen(eq=False)
class Float64:
    """A float64 tensor, as what casts would make of it."""

    single: Value
    whole: Value
    #: Its exact elements, if sizes alone decide them.
    numbers: Array | None
    dtype: ClassVar[DType] = FLOAT64

    @classmethod
    def of(cls, x: Float64 | Value | Array) -> Float64:
        if isinstance(x, Float64):
            return x
        if isinstance(x, Value):
            return cls(x.astype(FLOAT32), x.astype(INT64), sizes.numbers_in(x))
        with np.errstate(all="ignore"):
            single, whole = x.astype(FLOAT32), cast_array(x, dtype=INT64.name)
        small = x.size <= sizes.MAX_ELEMENTS and np.isfinite(x).all()
        numbers = sizes.each(size_arithmetic.from_constant, x.astype(object)) if small else None
        return cls(Value.new_constant(single), Value.new_constant(whole), numbers)

    def astype(self, dtype: DType) -> Value:
        if dtype in dtypes.FLOATS:
            exact = self.single if self.numbers is None else sizes.from_numbers(self.numbers)
            return exact.astype(dtype)
        if self.numbers is not None:
            convert = size_arithmetic.sign if dtype == dtypes.BOOL else size_arithmetic.truncate
            return sizes.from_sizes(sizes.each(convert, self.numbers)).astype(dtype)
        if dtype == dtypes.BOOL:
            raise Error(UNSUPPORTED)
        return self.whole.astype(dtype)


def is_float64(operand: object) -> bool:
    return isinstance(operand, Float64 | np.ndarray) and operand.dtype == FLOAT64


def apply_in_float64(
    build: Callable[[list[Any]], Any],
    operands: Sequence[Any],
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
) -> Any:
    """The results of a node with float64 operands. `build` is its rule, which takes none."""
    held = [Float64.of(x) if is_float64(x) else x for x in operands]
    singles = build([x.single if isinstance(x, Float64) else x for x in held])
    if singles is NotImplemented:
        return singles
    if not all(isinstance(result, Value) for result in singles):
        raise Error(UNSUPPORTED)
    arrays = [x.data if isinstance(x, Value) else x for x in operands if x is not None]
    if all(isinstance(array, np.ndarray) for array in arrays) and all(map(_is_small, singles)):
        return _computed(node, arrays, opsets)

    known: sizes.Known = {x.single: x.numbers for x in held if isinstance(x, Float64)}
    # A range over whole numbers is as exact as a move.
    moves = node.op_type in MOVES or (
        node.op_type == "Range"
        and all(n is not None and sizes.are_whole(n) for n in known.values())
    )
    wholes = build([x.whole if isinstance(x, Float64) else x for x in held]) if moves else None
    results: list[Float64 | Value] = []
    for index, single in enumerate(singles):
        numbers = sizes.numbers_in(single, known, float64=True)
        if numbers is None and not moves:
            raise Error(UNSUPPORTED)
        if single.dtype != FLOAT32:
            results.append(single if numbers is None else sizes.from_sizes(numbers, single.dtype))
        elif numbers is None:
            results.append(Float64(single, wholes[index], None))  # type: ignore[index]
        else:
            whole = sizes.from_sizes(sizes.each(size_arithmetic.truncate, numbers))
            results.append(Float64(sizes.from_numbers(numbers), whole, numbers))
    return tuple(results)


def _is_small(value: Value) -> bool:
    return dims.is_static(value.dims) and math.prod(map(int, value.dims)) <= _MAX_COMPUTED


def _computed(node: onnx.NodeProto, arrays: list[Any], opsets: Mapping[str, int]) -> Any:
    from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

    feeds = dict(zip(filter(None, node.input), arrays, strict=True))
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(node, dict(opsets)).run(None, feeds)
    except (RuntimeError, AssertionError, AttributeError, ImportError) as error:
        raise Error(f"cannot compute this in float64: {error!r:.200}") from None
    arrays = list(map(np.asarray, results))
    return tuple(Value.new_constant(x) if x.dtype in dtypes.ANY else x for x in arrays)
