"""Resize. Images in its common modes get the resize op, and all else a sum of gathers."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from xgraph.compiler.rewrite import size_arithmetic as arithmetic
from xgraph.compiler.rewrite.sizes import from_numbers
from xgraph.errors import Error
from xgraph.formats.composites import positions
from xgraph.formats.onnx.operands import Numbers, Operand, constant, numbers
from xgraph.formats.onnx.rules.window import on_image
from xgraph.formats.onnx.table import choose, rule
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Number, Shape
from xgraph.ir.dtypes import FLOAT32, FLOATS, INT64
from xgraph.ir.node import Floats, Ints
from xgraph.ops.method import axis_of, check_choice
from xgraph.ops.resize import COORDINATES, ONNX_TIE_SLACK, ROUNDINGS
from xgraph.value import Value

#: Before opset 11, nearest mode rounds up on an axis that shrinks, and otherwise down.
_CEIL_IF_SHRINKING = "ceil_if_shrinking"


class _Axis(NamedTuple):
    source: Dim
    target: Dim
    #: 0 stands for the ratio of the sizes.
    scale: Number = 0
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


def _length(size: Dim, scale: Number) -> Number:
    return arithmetic.to_float32(arithmetic.multiply(arithmetic.to_float32(size), scale))


def _scaled(size: Dim, scale: Number) -> _Axis:
    if isinstance(scale, int | float) and not 0 < scale < math.inf:
        raise Error(f"scales must be positive, not {scale}")
    return _Axis(size, arithmetic.floor(_length(size, scale)), scale)


def _sized(sources: list[Dim], sizes: Shape, policy: str) -> list[_Axis]:
    fits = {"stretch": None, "not_larger": arithmetic.minimum, "not_smaller": arithmetic.maximum}
    axes = [_Axis(*two) for two in zip(sources, sizes, strict=True)]
    if (fit := choose(fits, policy, "the policy")) is None:
        return axes
    ratios = (arithmetic.to_float32(arithmetic.divide(a.target, a.source)) for a in axes)
    scale = functools.reduce(fit, ratios)
    lengths = (arithmetic.add(_length(size, scale), 0.5) for size in sources)
    return [
        _Axis(old, arithmetic.floor(new), scale) for old, new in zip(sources, lengths, strict=True)
    ]


def _scale(axis: _Axis) -> Value:
    if axis.scale != 0:
        return from_numbers(axis.scale)
    return from_numbers(axis.target) / from_numbers(axis.source)


def _positions(axis: _Axis, coordinates: str) -> Value:
    """Where in the source each result lies, with ONNX Runtime's float32 arithmetic."""
    source, target, scale = from_numbers(axis.source), from_numbers(axis.target), _scale(axis)
    index, (start, end) = positions(axis.target).astype(FLOAT32), axis.region
    shifted, last, several = (index + 0.5) / scale, source - 1, target > 1
    cropped = last * start + index * (end - start) * last / (target - 1)
    options = {
        "half_pixel": shifted - 0.5,
        "half_pixel_symmetric": source / 2 * (1 - target / (scale * source)) + shifted - 0.5,
        "pytorch_half_pixel": several.where(shifted - 0.5, 0),
        "tf_half_pixel_for_nn": shifted,
        "asymmetric": index / scale,
        "align_corners": several.where(index * last / (target - 1), 0),
        "tf_crop_and_resize": several.where(cropped, last * ((start + end) / 2)),
    }
    return choose(options, coordinates, "coordinate_transformation_mode")


def _nearest(axis: _Axis, position: Value, rounding: str) -> Value:
    below, above = position.floor(), position.ceil()
    past_half = position - below - 0.5
    return {
        "floor": below,
        "ceil": above,
        "round_prefer_floor": (past_half > ONNX_TIE_SLACK).where(above, below),
        "round_prefer_ceil": (past_half >= -ONNX_TIE_SLACK).where(above, below),
        _CEIL_IF_SHRINKING: (_scale(axis) < 1).where(above, below),
    }[rounding]


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' kernel, for distances from 0 to 2."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance <= 1).where(near, far)


