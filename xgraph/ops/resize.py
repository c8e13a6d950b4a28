"""Resizing NHWC images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dim_arrays import tabulate
from xgraph.ir.dims import Dim, Number, Shape
from xgraph.ir.dtypes import ANY, FLOATS, Array
from xgraph.ir.node import Floats, Ints, Node, Op, Typed
from xgraph.ir.quant import Quant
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

COORDINATES = get_args(Coordinates)
ROUNDINGS: dict[str, Callable[[Number], Dim]] = {
    "floor": dims.floor,
    "ceil": dims.ceil,
    "round_prefer_floor": lambda position: dims.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: dims.floor(position + 0.5),
}


def sample_point(
    source: Dim, target: Dim, scale: float, mode: str, coordinates: str
) -> tuple[Dim, Number]:
    """Along one axis, for result `dims.INDEX`: a source index, and the weight of the next one."""
    index: Any = dims.INDEX
    top, bottom = (1, scale) if scale else (source, dims.maximum(target, 1))
    if coordinates == "align_corners":
        position = index * (source - 1) / dims.maximum(target - 1, 1)
    elif coordinates == "asymmetric":
        position = index * top / bottom
    else:
        position = (index + 0.5) * top / bottom - 0.5
    if coordinates == "pytorch_half_pixel":
        position *= _is_positive(target - 1)
    whole = dims.floor(position) if mode == "bilinear" else ROUNDINGS[mode](position)
    first = dims.minimum(dims.maximum(whole, 0), source - 1)
    if mode != "bilinear":
        return first, 0.0
    return first, (position - whole) * _is_positive(dims.minimum(whole + 1, source - 1 - whole))


def _is_positive(size: Dim) -> Dim:
    return dims.minimum(dims.maximum(size, 0), 1)


def _rule(x: Node, *, size: Shape, scale: Floats, mode: str, coordinates: str) -> Typed:
    """`mode` is "bilinear" or a nearest rounding. A `scale` of 0 is the ratio of the sizes."""
    check_image(x)
    check_choice(mode, ["bilinear", *ROUNDINGS], "the mode")
    check_choice(coordinates, COORDINATES, "coordinates")
    if len(size) != 2 or len(scale) != 2 or not all(0 <= factor < np.inf for factor in scale):
        raise Error(f"size {size} and scale {scale} must each be (height, width), and positive")
    if 0 in x.dims[1:3]:
        raise Error("an image without pixels cannot be resized")
    return (x.dims[0], *size, x.dims[3]), common_dtype(FLOATS if mode == "bilinear" else ANY, x)


def _resize(x: Array, *, size: Ints, scale: Floats, mode: str, coordinates: str) -> Array:
    for axis in (1, 2):
        point = sample_point(x.shape[axis], size[axis - 1], scale[axis - 1], mode, coordinates)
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


def _apply(
    x: Value,
    size: DimLike | Sequence[DimLike],
    scale: float | Sequence[float] | None,
    mode: str,
    coordinates: str,
    quant: Quant | None,
) -> Value:
    factors = (
        (0.0, 0.0) if scale is None else tuple(real(factor, "scale") for factor in both(scale))
    )
    return x.apply(
        RESIZE,
        x,
        size=dims.as_shape(both(size)),
        scale=factors,
        mode=mode,
        coordinates=coordinates,
        quant=quant,
    )


class ResizeOps:
    __slots__ = ()

    @method
    def resize_bilinear(
        x: Value,
        size: DimLike | Sequence[DimLike],
        *,
        coordinates: Coordinates = "half_pixel",
        scale: float | Sequence[float] | None = None,
        quant: Quant | None = None,
    ) -> Value:
        """Interpolates to `size` (height, width). `coordinates` and `scale` are as in ONNX."""
        return _apply(x, size, scale, "bilinear", coordinates, quant)

    resize_bilinear_2d = resize_bilinear

    @method
    def resize_nearest(
        x: Value,
        size: DimLike | Sequence[DimLike],
        *,
        coordinates: Coordinates = "asymmetric",
        rounding: Rounding = "floor",
        scale: float | Sequence[float] | None = None,
    ) -> Value:
        """Repeats or drops pixels to reach `size` (height, width); by default as PyTorch does."""
        check_choice(rounding, ROUNDINGS, "rounding")
        return _apply(x, size, scale, rounding, coordinates, None)
