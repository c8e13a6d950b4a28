"""Pooling over NHWC images."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import FLOATS, Array
from xgraph.ir.node import Ints, Node, Op, Typed
from xgraph.ir.quant import Quant
from xgraph.ops import window
from xgraph.ops.method import Operand, Pair, check_image, common_dtype, method, pair
from xgraph.ops.window import Padding

if TYPE_CHECKING:
    from xgraph.value import Value


def _max_pool_rule(x: Node, *, kernel: Ints, stride: Ints, dilation: Ints, padding: Shape) -> Typed:
    window.check_pixels(x)
    size = window.output_size(x, kernel, stride, dilation, padding)
    return (x.dims[0], *size, x.dims[3]), common_dtype(FLOATS, x)


def _max_pool(x: Array, **geometry: Ints) -> Array:
    return functools.reduce(
        np.maximum, (seen for *_, seen in window.taps(x, **geometry, fill=-np.inf))
    )


def _avg_pool_rule(
    x: Node, *, kernel: Ints, stride: Ints, dilation: Ints, padding: Shape, counted: Shape
) -> Typed:
    """`counted` is the part of each side's padding that the divisor includes."""
    typed = _max_pool_rule(x, kernel=kernel, stride=stride, dilation=dilation, padding=padding)
    if len(counted) != 4 or any(
        dims.less(size, 0)
        for part, whole in zip(counted, padding, strict=True)
        for size in (part, whole - part)
    ):
        raise Error(f"the counted padding {counted} must lie within the padding {padding}")
    return typed


def _avg_pool(x: Array, *, padding: Ints, counted: Ints, **geometry: Ints) -> Array:
    ones = np.ones((1, x.shape[1] + sum(counted[:2]), x.shape[2] + sum(counted[2:]), 1))
    rest = tuple(whole - part for whole, part in zip(padding, counted, strict=True))
    total = sum(seen for *_, seen in window.taps(x, padding=padding, **geometry))
    count = sum(seen for *_, seen in window.taps(ones, padding=rest, **geometry))
    return np.divide(total, count)


MAX_POOL2D = Op("max_pool2d", _max_pool_rule, _max_pool, "keeps")
AVG_POOL2D = Op("avg_pool2d", _avg_pool_rule, _avg_pool, "keeps")


def _geometry(
    x: Node, kernel: Pair, stride: Pair | None, dilation: Pair, padding: Padding, ceil_mode: bool
) -> tuple[dict[str, Shape], Shape]:
    """The attributes of a pooling op, and its padding before ceil mode extends it."""
    kernel, dilation = pair(kernel, "kernel"), pair(dilation, "dilation")
    stride = kernel if stride is None else pair(stride, "stride")
    asked = window.window_padding(x, kernel, stride, dilation, padding)
    sides = list(asked)
    for i in range(2 if ceil_mode else 0):
        reach, start = window.extent(kernel[i], dilation[i]), x.dims[1 + i] + sides[2 * i]
        # The last window must start inside the input or its leading padding.
        last = dims.ceil_divide(start + sides[2 * i + 1] - reach, stride[i])
        last = dims.minimum(last, (start - 1) // stride[i])
        sides[2 * i + 1] = dims.maximum(last * stride[i] + reach - start, 0)
    return {
        "kernel": kernel,
        "stride": stride,
        "dilation": dilation,
        "padding": tuple(sides),
    }, asked


class PoolingOps:
    __slots__ = ()

    @method
    def max_pool2d(
        x: Value,
        kernel: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
        dilation: Pair = 1,
        ceil_mode: bool = False,
        quant: Quant | None = None,
    ) -> Value:
        """The maximum of each window. Padding never wins; `stride` defaults to the kernel."""
        geometry, _ = _geometry(x, kernel, stride, dilation, padding, ceil_mode)
        return x.apply(MAX_POOL2D, x, quant=quant, **geometry)

    max_pooling_2d = max_pool2d

    @method
    def avg_pool2d(
        x: Value,
        kernel: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
        dilation: Pair = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        quant: Quant | None = None,
    ) -> Value:
        """The mean of each window; `stride` defaults to the kernel."""
        geometry, asked = _geometry(x, kernel, stride, dilation, padding, ceil_mode)
        counted = (
            tuple(map(dims.minimum, asked, geometry["padding"])) if count_include_pad else (0,) * 4
        )
        return x.apply(AVG_POOL2D, x, counted=counted, quant=quant, **geometry)

    average_pooling_2d = avg_pool2d

    @method
    def argmax_pool2d(x: Value, kernel: Pair, *, padding: Padding = "valid") -> tuple[Value, Value]:
        """Each window's maximum, and its int32 row-major position there. Windows do not overlap."""
        height, width = kernel = pair(kernel, "kernel")
        sides = window.window_padding(x, kernel, kernel, (1, 1), padding)
        maxima = x.max_pool2d(kernel, padding=(sides[:2], sides[2:]))
        batch, rows, columns, channels = maxima.dims
        padded = x.dequantize().pad(((0, 0), sides[:2], sides[2:], (0, 0)), -math.inf)
        covered = padded.slice((0, 0, 0, 0), (batch, rows * height, columns * width, channels))
        windows = covered.reshape(batch, rows, height, columns, width, channels).swapaxes(2, 3)
        return maxima, windows.fuse_dims(3, 2).argmax(3).astype(dtypes.INT32)

    argmax_pooling_2d = argmax_pool2d

    @method
    def unpool2d(x: Value, indices: Operand, kernel: Pair, *, padding: Padding = "valid") -> Value:
        """Undoes `argmax_pool2d`: each value returns to its position, and the rest is zero."""
        check_image(x)
        height, width = pair(kernel, "kernel")
        batch, rows, columns, channels = x.dims
        chosen = x.lift(indices)
        common_dtype(dtypes.INTEGERS, chosen)
        positions = x.new_range(0, height * width, 1).reshape(height, 1, width, 1)
        hit = chosen.astype(dtypes.INT32).expand_dims((2, 4)) == positions.astype(dtypes.INT32)
        spread = hit.where(x.expand_dims((2, 4)), 0, quant=x.quant)
        top, bottom, left, right = window.explicit_padding(padding, (0, 0))
        size = (batch, rows * height - top - bottom, columns * width - left - right, channels)
        return spread.reshape(batch, rows * height, columns * width, channels).slice(
            (0, top, left, 0), size
        )

    unpooling_2d = unpool2d

    @method
    def global_avg_pool2d(x: Value, *, keepdims: bool = False, quant: Quant | None = None) -> Value:
        """The mean over height and width."""
        return x.mean((-3, -2), keepdims=keepdims, quant=quant)

    global_average_pooling_2d = global_avg_pool2d
