"""Quantization parameters: real = scale * (stored - zero_point)."""

from __future__ import annotations

import functools
import operator
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import Array, DType


@attrs.frozen(init=False, eq=False, repr=False)
class Quant:
    """How stored integers map to real numbers.

    Per tensor: one scale. Per channel: one scale for each index of `axis`. Per block: one scale
    for every `block` elements of the last axis, so weights [out, in] take [out, in / block].
    Scales are positive, but those of blocks may be any finite numbers.
    """

    _scale: Array
    #: One number, if all are the same.
    _zero_point: Array
    axis: int | None
    block: int | None
    #: Tells most apart without reading the parameters, of which there may be millions.
    _summary: tuple[Any, ...] = attrs.field(init=False)

    def __init__(
        self,
        scale: npt.ArrayLike,
        zero_point: npt.ArrayLike = 0,
        axis: int | None = None,
        block: int | None = None,
    ) -> None:
        try:
            scales = dtypes.from_python(scale, dtypes.FLOAT32)
            zeros = dtypes.from_python(zero_point, dtypes.INT32)
            axis, block = (None if n is None else operator.index(n) for n in (axis, block))
        except (Error, TypeError):
            raise Error(
                "Quant: scales are numbers; zero points, axis and block, integers"
            ) from None
        self._adopt(scales, zeros, axis, block)

    @classmethod
    def adopting(
        cls, scale: Array, zero_point: Array, axis: int | None, block: int | None
    ) -> Quant:
        """Without a copy, for floats and integers of any width. Nothing may write to them."""
        quant = cls.__new__(cls)
        quant._adopt(scale.view(), zero_point.view(), axis, block)
        return quant

    def _adopt(self, scales: Array, zeros: Array, axis: int | None, block: int | None) -> None:
        if not (np.isfinite(scales).all() and (block is not None or (scales > 0).all())):
            raise Error("Quant: scales must be positive and finite in float32")
        if block is not None:
            axis = None
            if block < 1:
                raise Error(f"Quant: block must be positive, not {block}")
        elif axis is not None:
            scales = scales.reshape(-1)
        elif scales.size != 1:
            raise Error(f"Quant: {scales.size} scales need axis= or block=")
        else:
            scales = scales.reshape(())
        if zeros.size not in (1, scales.size):
            raise Error(f"Quant: {zeros.size} zero points do not match {scales.size} scales")
        is_uniform = zeros.size and (zeros == zeros.flat[0]).all()
        zeros = np.array(zeros.flat[0], dtypes.INT32) if is_uniform else zeros.reshape(scales.shape)
        scales.flags.writeable = zeros.flags.writeable = False
        self.__attrs_init__(scales, zeros, axis, block)
        first = scales.flat[:16].astype(dtypes.FLOAT32).tobytes(), *zeros.flat[:1].tolist()
        object.__setattr__(self, "_summary", (scales.shape, axis, block, *first))

    @property
    def scale(self) -> Array:
        return self._scale.astype(dtypes.FLOAT32, copy=False)

    @property
    def zero_point(self) -> Array:
        zeros = self._zero_point.astype(dtypes.INT32, copy=False)
        return zeros if zeros.shape == self._scale.shape else np.full(self._scale.shape, zeros)

    @property
    def stored_parameters(self) -> tuple[Array, Array]:
        """The scales and zero points as they are held: maybe narrow, and maybe one for all."""
        return self._scale, self._zero_point

    @property
    def per_tensor(self) -> bool:
        return self.axis is None and self.block is None and self is not DYNAMIC

    @functools.cached_property
    def has_half_scales(self) -> bool:
        """Whether each scale is exactly a float16."""
        with np.errstate(over="ignore", under="ignore"):
            return self._scale.dtype == np.float16 or bool(
                np.all(self.scale.astype(np.float16) == self.scale)
            )

    def fitted(self, shape: Shape, dtype: DType) -> Quant:
        """These parameters, checked against a tensor and with a non-negative axis."""
        if dtype not in dtypes.QUANTIZED:
            raise Error(f"{dtype} cannot be quantized; use int8, uint8, int4 or int32")
        low, high = dtypes.integer_range(dtype)
        zeros = self._zero_point
        if zeros.size and not low <= int(zeros.min()) <= int(zeros.max()) <= high:
            raise Error(f"a zero point is outside {low}..{high}, the range of {dtype}")
        expected: Shape = ()
        if self.block is not None:
            if not shape or not isinstance(shape[-1], int):
                raise Error("blocks need a last axis of fixed size")
            expected = (*shape[:-1], dims.ceil_divide(shape[-1], self.block))
        elif self.axis is not None:
            if not -len(shape) <= self.axis < len(shape):
                raise Error(f"quantization axis {self.axis} is out of range for shape {shape}")
            if self.axis < 0:
                return attrs.evolve(self, axis=self.axis + len(shape)).fitted(shape, dtype)
            expected = (shape[self.axis],)
        if self._scale.shape != expected:
            raise Error(f"shape {shape} needs scales of shape {expected}, not {self.scale.shape}")
        return self

    def spread(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The scales and zero points, shaped to broadcast against a tensor."""
        if self.block is not None:
            blocks = np.arange(shape[-1]) // self.block
            return self.scale[..., blocks], self.zero_point[..., blocks]
        if self.axis is None:
            return self.scale, self.zero_point
        along = (-1,) + (1,) * (len(shape) - 1 - self.axis)
        return self.scale.reshape(along), self.zero_point.reshape(along)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Quant)
            and self is not DYNAMIC
            and other is not DYNAMIC
            and self._summary == other._summary
            and self.scale.tobytes() == other.scale.tobytes()
            and self.zero_point.tobytes() == other.zero_point.tobytes()
        )

    def __hash__(self) -> int:
        return hash(self._summary)

    def __repr__(self) -> str:
        if self is DYNAMIC:
            return "Quant(dynamic)"
        if self.per_tensor:
            return f"Quant({self.scale!s}, {self.zero_point})"
        where = f"axis={self.axis}" if self.block is None else f"block={self.block}"
        return f"Quant({self._scale.size} scales, {where})"


def checked(quant: object) -> Quant:
    """A caller's `quant=` argument."""
    if not isinstance(quant, Quant) or quant is DYNAMIC:
        raise Error(f"quant= takes an xg.Quant with fixed parameters, not {quant!r:.60}")
    return quant


#: Marks the result of `quantize_dynamic`, whose parameters exist only at run time.
DYNAMIC = Quant(1.0)
