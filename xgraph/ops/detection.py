"""What detectors do with boxes: suppress those that overlap, and pool an image inside them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import FLOAT32, FLOATS, INT32, INT64, Array
from xgraph.ir.node import Ints, Node, Op, Typed
from xgraph.ops.indexing import check_indices, check_range
from xgraph.ops.method import (
    DimLike,
    Operand,
    Pair,
    check_choice,
    check_image,
    check_rank,
    check_size,
    common_dtype,
    integer,
    method,
    pair,
)
from xgraph.ops.searching import unravel

if TYPE_CHECKING:
    from xgraph.value import Value

_ONLY_FLOAT32 = frozenset([FLOAT32])
#: The most samples that may be asked for along one side of a bin.
_MOST_SAMPLES = 1024
#: A run of samples that are at most a pixel apart covers an image with this many to spare.
_MARGIN = 6


def _check_shape(x: Node, shape: Shape, what: str) -> None:
    check_rank(x, len(shape), what)
    for axis, size in enumerate(shape):
        check_size(x.dims[axis], size, f"the size of {what} on axis {axis}")


def _suppression_rule(boxes: Node, scores: Node, settings: Node, *, count: Shape) -> Typed:
    """For each row of scores [batch, classes, n], the `count` boxes that are kept, then -1.

    Boxes [batch, n, 4] give the low corner and then the high one. The settings are the thresholds
    of overlap and of score, and the rate at which the square of an overlap makes a score decay.
    """
    common_dtype(_ONLY_FLOAT32, boxes, scores, settings)
    check_rank(scores, 3, "the scores")
    _check_shape(boxes, (scores.dims[0], scores.dims[2], 4), "the boxes")
    _check_shape(settings, (3,), "the settings")
    if len(count) != 1:
        raise Error(f"the count must be one size, not {count}")
    if dims.less((1 << 31) - 1, scores.dims[2]):
        raise Error(f"there must be under 2^31 boxes, not {scores.dims[2]}")
    return (*scores.dims[:2], *count), INT32


def _overlaps(box: Array, boxes: Array) -> Array:
    """Intersection over union, in float32, since a threshold may lie on its last bit."""
    sides = np.maximum(np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2]), 0)
    shared = sides.prod(-1)
    union = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(-1) - shared
    return np.where((shared > 0) & (union > 0), shared / union, 0)


def _suppress(boxes: Array, scores: Array, settings: Array, *, count: Ints) -> Array:
    boxes, scores, settings = (array.astype(FLOAT32) for array in (boxes, scores, settings))
    most_overlap, least_score, decay = settings
    kept = np.full((*scores.shape[:2], *count), -1)
    for image, kind in np.ndindex(scores.shape[:2]):
        row = scores[image, kind]
        left = np.flatnonzero(row > least_score)
        for turn in range(count[0]):
            if not left.size:
                break
            best = kept[image, kind, turn] = left[row[left].argmax()]
            overlap = _overlaps(boxes[image, best], boxes[image, left])
            if decay > 0:
                row[left] *= np.exp(-decay * overlap * overlap)
            left = left[(left != best) & ~(overlap > most_overlap) & (row[left] > least_score)]
    return kept


def _roi_align_rule(
    x: Node, images: Node, rows: Node, columns: Node, *, samples: int, mode: str
) -> Typed:
    """Pools a grid of bilinear samples for each bin of each box, from the image that it names.

    Rows [boxes, height, 4] and columns [boxes, width, 4] give each bin's first position, step,
    count and weight along that axis. A count is cut to `most_samples`.
    """
    check_image(x)
    check_choice(mode, ("avg", "max"), "mode")
    if not 0 <= samples <= _MOST_SAMPLES:
        raise Error(f"samples must be from 0 to {_MOST_SAMPLES}, not {samples}")
    check_indices(x, images, 0)
    check_rank(images, 1, "the batch indices")
    common_dtype(_ONLY_FLOAT32, x, rows, columns)
    for bins in rows, columns:
        check_rank(bins, 3, "the bins")
        _check_shape(bins, (images.dims[0], bins.dims[1], 4), "the bins")
    if any(dims.less(size, 1) or dims.less(1 << 24, size) for size in x.dims[1:3]):
        raise Error("the image's height and width must be from 1 to 2^24")
    return (images.dims[0], rows.dims[1], columns.dims[1], x.dims[3]), FLOAT32


def most_samples(samples: int, size: Dim) -> Dim:
    """A bound on the samples of a bin along an axis of this size."""
    return samples or size + _MARGIN


def _taps(run: Array, size: int, samples: int) -> tuple[Array, Array, Array]:
    """For a run of samples: the two pixels of each, their weights, and whether it is inside."""
    first, step, count, _ = run.astype(FLOAT32)
    count = int(min(count, most_samples(samples, size))) if count > 0 else 0
    positions = first + np.arange(count, dtype=FLOAT32) * step
    inside = (positions >= -1) & (positions <= size)
    positions = np.where(inside, positions, 0).clip(0, size - 1).astype(np.float64)
    low = positions.astype(INT64)
    pixels = np.stack([low, np.minimum(low + 1, size - 1)])
    return pixels, np.stack([1 - (positions - low), positions - low]), inside


def _roi_align(
    x: Array, images: Array, rows: Array, columns: Array, *, samples: int, mode: str
) -> Array:
    check_range(images, len(x))
    result = np.zeros((len(images), rows.shape[1], columns.shape[1], x.shape[3]))
    for box, image in enumerate(images):
        across = [_taps(run, x.shape[2], samples) for run in columns[box]]
        for i, row in enumerate(rows[box]):
            ys, y_weights, y_inside = _taps(row, x.shape[1], samples)
            for j, (xs, x_weights, x_inside) in enumerate(across):
                terms = x[image][ys[..., None, None], xs]
                terms = terms * np.multiply.outer(y_weights, x_weights)[..., None]
                terms = np.where((y_inside[:, None, None] & x_inside)[..., None], terms, 0)
                if terms.size:
                    pooled = (np.max if mode == "max" else np.sum)(terms, (0, 1, 2, 3))
                    result[box, i, j] = pooled * row[3] * columns[box, j, 3]
    return result


NON_MAX_SUPPRESSION = Op("non_max_suppression", _suppression_rule, _suppress)
ROI_ALIGN = Op("roi_align", _roi_align_rule, _roi_align)


def _floats(like: Value, operand: Operand) -> Value:
    return like.lift(operand).dequantize().astype(FLOAT32)


def _check_boxes(boxes: Value) -> None:
    if boxes.ndim < 2:
        raise Error(f"the boxes must be [..., n, 4], not {list(boxes.dims)}")
    check_size(boxes.dims[-1], 4, "the boxes' last size")


def suppress(
    corners: Value,
    scores: Value,
    count: Dim,
    iou_threshold: Operand,
    score_threshold: Operand | None,
    soft_sigma: Operand = 0,
) -> Value:
    """The op, for any leading axes. A box whose corners are not in order overlaps nothing."""
    _check_boxes(corners)
    lead, boxes = corners.dims[:-2], corners.dims[-2]
    if scores.ndim <= len(lead):
        raise Error(f"the scores must have at least {len(lead) + 1} axes, not {scores.ndim}")
    classes = scores.dims[len(lead) : -1]
    _check_shape(scores, (*lead, *classes, boxes), "the scores")
    if score_threshold is None:
        scores, score_threshold = scores.maximum(np.finfo(FLOAT32).min), -math.inf
    given = {"iou_threshold": iou_threshold, "score_threshold": score_threshold}
    settings = []
    for name, setting in {**given, "soft_sigma": soft_sigma}.items():
        value = _floats(scores, setting)
        check_size(value.element_count, 1, f"the count of numbers in {name}")
        settings.append(value.reshape(1))
    overlap, score, sigma = settings
    kept = scores.apply(
        NON_MAX_SUPPRESSION,
        corners.reshape(dims.product(lead), boxes, 4),
        scores.reshape(dims.product(lead), dims.product(classes), boxes),
        overlap.concatenate(score, (sigma > 0).where(0.5 / sigma, 0)),
        count=(count,),
    )
    return kept.reshape(*lead, *classes, count)


def ordered_corners(boxes: Value, centered: bool = False) -> Value:
    _check_boxes(boxes)
    first, second = boxes[..., :2], boxes[..., 2:]
    if centered:
        return (first - second / 2).concatenate(first + second / 2, axis=-1)
    return first.minimum(second).concatenate(first.maximum(second), axis=-1)


def _bins(start: Value, length: Value, bins: int, samples: int, mode: str) -> Value:
    """The op's rows or columns, for boxes whose start and length are [boxes, 1]."""
    each = length / bins
    count = each.operand(samples) if samples else each.ceil().clamp(0, 1 << 24)
    origin, step = start + start.new_range(0, bins, 1).astype(FLOAT32) * each, each / count
    # In a huge box, all but a few samples lie outside the image.
    skipped = 0 if samples else ((-1 - origin) / step - 2).floor().minimum(count - 1).maximum(0)
    weight = (count > 0).where(1 / count, 1) if mode == "avg" else each.operand(1)
    fields = origin + step * (skipped + 0.5), step, count - skipped, weight
    first, *others = (field.broadcast_to(origin.dims) for field in fields)
    return first.stack(*others, axis=-1)


