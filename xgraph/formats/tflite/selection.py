"""Operators that order or choose elements and boxes."""

from __future__ import annotations

import numpy as np

from xgraph.compiler.rewrite.sizes import sizes_in
from xgraph.formats.composites import positions
from xgraph.formats.foreign import require
from xgraph.formats.tflite.flexbuffer import read_numbers
from xgraph.formats.tflite.table import Call, rule
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32
from xgraph.ops.detection import ordered_corners, suppress
from xgraph.ops.method import check_rank, check_size
from xgraph.value import Value


def _count(x: Value) -> Dim:
    sizes = sizes_in(x)
    return dims.as_dim(x if sizes is None or sizes.size != 1 else sizes.item())


def _just_below(threshold: Value) -> Value:
    """What a number must exceed, to be at least the threshold."""
    return threshold - (abs(threshold) * (2**-24 + 2**-47)).maximum(np.finfo(FLOAT32).tiny)


@rule("TOPK_V2")
def _top_k(c: Call) -> tuple[Value, Value]:
    return c[0].top_k(_count(c[1]))


@rule("WHERE")
def _where(c: Call) -> Value:
    first, *others = c[0].nonzero()
    return first.stack(*others, axis=1)


@rule("UNIQUE")
def _unique(c: Call) -> tuple[Value, Value]:
    check_rank(c[0], 1, "the input")
    found = c[0].unique_all(sorted=False)
    return found.values, found.inverse_indices


def _picked(x: Value, kept: Value) -> Value:
    """The rows of x at these indices, and zeros for -1."""
    return x.pad([(0, 1), *[(0, 0)] * (x.ndim - 1)]).gather(kept)


def _kept_boxes(c: Call, soft_sigma: Value | float) -> Value:
    check_rank(c[0], 2, "the boxes")
    check_rank(c[1], 1, "the scores")
    corners = ordered_corners(c[0])
    return suppress(corners, c[1], _count(c[2]), _just_below(c[3]), c[4], soft_sigma)


@rule("NON_MAX_SUPPRESSION_V4")
def _suppress(c: Call) -> tuple[Value, Value]:
    kept = _kept_boxes(c, 0)
    return kept.maximum(0), (kept >= 0).sum()


@rule("NON_MAX_SUPPRESSION_V5")
def _suppress_softly(c: Call) -> tuple[Value, Value, Value]:
    sigma = c[5]
    kept = _kept_boxes(c, sigma)
    scores = _picked(c[1], kept)
    if sigma.data is None or sigma.data.any():
        # Each box's score has decayed by its overlap with each that was kept before it.
        low, high = _picked(ordered_corners(c[0]), kept).split(2, axis=1)
        areas = (high - low).prod(-1)
        shared = (high[:, None].minimum(high) - low[:, None].maximum(low)).maximum(0).prod(-1)
        counts = (positions(kept.dims[0]) < positions(kept.dims[0], 1)) & (shared > 0)
        squares = counts.where(shared / (areas[:, None] + areas - shared), 0).sum_squared(-1)
        scores = (sigma > 0).where(scores * (squares * -0.5 / sigma).exp(), scores)
    return kept.maximum(0), scores, (kept >= 0).sum()


@rule("CUSTOM 'TFLite_Detection_PostProcess'")
def _detections(c: Call) -> tuple[Value, Value, Value, Value]:
    """Decodes an SSD's boxes, and gives the best with their classes, scores and count."""
    given = read_numbers(c.tensors.custom_options(c.operator))

    def count(name: str, default: int = 0) -> int:
        number = given.get(name, default)
        require(0 < number < 1 << 31, f"{name} must be positive, not {number}")
        return int(number)

    offsets, scores, anchors = (c[i].dequantize() for i in range(3))
    for x, what in (offsets, "the boxes"), (scores, "the scores"):
        check_rank(x, 3, what)
        check_size(x.dims[0], 1, f"the batch of {what}")
    offsets = offsets[0, :, :4] / [given.get(f"{axis}_scale", 0) for axis in "yxhw"]
    centers = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
    sizes = offsets[:, 2:].exp() * anchors[:, 2:]
    boxes = ordered_corners(centers.concatenate(sizes, axis=1), centered=True)
    kinds, most, each = map(count, ("num_classes", "max_detections", "max_classes_per_detection"))
    require(scores.dims[2] in (kinds, kinds + 1), f"each box needs {kinds} scores, or one more")
    scores = scores[0, :, -kinds:]
    least_score = _just_below(scores.operand(given.get("nms_score_threshold", 0)))
    thresholds = given.get("nms_iou_threshold", 0), least_score

    if given.get("use_regular_nms"):
        per_class = count("detections_per_class", 100)
        kept = suppress(boxes, scores.T, per_class, *thresholds)
        ranked = (kept >= 0).where(scores.T.take_along_axis(kept), -np.inf).flatten()
        best, places = ranked.top_k(min(most, kinds * per_class))
        kept, classes = kept.take(places)[:, None], (places // per_class)[:, None]
        best = best[:, None]
    else:
        kept = suppress(boxes, scores.max(1), most, *thresholds)[:, None]
        best, classes = scores.gather(kept[:, 0]).top_k(min(each, kinds))

    def listed(x: Value) -> Value:
        """[boxes, classes, ...] as the output's one list, in which unused places hold zeros."""
        x = (kept >= 0).reshape(-1, *[1] * (x.ndim - 1)).where(x, 0)
        rest = [(0, 0)] * (x.ndim - 2)
        gaps = 0 if given.get("use_regular_nms") else each - x.dims[1]
        x = x.pad([(0, 0), (0, gaps), *rest]).fuse_dims(0, 2)
        return x.pad([(0, most * each - x.dims[0]), *rest])[None]

    corners = boxes.gather(kept).broadcast_to((*best.dims, 4))
    return listed(corners), listed(classes), listed(best), (kept >= 0).sum().reshape(1)
