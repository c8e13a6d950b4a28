"""Operators that order or choose elements and boxes."""

from __future__ import annotations

from xgraph.formats.aten.table import Unused, rule, scalar_as_vector
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import INT64, DType
from xgraph.numpy_api.searching import searchsorted
from xgraph.ops.detection import suppress
from xgraph.ops.method import check_rank, slice_axis
from xgraph.value import Value


@rule("topk")
@scalar_as_vector
def _top_k(
    x: Value, k: Dim, axis: int = -1, largest: bool = True, _sorted: Unused = None
) -> tuple[Value, Value]:
    return x.top_k(k, axis, largest=largest)


@rule("sort")
@scalar_as_vector
def _sort(x: Value, axis: int = -1, descending: bool = False) -> tuple[Value, Value]:
    order = x.argsort(axis, descending=descending)
    return x.take_along_axis(order, axis), order


@rule("sort")
def _sort_stably(x: Value, _stable: Unused, axis: int, descending: bool) -> tuple[Value, Value]:
    return _sort(x, axis, descending)


@rule("kthvalue")
@scalar_as_vector
def _kth_value(x: Value, k: Dim, axis: int = -1, keepdims: bool = False) -> tuple[Value, Value]:
    return _picked(x, slice_axis(x.argsort(axis), axis, k - 1, 1), axis, keepdims)


@rule("median")
def _median_of_all(x: Value) -> Value:
    return _median(x.flatten(), 0)[0]


@rule("median")
@scalar_as_vector
def _median(x: Value, axis: int, keepdims: bool = False) -> tuple[Value, Value]:
    """The lower of the two in the middle, or the first NaN."""
    middle = slice_axis(x.argsort(axis), axis, (x.dims[axis] - 1) // 2, 1)
    has_nan = (x != x).any(axis, keepdims=True)
    return _picked(x, has_nan.where(x.argmax(axis, keepdims=True), middle), axis, keepdims)


def _picked(x: Value, places: Value, axis: int, keepdims: bool) -> tuple[Value, Value]:
    values = x.take_along_axis(places, axis)
    return (values, places) if keepdims else (values.squeeze(axis), places.squeeze(axis))


def _running_extreme(extremes: Value, x: Value, axis: int) -> tuple[Value, Value]:
    """With the last place so far that holds it."""
    places = Value.new_range(0, x.dims[axis], 1).reshape(-1, *[1] * (~axis % x.ndim))
    return extremes, ((x == extremes) | (x != x)).where(places, 0).cummax(axis)


@rule("cummax")
@scalar_as_vector
def _running_maximum(x: Value, axis: int) -> tuple[Value, Value]:
    return _running_extreme(x.cummax(axis), x, axis)


@rule("cummin")
@scalar_as_vector
def _running_minimum(x: Value, axis: int) -> tuple[Value, Value]:
    return _running_extreme(x.cummin(axis), x, axis)


@rule("searchsorted")
def _searchsorted(
    table: Value,
    keys: Value | float,
    _narrow: Unused = None,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
    *,
    dtype: DType,
) -> Value:
    ordered = table if sorter is None else table.take_along_axis(sorter)
    return searchsorted(ordered, keys, side or ("right" if right else "left")).astype(dtype)


@rule("nonzero")
def _nonzero(x: Value) -> Value:
    first, *others = (x if x.ndim else x[None]).nonzero()
    return first.stack(*others, axis=1)[:, : x.ndim]


@rule("masked_select")
def _masked_select(x: Value, mask: Value) -> Value:
    shape = mask.where(x, x).dims
    return x.broadcast_to(shape)[mask.broadcast_to(shape)]


@rule("torchvision.nms")
def _suppress(boxes: Value, scores: Value, iou_threshold: float) -> Value:
    check_rank(boxes, 2, "the boxes")
    kept = suppress(boxes, scores, boxes.dims[0], iou_threshold, None)
    return kept[kept >= 0].astype(INT64)


@rule("torchvision.roi_align")
def _roi_align(
    x: Value, boxes: Value, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Value:
    """Each box starts with the index of its image."""
    check_rank(x, 4, "the input")
    check_rank(boxes, 2, "the boxes")
    pooled = x.moveaxis(1, -1).roi_align(
        boxes[:, 1:],
        (height, width),
        batch_indices=boxes[:, 0].astype(INT64),
        scale=scale,
        samples=max(samples, 0),
        aligned=aligned,
    )
    return pooled.moveaxis(-1, 1)