class DetectionOps:
    __slots__ = ()

    @method
    def non_max_suppression(
        boxes: Value,
        scores: Operand,
        iou_threshold: Operand = 0.5,
        *,
        score_threshold: Operand | None = None,
        max_boxes: DimLike | None = None,
        centered: bool = False,
        soft_sigma: Operand = 0,
        padded: bool = False,
    ) -> Value:
        """The int64 indices of the boxes to keep, best first; see [Boxes](detection.md)."""
        corners, ranked = ordered_corners(_floats(boxes, boxes), centered), _floats(boxes, scores)
        count = corners.dims[-2] if max_boxes is None else dims.as_dim(max_boxes)
        if dims.less(count, 0):
            raise Error(f"max_boxes cannot be negative, as {count} is")
        if not padded:
            count = dims.minimum(count, corners.dims[-2])
        kept = suppress(corners, ranked, count, iou_threshold, score_threshold, soft_sigma)
        if padded:
            return kept.astype(INT64)
        places = (kept >= 0).flatnonzero()
        chosen = kept.take(places).astype(INT64)
        first, *others = *unravel(places, kept.dims)[:-1], chosen
        return first.stack(*others, axis=-1) if others else chosen

    @method
    def roi_align(
        x: Value,
        boxes: Operand,
        size: Pair,
        *,
        batch_indices: Operand | None = None,
        scale: float = 1.0,
        samples: int = 0,
        mode: Literal["avg", "max"] = "avg",
        aligned: bool = True,
    ) -> Value:
        """Pools each box of an image to [boxes, *size, channels]; see [Boxes](detection.md)."""
        check_image(x)
        dtype, corners = common_dtype(FLOATS, x), _floats(x, boxes)
        check_rank(corners, 2, "the boxes [n, 4]")
        _check_boxes(corners)
        if batch_indices is None:
            check_size(x.dims[0], 1, "without batch_indices, the batch")
        images = x.lift(0 if batch_indices is None else batch_indices)
        samples, corners = integer(samples, "samples"), corners * scale - (0.5 if aligned else 0)
        runs = []
        for axis, bins in zip((1, 0), pair(size, "size"), strict=True):
            start, end = corners[:, axis, None], corners[:, axis + 2, None]
            length = end - start if aligned else (end - start).maximum(1)
            runs.append(_bins(start, length, bins, samples, mode))
        operands = _floats(x, x), images.broadcast_to(corners.dims[:1]), *runs
        return x.apply(ROI_ALIGN, *operands, samples=samples, mode=mode).astype(dtype)