def _taps(axis: _Axis, position: Value, method: _Method) -> tuple[Value, Value]:
    """The source indices and the weights that make each result, both [taps, results]."""
    radius = choose({"linear": 1, "cubic": 2}, method.mode, "mode")
    reach, stretch = radius, position.operand(1)
    if method.antialias:
        step = 1 / axis.scale if axis.scale != 0 else axis.source / dims.maximum(axis.target, 1)
        reach, stretch = dims.maximum(dims.ceil(step * radius), radius), _scale(axis).minimum(1)
    indices = position.floor() + Value.new_range(1 - reach, 2 * reach, 1).astype(FLOAT32)[:, None]
    distance = (abs(indices - position) * stretch).minimum(radius)
    weights = 1 - distance if radius == 1 else cubic_weight(distance, method.cubic_coefficient)
    if method.exclude_outside:
        weights = ((indices < 0) | (indices >= axis.source)).where(0, weights)
    total = weights.sum(0)
    return indices, weights / (total == 0).where(1, total)


def _resize_axis(x: Value, index: int, axis: _Axis, method: _Method) -> Value:
    position, last = _positions(axis, method.coordinates), axis.source - 1
    trailing = (1,) * (x.ndim - 1 - index)

    def picked(indices: Value) -> Value:
        return x.gather(indices.astype(INT64).maximum(0).minimum(last), index)

    if method.mode == "nearest":
        result = picked(_nearest(axis, position, method.rounding))
    else:
        indices, weights = _taps(axis, position, method)
        result = (picked(indices) * weights.reshape(weights.dims + trailing)).sum(index)
    if method.coordinates != "tf_crop_and_resize":
        return result
    outside = ((position < 0) | (position > last)).reshape(axis.target, *trailing)
    return outside.where(method.extrapolation_value, result)


def _fits_op(axes: list[_Axis], method: _Method) -> bool:
    if len(axes) not in (3, 4) or any(isinstance(a.scale, dims.Expression) for a in axes[2:]):
        return False
    if method.mode == "nearest":
        return method.coordinates in COORDINATES and method.rounding in ROUNDINGS
    return method.coordinates in COORDINATES and method.mode == "linear" and not method.antialias


def _resize(x: Value, axes: list[_Axis], method: _Method) -> Value:
    check_choice(method.mode, ("nearest", "linear", "cubic"), "mode")
    if method.mode != "nearest" and x.dtype not in FLOATS:
        raise Error(f"only nearest mode is supported for {x.dtype}")
    fits = _fits_op(axes, method)
    for index, axis in enumerate(axes[:2] if fits else axes):
        x = _resize_axis(x, index, axis, method) if axis.changes else x
    if not fits:
        return x
    height, width = [_Axis(1, 1), *axes[2:]][-2:]
    options: dict[str, Any] = {
        "size": (height.target, width.target),
        "scale": (height.scale, width.scale),
        "coordinates": method.coordinates,
    }
    if method.mode == "linear":
        return on_image(lambda image: image.resize_bilinear(**options), x)
    options |= {"rounding": method.rounding, "arithmetic": "onnx"}
    return on_image(lambda image: image.resize_nearest(**options), x)


@rule("Resize")
def resize(
    x: Value,
    roi_or_scales: Operand = None,
    scales: Numbers = (),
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
        return upsample(x, numbers(roi_or_scales), mode=mode)
    check_choice(nearest_mode, ROUNDINGS, "nearest_mode")
    if bool(scales) == bool(sizes):
        raise Error("exactly one of scales and sizes is needed")
    chosen = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    sources = [x.dims[axis] for axis in chosen]
    if sizes:
        changed = _sized(sources, sizes, keep_aspect_ratio_policy)
    else:
        changed = [_scaled(*two) for two in zip(sources, scales, strict=True)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize" and roi_or_scales is not None
    if roi := tuple(map(float, constant(roi_or_scales).flat)) if crops else ():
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
def upsample(x: Value, scales: Numbers, *, mode: str) -> Value:
    axes = [_scaled(*two) for two in zip(x.dims, scales, strict=True)]
    grows = all(isinstance(scale, int | float) and scale >= 1 for scale in scales)
    return _resize(x, axes, _Method(mode, "asymmetric", "floor" if grows else _CEIL_IF_SHRINKING))
