"""Resize. Images in its common modes get the resize op, and all else a sum of gathers."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from xgraph.errors import Error
from xgraph.formats.onnx.operands import Wide
from xgraph.formats.onnx.rules.window import on_image
from xgraph.formats.onnx.table import choose, rule
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import FLOATS, Array
from xgraph.ir.node import Floats, Ints
from xgraph.ops.method import axis_of, check_choice
from xgraph.ops.resize import COORDINATES, ROUNDINGS
from xgraph.value import Value

#: The most weights that the table for one axis may hold.
_MAX_WEIGHTS = 1 << 24


class _Axis(NamedTuple):
    source: Dim
    target: Dim
    #: 0 stands for the ratio of the sizes.
    scale: float = 0
    region: Floats = (0, 1)

    @property
    def changes(self) -> bool:
        return self.source != self.target or self.scale not in (0, 1) or self.region != (0, 1)


class _Method(NamedTuple):
    mode: str
    coordinates: str
    rounding: str
    antialias: bool = False
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    extrapolation_value: float = 0


def _scaled(size: Dim, scale: float) -> _Axis:
    if not 0 < scale < math.inf:
        raise Error(f"scales must be positive, not {scale}")
    # The fraction that the float32 scale was rounded from, if there is a simple one.
    ratio = Fraction(scale).limit_denominator(1000)
    ratio = ratio if np.float32(float(ratio)) == scale else Fraction(scale)
    if isinstance(size, int):
        return _Axis(size, int(np.float32(size) * np.float32(scale)), float(ratio))
    return _Axis(size, size * ratio.numerator // ratio.denominator, float(ratio))


def _sized(sources: list[Dim], sizes: Shape, policy: str) -> list[_Axis]:
    fit = choose({"stretch": None, "not_larger": min, "not_smaller": max}, policy, "the policy")
    if fit is None:
        return [_Axis(*two) for two in zip(sources, sizes, strict=True)]
    if not dims.is_static((*sources, *sizes)):
        raise Error("keep_aspect_ratio_policy needs fixed sizes")
    scale = fit(int(new) / int(old) for old, new in zip(sources, sizes, strict=True))
    return [_Axis(old, math.floor(int(old) * scale + 0.5), scale) for old in sources]


def _positions(axis: _Axis, coordinates: str) -> Array:
    """Where in the source each result lies."""
    source, target = int(axis.source), int(axis.target)
    top, bottom = (1, axis.scale) if axis.scale else (source, max(target, 1))
    index, (start, end) = np.arange(target, dtype=np.float64), axis.region
    centers = (index + 0.5) * top / bottom - 0.5
    spread = index * (source - 1) / (target - 1) if target > 1 else None
    options = {
        "half_pixel": centers,
        "half_pixel_symmetric": centers + source / 2 * (1 - target * top / bottom / source),
        "pytorch_half_pixel": centers if target > 1 else index,
        "tf_half_pixel_for_nn": centers + 0.5,
        "asymmetric": index * top / bottom,
        "align_corners": index if spread is None else spread,
        "tf_crop_and_resize": index + (start + end) / 2 * (source - 1)
        if spread is None
        else start * (source - 1) + spread * (end - start),
    }
    return choose(options, coordinates, "coordinate_transformation_mode")


def cubic_weight(distance: Any, a: float, where: Any) -> Any:
    """Keys' kernel, for distances from 0 to 2."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance <= 1, near, far)


def _taps(axis: _Axis, position: Array, method: _Method) -> tuple[Array, Array]:
    """The source indices and the weights that make each result, both [taps, results]."""
    radius = choose({"linear": 1, "cubic": 2}, method.mode, "mode")
    scale = axis.scale or int(axis.target) / int(axis.source)
    stretch = min(scale, 1) if method.antialias else 1
    reach = math.ceil(radius / stretch)
    if 2 * reach * len(position) > _MAX_WEIGHTS:
        raise Error("the filter is too wide")
    indices = np.floor(position) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.minimum(abs(indices - position) * stretch, radius)
    weights = (
        1 - distance if radius == 1 else cubic_weight(distance, method.cubic_coefficient, np.where)
    )
    if method.exclude_outside:
        weights = np.where((indices < 0) | (indices >= axis.source), 0, weights)
    total = weights.sum(0)
    return indices, weights / np.where(total == 0, 1, total)


