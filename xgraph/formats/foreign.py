"""What the importers and exporters of other projects' formats share."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from xgraph.compiler.rewrite.fold import transposed_constant
from xgraph.errors import Error
from xgraph.formats.arrays import from_stored, stored_size
from xgraph.ir import dtypes
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints, check_limits
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.names import rearranged
from xgraph.ops.indexing import TAKE
from xgraph.ops.quantization import quantize_array
from xgraph.value import Value

T = TypeVar("T")

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_PLACES_SHOWN = 4


class Refusals:
    """Collects everything that cannot be converted, so that one error lists it all."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    @contextlib.contextmanager
    def of(self, name: object, place: str) -> Iterator[None]:
        """Records an error in the block, and goes on after it."""
        try:
            yield
        except Error as error:
            self.add(name, place, str(error))

    def add(self, name: object, place: str, cause: str) -> None:
        shown = str(name) if str(name).isprintable() else repr(name)
        self._places.setdefault((shown[:200], cause), {})[place] = None

    def kinds(self) -> set[str]:
        """The names of what is refused for something else than a plain lack of support."""
        return {name for name, cause in self._places if not is_unsupported(cause)}

    def lines(self) -> Iterator[str]:
        for (name, cause), places in self._places.items():
            more = f" and {len(places) - _PLACES_SHOWN} more" * (len(places) > _PLACES_SHOWN)
            yield f"  {name} ({', '.join([*places][:_PLACES_SHOWN])}{more}): {cause}"

    def check(self, heading: str) -> None:
        if self:
            raise Error("\n".join([f"{heading}:", *self.lines()]))


def is_unsupported(cause: str) -> bool:
    """Whether an error is about an operator, a setting or a dtype, and not about sizes."""
    return any(words in cause for words in ("not supported", "must be one of", "supported only"))


def require(condition: object, cause: str) -> None:
    if not condition:
        raise Error(cause)


def present(field: T | None, what: str) -> T:
    if field is None:
        raise Error(f"{what} is missing")
    return field


def entry(items: Sequence[T], index: int, what: str) -> T:
    """`items[index]` for an index that a file gives."""
    if not 0 <= index < len(items):
        raise Error(f"there is no {what} {index}, only {len(items)} in all")
    return items[index]


def stand_in(shape: Sequence[Dim], dtype: DType, quant: Quant | None = None) -> Value:
    """Replaces the result of a refused operator, so that later ones can still be checked."""
    if quant is DYNAMIC:
        return stand_in(shape, dtypes.FLOAT32).quantize_dynamic()
    return Value.new_input(tuple(shape), dtype, quant, None)


def array_of(data: memoryview, dtype: DType, shape: Sequence[int]) -> Array:
    """The array at the start of `data`: a view, unless its alignment or dtype needs a copy."""
    check_limits(tuple(shape))
    return from_stored(data[: stored_size(tuple(shape), dtype)], tuple(shape), dtype)


def permuted(weights: Value, axes: Ints) -> Value:
    """`transpose` that also takes constants with a scale for each channel."""
    if weights.data is None or weights.ndim != len(axes):
        return weights.transpose(axes)
    blocked = weights.quant and weights.quant.block
    require(not blocked, "weights quantized per block cannot be transposed")
    return transposed_constant(weights, axes)


def relabelled(x: Value, quant: Quant | None) -> Value:
    """The same stored integers under other quantization parameters, or under none."""
    if x.quant == quant:
        return x
    require(x.dtype in dtypes.QUANTIZED, f"{x.signature} does not hold quantized numbers")
    if x.data is not None:
        return rearranged(Value.new_constant(x.data, quant), x, ())
    require(
        all(q is None or q.per_tensor for q in (x.quant, quant)),
        "only a constant can have more than one scale",
    )
    if x.op is TAKE and x.inputs[0].data is not None:  # A lookup in a table of embeddings.
        return relabelled(x.inputs[0], quant).gather(x.inputs[1], x.attrs["axis"])
    stored = x.astype(dtypes.FLOAT32) if x.quant is None else x.dequantize()
    if x.quant:
        stored = (stored / x.quant.scale).rint() + int(x.quant.zero_point)
    if quant is None:
        return stored.astype(x.dtype)
    return ((stored - int(quant.zero_point)) * quant.scale).quantize(quant, x.dtype)


def conformed(x: Value, dtype: DType, quant: Quant | None) -> Value:
    """`x` converted to the type that a file declares for it."""
    if quant is None:
        return (x.dequantize() if dtype in dtypes.FLOATS else relabelled(x, None)).astype(dtype)
    if x.real_dtype not in dtypes.FLOATS:
        return relabelled(x.astype(dtype), quant)
    return x if (x.dtype, x.quant) == (dtype, quant) else x.quantize(quant, dtype)


def ranges_each_pixel(filter: Value, stride: Ints, padding: Shape, groups: int) -> bool:
    """Whether XNNPACK runs a convolution as a fully connected layer.

    A dynamically quantized input then gets a range for each pixel, rather than for each image.
    """
    return (*filter.dims[1:3], *stride, groups) == (1,) * 5 and not any(padding)


def clamped(x: Value, low: float, high: float) -> Value:
    """A fused activation. It takes no node where saturation already does its work."""
    if x.quant and x.quant.per_tensor:
        limits = quantize_array(np.array([low, high]), x.quant, x.dtype)
        if tuple(limits) == dtypes.integer_range(x.dtype):
            return x
    return x if (low, high) == (-math.inf, math.inf) else x.clip(low, high)


def finished(x: Value, dtype: DType, quant: Quant | None, low: float, high: float) -> Value:
    """A result in its declared type, after a fused activation. A narrow float is cast last."""
    if dtype not in dtypes.FLOATS:
        return clamped(conformed(x, dtype, quant), low, high)
    real = x if x.dtype in dtypes.FLOATS else conformed(x, dtypes.FLOAT32, None)
    return clamped(real, low, high).astype(dtype)
