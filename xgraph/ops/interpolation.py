"""Resizing along one axis with any count of taps: cubic, antialiased, and of integers."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim, Number
from xgraph.ir.dtypes import FLOAT32, INT32, UINT8, Array, DType
from xgraph.ir.node import Node, Op, Typed
from xgraph.ops.method import Operand, check_axis, check_choice, check_rank, check_size

if TYPE_CHECKING:
    from xgraph.value import Value


def _rule(x: Node, starts: Node, weights: Node, *, axis: int) -> Typed:
    """Result i is the sum of `weights[i, t] * x[starts[i] + t]` along the axis.

    Taps past an end read that end, and a weight of 0 reads nothing.
    """
    check_axis(axis, x.ndim)
    check_rank(starts, 1, "the starts")
    check_rank(weights, 2, "the weights")
    check_size(weights.dims[0], starts.dims[0], "the count of rows of weights")
    given = x.dtype, starts.dtype, weights.dtype
    if given not in ((FLOAT32, INT32, FLOAT32), (UINT8, INT32, FLOAT32)) or x.quant or starts.quant:
        raise Error("this op takes plain float32 or uint8, int32 starts and float32 weights")
    if dims.less(weights.dims[1], 1):
        raise Error("each result needs a tap")
    if dims.less(0, starts.dims[0]) and dims.less(x.dims[axis], 1):
        raise Error("an image without pixels cannot be resized")
    return (*x.dims[:axis], starts.dims[0], *x.dims[axis + 1 :]), FLOAT32


def _interpolate(x: Array, starts: Array, weights: Array, *, axis: int) -> Array:
    rows = np.moveaxis(x, axis, -1)
    total = np.zeros((*rows.shape[:-1], len(starts)))
    for tap, weight in enumerate(weights.T):
        seen = rows[..., np.clip(starts.astype(np.int64) + tap, 0, x.shape[axis] - 1)]
        total += np.where(weight == 0, 0, seen * weight)
    return np.moveaxis(total, -1, axis)


INTERPOLATE = Op("interpolate", _rule, _interpolate)


class Sampling(NamedTuple):
    """How the results along an axis lie over its source."""

    source: Dim
    target: Dim
    #: The results for each element of the source, as a float32 scalar.
    scale: Value
    #: At least the reciprocal of `scale`.
    step: Number
    #: For "tf_crop_and_resize": where the first and the last result lie, from 0 to 1.
    region: tuple[Operand, Operand] = (0, 1)

    @classmethod
    def of(cls, source: Dim, target: Dim, value: Value, scale: Number) -> Sampling:
        """`value` holds `scale`, in which 0 stands for the ratio of the sizes."""
        if scale != 0:
            return cls(source, target, value, 1 / scale)
        ratio = value.operand(target) / value.operand(source)
        return cls(source, target, ratio, source / dims.maximum(target, 1))

    def positions(self, coordinates: str) -> Value:
        """Where in the source each result lies, with ONNX Runtime's float32 arithmetic."""
        scale = self.scale
        source, target, start, end = map(scale.operand, (self.source, self.target, *self.region))
        index = scale.new_range(0, self.target, 1).astype(FLOAT32)
        shifted, last, several = (index + 0.5) / scale, source - 1, target > 1
        cropped = last * start + index * (end - start) * last / (target - 1)
        middle = (last * ((start + end) / 2)).broadcast_to(index.dims)
        options = {
            "half_pixel": shifted - 0.5,
            "half_pixel_symmetric": source / 2 * (1 - target / (scale * source)) + shifted - 0.5,
            "pytorch_half_pixel": several.where(shifted - 0.5, 0),
            "tf_half_pixel_for_nn": shifted,
            "asymmetric": index / scale,
            "align_corners": several.where(index * last / (target - 1), 0),
            "tf_crop_and_resize": several.where(cropped, middle),
        }
        check_choice(coordinates, options, "coordinates")
        return options[coordinates]


class Filter(NamedTuple):
    """What weighs the elements around a result."""

    #: The coefficient of Keys' cubic, or None for a triangle.
    cubic: float | None = None
    #: Whether it widens as the axis shrinks.
    antialias: bool = False
    #: Whether taps past an end weigh nothing. Otherwise they read that end.
    exclude_outside: bool = False

    def apply(self, x: Value, axis: int, sampling: Sampling, positions: Value) -> Value:
        """x resized along the axis, as float32."""
        radius = 1 if self.cubic is None else 2
        reach: Dim = radius
        stretch = positions.operand(1)
        if self.antialias:
            reach = dims.maximum(dims.ceil(sampling.step * radius), radius)
            stretch = sampling.scale.minimum(1)
        starts = positions.floor() + (1 - reach)
        taps = starts[:, None] + x.new_range(0, 2 * reach, 1).astype(FLOAT32)
        distance = (abs(taps - positions[:, None]) * stretch).minimum(radius)
        weights = 1 - distance if self.cubic is None else cubic_weight(distance, self.cubic)
        if self.exclude_outside:
            weights = ((taps < 0) | (taps >= sampling.source)).where(0, weights)
        total = weights.sum(1, keepdims=True)
        weights /= (total == 0).where(1, total)
        x = x if x.dtype == UINT8 and not x.quant else x.dequantize().astype(FLOAT32)
        return x.apply(INTERPOLATE, x, starts.astype(INT32), weights, axis=axis)


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' kernel, for distances from 0 to 2. It is exactly 0 at 1 and at 2."""
    near = (distance - 1) * ((distance * (a + 2) - 1) * distance - 1)
    far = (distance - 1) * (distance - 2).square() * a
    return (distance <= 1).where(near, far)


def rounded_to(x: Value, dtype: DType) -> Value:
    """Integers round to the nearest, and saturate."""
    return (x.rint() if dtype in dtypes.INTEGERS and x.dtype != dtype else x).astype(dtype)