def _resize_axis(x: Value, index: int, axis: _Axis, method: _Method) -> Value:
    if not dims.is_static(axis[:2]):
        raise Error("this way of resizing needs fixed sizes")
    if not 0 < int(axis.target) <= _MAX_WEIGHTS:
        raise Error(f"cannot resize an axis to {axis.target} elements")
    position, last = _positions(axis, method.coordinates), int(axis.source) - 1
    trailing = (1,) * (x.ndim - 1 - index)

    def picked(indices: Array) -> Value:
        return x.gather(np.clip(indices, 0, last).astype(np.int64), index)

    if method.mode == "nearest":
        rounded = choose(ROUNDINGS, method.rounding, "nearest_mode")
        result = picked(np.array([rounded(p, 0) for p in position.tolist()]))
    else:
        indices, weights = _taps(axis, position, method)
        table = weights.reshape(weights.shape + trailing).astype(np.float32)
        result = (picked(indices) * table).sum(index)
    if method.coordinates != "tf_crop_and_resize":
        return result
    outside = Value.lift(((position < 0) | (position > last)).reshape(-1, *trailing))
    return outside.where(method.extrapolation_value, result)


def _fits_op(axes: list[_Axis], method: _Method) -> bool:
    if len(axes) not in (3, 4) or axes[0].changes or axes[1].changes:
        return False
    return method.mode != "cubic" and not method.antialias and method.coordinates in COORDINATES


def _resize(x: Value, axes: list[_Axis], method: _Method) -> Value:
    check_choice(method.mode, ("nearest", "linear", "cubic"), "mode")
    if method.mode != "nearest" and x.dtype not in FLOATS:
        raise Error(f"only nearest mode is supported for {x.dtype}")
    if not _fits_op(axes, method):
        for index, axis in enumerate(axes):
            x = _resize_axis(x, index, axis, method) if axis.changes else x
        return x
    height, width = [_Axis(1, 1), *axes[2:]][-2:]
    options: dict[str, Any] = {
        "size": (height.target, width.target),
        "scale": (height.scale, width.scale),
        "coordinates": method.coordinates,
    }
    if method.mode == "linear":
        return on_image(lambda image: image.resize_bilinear(**options), x)
    options["rounding"] = method.rounding
    return on_image(lambda image: image.resize_nearest(**options), x)


@rule("Resize")
def resize(
    x: Wide,
    roi: Floats = (),
    scales: Floats = (),
    sizes: Shape = (),
    *,
    antialias: bool = False,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str,
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Value:
    if opset < 11:  # The second input was the scales.
        return upsample(x, roi, mode=mode)
    if bool(scales) == bool(sizes):
        raise Error("exactly one of scales and sizes is needed")
    chosen = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    sources = [x.dims[axis] for axis in chosen]
    if sizes:
        changed = _sized(sources, sizes, keep_aspect_ratio_policy)
    else:
        changed = [_scaled(*two) for two in zip(sources, scales, strict=True)]
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi:
        regions = zip(roi[: len(chosen)], roi[len(chosen) :], strict=True)
        changed = [axis._replace(region=two) for axis, two in zip(changed, regions, strict=True)]
    given = dict(zip(chosen, changed, strict=True))
    method = _Method(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        antialias,
        cubic_coeff_a,
        exclude_outside,
        extrapolation_value,
    )
    return _resize(x, [given.get(i, _Axis(n, n)) for i, n in enumerate(x.dims)], method)


@rule("Upsample")
def upsample(x: Wide, scales: Floats, *, mode: str) -> Value:
    if min(scales) < 1:
        raise Error("scales below 1 need Resize from opset 11 on")
    axes = [_scaled(*two) for two in zip(x.dims, scales, strict=True)]
    return _resize(x, axes, _Method(mode, "asymmetric", "floor"))
