"""Rules for what detectors do with boxes."""

from __future__ import annotations

import math
from collections.abc import Callable

from xgraph.formats.foreign import TO_NCHW, require
from xgraph.formats.onnx.export.calls import call, folded, number, vector, with_found_size
from xgraph.formats.onnx.export.images import on_planes
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32, INT32, INT64
from xgraph.ops.control import found_size
from xgraph.ops.detection import most_samples
from xgraph.ops.shape import CONCATENATE
from xgraph.value import Value


def _suppression(node: Value) -> Value:
    boxes, scores, settings = node.inputs
    batch, classes, count = node.dims
    parts = settings.inputs if settings.op is CONCATENATE else ()
    overlap, score, decay = parts if len(parts) == 3 else settings.split(3)
    require(number(decay) == 0, "NonMaxSuppression has no soft_sigma")
    require((number(overlap) or 0) >= 0, "NonMaxSuppression takes no negative iou_threshold")
    if 0 in scores.dims:
        return node.operand(-1).broadcast_to(node.dims)
    # ONNX would put the corners of a box in order, where we take it as empty.
    low, high = boxes.split(2, -1)
    operands = low.concatenate(low.maximum(high), axis=-1), scores, vector([count])
    kept = call("NonMaxSuppression", *operands, overlap.minimum(1), score, dims=(1, 3), dtype=INT64)
    kept = with_found_size(kept, 0)

    # It lists (image, class, box), class by class.
    rows = kept[:, 0] * classes + kept[:, 1]
    counts = rows.operand(0).broadcast_to([batch * classes]).at[rows].add(1)
    turns = rows.new_range(0, kept.dims[0], 1) - (counts.cumsum() - counts).gather(rows)
    padded = node.operand(-1).broadcast_to([batch * classes * count])
    return padded.at[rows * count + turns].max(kept[:, 2].astype(INT32)).reshape(node.dims)


def roi_align(node: Value) -> Value:
    """For a fixed count of samples."""
    x, images, rows, columns = node.inputs
    samples, (_, height, width, _) = node.attrs["samples"], node.dims
    images = images.astype(INT64) % x.dims[0]

    def ends(bins: Value) -> tuple[Value, Value]:
        step = bins[:, 0, 1]
        start = bins[:, 0, 0] - step / 2 + 0.5
        return start, start + step * (samples * bins.dims[1])

    (top, bottom), (left, right) = ends(rows), ends(columns)
    operands = x.transpose(TO_NCHW), folded(left.stack(top, right, bottom, axis=1)), images
    size = {"output_height": height, "output_width": width, "sampling_ratio": samples}
    return on_planes(node, "RoiAlign", *operands, mode=node.attrs["mode"], **size)


def _taps(bins: Value, size: Dim) -> tuple[Value, Value, Value]:
    """[boxes, bins, taps] each: a pixel, its weight, and whether the bin has that sample."""
    first, step, count, _ = bins.split(4, -1)
    count = count.minimum(most_samples(0, size))
    most = found_size(count.astype(INT64).flatten().pad((0, 1), 1).max())
    turns = bins.new_range(0, most, 1).astype(FLOAT32)
    positions, is_taken = first + turns * step, turns < count
    inside = (positions >= -1) & (positions <= size) & is_taken
    positions = inside.where(positions, 0).maximum(0).minimum(size - 1)
    low = positions.floor()
    pixels = low.concatenate((low + 1).minimum(size - 1), axis=-1).astype(INT64)
    near, far = (inside.where(share, 0) for share in (1 - (positions - low), positions - low))
    return pixels, near.concatenate(far, axis=-1), is_taken.concatenate(is_taken, axis=-1)


def _pool_samples(node: Value) -> Value:
    """Where a bin's size decides its count of samples, RoiAlign might round to another count."""
    x, images, rows, columns = node.inputs
    batch, height, width, _ = x.dims
    images = images.astype(INT64) % batch
    ys, y_weights, y_taken = (part[:, :, None, :, None] for part in _taps(rows, height))
    xs, x_weights, x_taken = (part[:, None, :, None, :] for part in _taps(columns, width))
    places = (images.expand_dims((1, 2, 3, 4)) * height + ys) * width + xs
    terms = x.fuse_dims(0, 3).gather(places) * (y_weights * x_weights)[..., None]
    if node.attrs["mode"] == "avg":
        return terms.sum((3, 4)) * (rows[:, :, None, 3:] * columns[:, None, :, 3:])
    peaks = (y_taken & x_taken)[..., None].where(terms, -math.inf).max((3, 4))
    return ((rows[:, :, None, 2:3] > 0) & (columns[:, None, :, 2:3] > 0)).where(peaks, 0)


RULES: dict[str, Callable[[Value], Value]] = {
    "non_max_suppression": _suppression,
    "roi_align": _pool_samples,
}
