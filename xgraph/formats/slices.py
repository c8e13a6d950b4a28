"""Slices whose bounds are computed from sizes, so that one may be -0 or change its sign."""

from __future__ import annotations

from xgraph.formats.foreign import require
from xgraph.ir import dims
from xgraph.ir.dims import Dim

_END = (1 << 63) - 1


def from_end(index: Dim, size: Dim) -> Dim:
    """A negative index counts from the end. Unlike in `x[-n]`, a dynamic -n of 0 does not."""
    if dims.never_negative(index + 1 - size):  # It is negative only on an empty axis.
        return index
    return index + size * dims.is_positive(-index)


def is_end(index: Dim) -> bool:
    """Exporters write "to the end" as a huge number."""
    return isinstance(index, int) and index >= (1 << 31) - 1


def span(
    start: Dim | None, stop: Dim | None, step: int, size: Dim, *, starts_inside: bool = False
) -> tuple[Dim, Dim, int]:
    """The first index, count and step that Python gives a slice, at every size.

    With `starts_inside`, as in ONNX, a backward slice that starts before the axis starts at 0.
    """
    require(step, "a slice's step cannot be 0")
    start = (0 if step > 0 else _END) if start is None else start
    stop = (_END if step > 0 else -_END) if stop is None else stop
    if isinstance(start, int) and 0 < start < step and _is_past(stop, size):
        first, distance = dims.as_dim(start), size - start  # Rounding up keeps the count from 0 on.
    elif step > 0:
        first, last = _cut(start, size), _cut(stop, size)
        distance = last - first if first == 0 or last == size else dims.maximum(last - first, 0)
    else:
        first = _cut(start, size) - (0 if starts_inside else _is_before(start, size))
        first = dims.minimum(first, size - 1)
        distance = dims.maximum(first - _cut(stop, size) + _is_before(stop, size), 0)
    count = dims.ceil_divide(distance, abs(step))
    return 0 if count == 0 else first, count, step


def _is_past(index: Dim, size: Dim) -> bool:
    """Whether it is a huge number that means the end of this axis."""
    return is_end(index) and (not isinstance(size, int) or index >= size)


def _is_before(index: Dim, size: Dim) -> Dim:
    """1 if the index counts back past the first element, and otherwise 0."""
    if isinstance(size, int) or not (is_end(index) or is_end(-index)):
        return dims.is_positive(-index - size)
    return int(is_end(-index))


def _cut(index: Dim, size: Dim) -> Dim:
    """Where an index lies, from 0 to `size`. In this form the parts of an axis add up to it."""
    if _is_past(index, size) or index == size:
        return size
    if index == 0 or _is_past(-index, size):
        return 0
    if dims.never_negative(index):
        return dims.minimum(index, size)
    back = (size - dims.minimum(-index, size)) * dims.is_positive(-index)
    return back + (0 if dims.never_negative(-index) else dims.minimum(dims.maximum(index, 0), size))
