"""Resizing NHWC images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dim_arrays import tabulate
from xgraph.ir.dims import Dim, Number, Shape
from xgraph.ir.dtypes import ANY, FLOAT32, FLOATS, INTEGERS, NUMBERS, Array
from xgraph.ir.node import Floats, Ints, Node, Op, Typed
from xgraph.ir.quant import Quant
from xgraph.ops.interpolation import Filter, Sampling, rounded_to
from xgraph.ops.method import (
    DimLike,
    both,
    check_choice,
    check_image,
    common_dtype,
    method,
    real,
)

if TYPE_CHECKING:
    from xgraph.value import Value

Coordinates: TypeAlias = Literal["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
Rounding: TypeAlias = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]

#: How positions are rounded, which decides the pixel at a tie. PyTorch, ExecuTorch and LiteRT
#: multiply by a float32 step, and ONNX Runtime divides by a float32 scale.
Arithmetic: TypeAlias = Literal["float64", "pytorch", "onnx"]

COORDINATES, ARITHMETICS = get_args(Coordinates), get_args(Arithmetic)
#: Each takes a position, and how far from a half still counts as a tie.
ROUNDINGS: dict[str, Callable[[Any, float], Dim]] = {
    "floor": lambda position, slack: dims.floor(position),
    "ceil": lambda position, slack: dims.ceil(position),
    "round_prefer_floor": lambda position, slack: dims.ceil(position - (0.5 + slack)),
    "round_prefer_ceil": lambda position, slack: dims.floor(position + (0.5 + slack)),
}
ONNX_TIE_SLACK = 1e-6
_MAX_COMPARED = 1 << 16


def sample_point(
    source: Dim, target: Dim, scale: float, mode: str, coordinates: str, arithmetic: str
) -> tuple[Dim, Number]:
    """Along one axis, for result `dims.INDEX`: a source index, and the weight of the next one."""
    position = _position(source, target, scale, coordinates, arithmetic)
    if coordinates == "pytorch_half_pixel":
        position *= dims.is_positive(target - 1)
    slack = ONNX_TIE_SLACK * (arithmetic == "onnx")
    whole = dims.floor(position) if mode == "bilinear" else ROUNDINGS[mode](position, slack)
    first = dims.minimum(dims.maximum(whole, 0), source - 1)
    if mode != "bilinear":
        return first, 0.0
    return first, (position - whole) * dims.is_positive(dims.minimum(whole + 1, source - 1 - whole))


def _position(source: Dim, target: Dim, scale: float, coordinates: str, arithmetic: str) -> Any:
    """Where in the source result `dims.INDEX` lies."""
    single: Callable[[Any], Any] = dims.float32
    corners = coordinates == "align_corners"
    half = 0 if corners or coordinates == "asymmetric" else 0.5
    index = dims.INDEX + half
    top: Any
    bottom: Any
    if corners:
        top, bottom = source - 1, dims.maximum(target - 1, 1)
    else:
        top, bottom = (1, scale) if scale else (source, dims.maximum(target, 1))
    if arithmetic == "float64":
        return index * top / bottom - half
    if arithmetic == "pytorch":
        return single(index * single(top / bottom)) - half
    if corners:
        return single(single(index * top) / bottom)
    return single(single(index / single(bottom / dims.maximum(top, 1))) - half)


def reads_same_pixels(resize: Node, arithmetic: str) -> bool:
    """True only if it is certain that this arithmetic would pick what the node's own does."""
    mode, coordinates, own = (resize.attrs[key] for key in ("mode", "coordinates", "arithmetic"))

    def agree(source: Dim, target: Dim, scale: float) -> bool:
        if isinstance(source, int) and isinstance(target, int) and target <= _MAX_COMPARED:
            one, other = (
                tabulate(sample_point(source, target, scale, mode, coordinates, way)[0], target)
                for way in (own, arithmetic)
            )
            return np.array_equal(one, other)
        # Nothing rounds where the scale is a power of two.
        doubles = any(target == source * n and scale in (0, n) for n in (1, 2, 4, 8, 16, 32))
        return doubles and coordinates != "align_corners"

    axes = resize.inputs[0].dims[1:3], resize.dims[1:3], resize.attrs["scale"]
    return own == arithmetic or all(map(agree, *axes))


def _check(x: Node, size: Shape, scale: Floats, coordinates: str) -> None:
    check_image(x)
    check_choice(coordinates, COORDINATES, "coordinates")
    if len(size) != 2 or len(scale) != 2 or not all(0 <= factor < np.inf for factor in scale):
        raise Error(f"size {size} and scale {scale} must each be (height, width), and positive")


def _rule(
    x: Node, *, size: Shape, scale: Floats, mode: str, coordinates: str, arithmetic: str
) -> Typed:
    """`mode` is "bilinear" or a nearest rounding. A `scale` of 0 is the ratio of the sizes."""
    _check(x, size, scale, coordinates)
    check_choice(mode, ["bilinear", *ROUNDINGS], "the mode")
    check_choice(arithmetic, ARITHMETICS, "arithmetic")
    if dims.less(0, dims.product(size)) and dims.less(dims.product(x.dims[1:3]), 1):
        raise Error("an image without pixels cannot be resized")
    return (x.dims[0], *size, x.dims[3]), common_dtype(FLOATS if mode == "bilinear" else ANY, x)


