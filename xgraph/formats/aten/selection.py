"""Operators that order or choose elements and boxes."""

from __future__ import annotations

from xgraph.formats.aten.table import Unused, rule, scalar_as_vector
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import INT64
from xgraph.ops.detection import suppress
from xgraph.ops.method import check_rank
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
