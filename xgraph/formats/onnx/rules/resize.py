"""Resize. Images in its common modes get the resize op, and all else goes axis by axis."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from xgraph.compiler.rewrite import size_arithmetic as arithmetic
from xgraph.compiler.rewrite.sizes import from_numbers
from xgraph.errors import Error
from xgraph.formats.onnx.operands import NotConstant, Numbers, Operand, constant, numbers, plain
from xgraph.formats.onnx.table import choose, rule
from xgraph.formats.windows import on_image
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Number, Shape
from xgraph.ir.dtypes import ANY, FLOAT32, FLOATS, INT64, NUMBERS
from xgraph.ir.node import Ints
from xgraph.ops.interpolation import Filter, Sampling, rounded_to
from xgraph.ops.method import axis_of, check_choice, common_dtype
from xgraph.ops.resize import COORDINATES, ONNX_TIE_SLACK, ROUNDINGS
from xgraph.value import Value

#: Before opset 11, nearest mode rounds up on an axis that shrinks, and otherwise down.
_CEIL_IF_SHRINKING = "ceil_if_shrinking"


class _Axis(NamedTuple):
    source: Dim
    target: Dim
    #: 0 stands for the ratio of the sizes.
    scale: Number = 0
    region: tuple[Value, Value] | None = None

    @property
    def changes(self) -> bool:
        return self.source != self.target or self.scale not in (0, 1) or bool(self.region)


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


def _nearest(sampling: Sampling, position: Value, rounding: str) -> Value:
    below, above = position.floor(), position.ceil()
    past_half = position - below - 0.5
    return {
        "floor": below,
        "ceil": above,
        "round_prefer_floor": (past_half > ONNX_TIE_SLACK).where(above, below),
        "round_prefer_ceil": (past_half >= -ONNX_TIE_SLACK).where(above, below),
        _CEIL_IF_SHRINKING: (sampling.scale < 1).where(above, below),
    }[rounding]


def _resize_axis(x: Value, index: int, axis: _Axis, method: _Method) -> Value:
    sampling = Sampling.of(axis.source, axis.target, from_numbers(axis.scale), axis.scale)
    sampling = sampling._replace(region=axis.region or sampling.region)
    position, last = sampling.positions(method.coordinates), axis.source - 1
    trailing = (1,) * (x.ndim - 1 - index)
    if method.mode == "nearest":
        nearest = _nearest(sampling, position, method.rounding)
        result = x.gather(nearest.astype(INT64).maximum(0).minimum(last), index)
    else:
        cubic = method.cubic_coefficient if method.mode == "cubic" else None
        filter = Filter(cubic, method.antialias, method.exclude_outside)
        result = filter.apply(x, index, sampling, position)
    if method.coordinates != "tf_crop_and_resize":
        return result
    outside = ((position < 0) | (position > last)).reshape(axis.target, *trailing)
    return outside.where(Value.lift(method.extrapolation_value).astype(result.dtype), result)


def _fits_op(axes: list[_Axis], method: _Method) -> bool:
    if len(axes) not in (3, 4) or any(isinstance(a.scale, dims.Expression) for a in axes[2:]):
        return False
    if method.mode == "nearest":
        return method.coordinates in COORDINATES and method.rounding in ROUNDINGS
    return method.coordinates in COORDINATES and method.mode == "linear" and not method.antialias


def _resize(x: Value, axes: list[_Axis], method: _Method) -> Value:
    check_choice(method.mode, ("nearest", "linear", "cubic"), "mode")
    dtype = common_dtype(ANY if method.mode == "nearest" else NUMBERS, x)
    fits = _fits_op(axes, method) and (method.mode == "nearest" or dtype in FLOATS)
    for index, axis in enumerate(axes[:2] if fits else axes):
        x = _resize_axis(x, index, axis, method) if axis.changes else x
    if not fits:
        return rounded_to(x, dtype)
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


def _region(operand: Operand) -> Value:
    """A region may be a float64 constant."""
    is_value = isinstance(operand, Value)
    return plain(operand) if is_value else Value.lift(constant(operand).astype(FLOAT32))


def _is_whole(start: Value, end: Value) -> bool:
    try:
        return constant(start).item() == 0 and constant(end).item() == 1
    except NotConstant:
        return False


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
    if crops and (roi := _region(roi_or_scales)).element_count:
        regions = zip(changed, *roi.reshape(2, len(chosen)), strict=True)
        changed = [
            axis if _is_whole(start, end) else axis._replace(region=(start, end))
            for axis, start, end in regions
        ]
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
