"""Operators that order or choose elements and boxes."""

from __future__ import annotations

from typing import Any

from xgraph.formats.onnx.table import choose, rule
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ops.method import check_rank
from xgraph.value import Value


@rule("TopK")
def top_k(
    x: Value, k: Dim, *, axis: int, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    """The results are always sorted, which `sorted=0` allows."""
    return x.top_k(k, axis, largest=largest)


@rule("RoiAlign")
def roi_align(
    x: Value,
    boxes: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "output_half_pixel",
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Value:
    check_rank(x, 4, "the input")
    alignments = {"half_pixel": True, "output_half_pixel": False}
    pooling: Any = mode
    pooled = x.moveaxis(1, -1).roi_align(
        boxes,
        (output_height, output_width),
        batch_indices=batch_indices,
        scale=spatial_scale,
        samples=sampling_ratio,
        mode=pooling,
        aligned=choose(alignments, coordinate_transformation_mode, "the coordinate transformation"),
    )
    return pooled.moveaxis(-1, 1)


@rule("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Dim = 0,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: bool,
) -> Value:
    check_rank(boxes, 3, "the boxes")
    check_rank(scores, 3, "the scores")
    # Exporters write "no limit" as a huge number.
    most = dims.minimum(dims.maximum(max_output_boxes_per_class, 0), 1 << 31)
    return boxes.non_max_suppression(
        scores,
        0 if iou_threshold is None else iou_threshold,
        score_threshold=score_threshold,
        max_boxes=most,
        centered=center_point_box,
    )


@rule("NonZero")
def nonzero(x: Value) -> Value:
    """A scalar counts as a vector of one element, as in ONNX Runtime."""
    first, *others = (x if x.ndim else x[None]).nonzero()
    return first.stack(*others)


@rule("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return x.compress(condition, axis)


@rule("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: bool) -> tuple[Value, ...]:
    values, indices, inverse, counts = x.unique_all(axis, sorted=sorted)
    return values, indices, inverse.flatten(), counts
