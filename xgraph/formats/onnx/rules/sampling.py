"""GridSample, as a weighted sum of gathers."""

from __future__ import annotations

import itertools
import math

from xgraph.errors import Error
from xgraph.formats.composites import positions
from xgraph.formats.onnx.table import choose, rule
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim
from xgraph.ops.interpolation import cubic_weight
from xgraph.value import Value

#: The pixels that each mode reads, counted from the one at or before the position.
_OFFSETS = {
    "nearest": (0,),
    **dict.fromkeys(("linear", "bilinear"), (0, 1)),
    **dict.fromkeys(("cubic", "bicubic"), (-1, 0, 1, 2)),
}
_FARTHEST = 2.0**60
#: Along one axis: the index of each pixel that is read, its weight, and whether it exists.
Taps = list[tuple[Value, Value, Value]]


def _brought_inside(position: Value, size: Dim, padding_mode: str, align_corners: bool) -> Value:
    if padding_mode == "reflection":
        margin = 0 if align_corners else 0.5
        span = position.operand(dims.maximum(size - 1, 1) if align_corners else size)
        position = span - abs((position + margin) % (span * 2) - span) - margin
    return position.maximum(0).minimum(size - 1)


def _taps(coordinate: Value, size: Dim, mode: str, padding_mode: str, align_corners: bool) -> Taps:
    # The standard leaves these open. ONNX Runtime takes them for the first edge.
    is_lost = ~(abs(coordinate) < math.inf) if padding_mode == "reflection" else coordinate.isnan()
    coordinate = is_lost.where(-1, coordinate)
    if align_corners:
        position = (coordinate + 1) / 2 * (size - 1)
    else:
        position = ((coordinate + 1) * size - 1) / 2
    return taps_at(position, size, mode, padding_mode, align_corners)


def taps_at(position: Value, size: Dim, mode: str, padding_mode: str, align_corners: bool) -> Taps:
    """What a sample reads along one axis, at a position that is counted in pixels."""
    # Far outside every image, and still finite.
    position = position.clamp(-_FARTHEST, _FARTHEST)
    offsets = choose(_OFFSETS, mode, "mode")
    padded = choose({"zeros": False, "border": True, "reflection": True}, padding_mode, "padding")
    if padded and len(offsets) < 4:
        position = _brought_inside(position, size, padding_mode, align_corners)
    taps = []
    for offset in offsets:
        if mode == "nearest":
            pixel, weight = position.rint(), position.operand(1)
        else:
            pixel = position.floor() + offset
            distance = abs(position - position.floor() - offset)
            cubic = len(offsets) == 4
            weight = cubic_weight(distance, -0.75) if cubic else 1 - distance
        inside = _brought_inside(pixel, size, padding_mode, align_corners)
        taps.append((inside.astype(dtypes.INT64), weight, (inside == pixel) | padded))
    return taps


@rule("GridSample", "com.microsoft.GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
) -> Value:
    rank = x.ndim - 2
    if not 1 <= rank <= 3 or (grid.ndim, grid.dims[-1]) != (x.ndim, rank):
        raise Error("one to three spatial axes are supported, with a coordinate for each")
    # A grid lists its coordinates from the last axis to the first.
    axes = [
        _taps(grid[..., -1 - i], size, mode, padding_mode, align_corners)
        for i, size in enumerate(x.dims[2:])
    ]
    return sampled(x, positions(x.dims[0], rank), axes).moveaxis(-1, 1)


def sampled(x: Value, images: Value, axes: list[Taps]) -> Value:
    """Samples of the channels-first x, with channels last. `images` picks the image for each."""
    pixels = x.moveaxis(1, -1).fuse_dims(0, x.ndim - 1)
    # A pixel that does not exist is read from a row of zeros.
    outside, pixels = pixels.dims[0], pixels.pad([(0, 1), (0, 0)])
    terms = []
    for taps in itertools.product(*axes):
        place, weight, exists = images, x.operand(1), Value.lift(True)
        for size, (index, share, inside) in zip(x.dims[2:], taps, strict=True):
            place, weight, exists = place * size + index, weight * share, exists & inside
        term = pixels.gather(exists.where(place, outside))
        weight = exists.where(weight, 0).expand_dims(-1)
        terms.append(term if len(axes[0]) == 1 else term * weight)
    return sum(terms[1:], terms[0])