def _resize(x: Array, *, size: Ints, scale: Floats, mode: str, **method: str) -> Array:
    if 0 in size:
        return np.empty((len(x), *size, x.shape[3]), x.dtype)
    for axis in (1, 2):
        point = sample_point(x.shape[axis], size[axis - 1], scale[axis - 1], mode, **method)
        first, weight = (tabulate(entry, size[axis - 1]) for entry in point)
        near, far, weight = (
            x.take(first, axis),
            x.take(first + (weight > 0), axis),
            weight.reshape(-1, *[1] * (3 - axis)),
        )
        x = (
            np.where(weight == 0, near, near * (1 - weight) + far * weight)
            if mode == "bilinear"
            else near
        )
    return x


RESIZE = Op("resize", _rule, _resize, "keeps")


def _factors(scale: float | Sequence[float] | None) -> Floats:
    return (0.0, 0.0) if scale is None else tuple(real(factor, "scale") for factor in both(scale))


def _apply(
    x: Value,
    size: DimLike | Sequence[DimLike],
    scale: float | Sequence[float] | None,
    mode: str,
    coordinates: str,
    arithmetic: str,
    quant: Quant | None,
) -> Value:
    result = x.apply(
        RESIZE,
        x,
        size=dims.as_shape(both(size)),
        scale=_factors(scale),
        mode=mode,
        coordinates=coordinates,
        arithmetic=arithmetic,
        quant=quant,
    )
    # Nodes that pick the same pixels have one form, whichever source they come from.
    if reads_same_pixels(result, "float64"):
        return result.with_inputs(x, arithmetic="float64")
    return result


def _filtered(
    x: Value,
    size: DimLike | Sequence[DimLike],
    scale: float | Sequence[float] | None,
    coordinates: str,
    filter: Filter,
    quant: Quant | None,
) -> Value:
    """The height, and then the width."""
    sizes, factors = dims.as_shape(both(size)), _factors(scale)
    _check(x, sizes, factors, coordinates)
    dtype, result = common_dtype(NUMBERS, x), x
    for axis, source, target, factor in zip((1, 2), x.dims[1:3], sizes, factors, strict=True):
        if source != target or factor not in (0, 1):
            sampling = Sampling.of(source, target, x.lift(factor, FLOAT32), factor)
            result = filter.apply(result, axis, sampling, sampling.positions(coordinates))
    return rounded_to(result.dequantize(), dtype).quantized_like(x, quant or x.quant)


class ResizeOps:
    __slots__ = ()

    @method
    def resize_bilinear(
        x: Value,
        size: DimLike | Sequence[DimLike],
        *,
        coordinates: Coordinates = "half_pixel",
        scale: float | Sequence[float] | None = None,
        antialias: bool = False,
        quant: Quant | None = None,
    ) -> Value:
        """Interpolates to `size` (height, width). `coordinates` and `scale` are as in ONNX.

        With `antialias`, the filter widens as the image shrinks, as in Pillow and PyTorch.
        Integers round to the nearest.
        """
        if antialias or x.real_dtype in INTEGERS:
            filter = Filter(None, bool(antialias), exclude_outside=bool(antialias))
            return _filtered(x, size, scale, coordinates, filter, quant)
        return _apply(x, size, scale, "bilinear", coordinates, "float64", quant)

    resize_bilinear_2d = resize_bilinear

    @method
    def resize_cubic(
        x: Value,
        size: DimLike | Sequence[DimLike],
        *,
        coordinates: Coordinates = "half_pixel",
        scale: float | Sequence[float] | None = None,
        antialias: bool = False,
        quant: Quant | None = None,
    ) -> Value:
        """As `resize_bilinear`, with PyTorch's bicubic filter; with `antialias` it is Pillow's."""
        filter = Filter(-0.5, antialias=True, exclude_outside=True) if antialias else Filter(-0.75)
        return _filtered(x, size, scale, coordinates, filter, quant)

    @method
    def resize_nearest(
        x: Value,
        size: DimLike | Sequence[DimLike],
        *,
        coordinates: Coordinates = "asymmetric",
        rounding: Rounding = "floor",
        scale: float | Sequence[float] | None = None,
        arithmetic: Arithmetic | None = None,
    ) -> Value:
        """Repeats or drops pixels to reach `size` (height, width); by default as PyTorch does.

        `arithmetic` decides ties: `"pytorch"` rounds as PyTorch and LiteRT do, and `"onnx"` as
        ONNX Runtime does. With other `coordinates` or `rounding`, the default is `"float64"`.
        """
        check_choice(rounding, ROUNDINGS, "rounding")
        usual = "pytorch" if (coordinates, rounding) == ("asymmetric", "floor") else "float64"
        return _apply(x, size, scale, rounding, coordinates, arithmetic or usual, None)
