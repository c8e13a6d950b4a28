"""Convolutions over NHWC images, with filters [out, kh, kw, in / groups]."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import FLOAT32, Array, DType
from xgraph.ir.node import Ints, Node, Op, Typed
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.ops import window
from xgraph.ops.matrix import product_dtype, weights_and_bias
from xgraph.ops.method import (
    DimLike,
    Operand,
    Pair,
    both,
    check_image,
    check_rank,
    check_size,
    integer,
    method,
    pair,
    slice_axis,
)
from xgraph.ops.window import Padding

if TYPE_CHECKING:
    from xgraph.value import Value

_FILTER = "the filter [out, kh, kw, in/groups]"
_MOST_PLANES = 10_000


def _check_channels(x: Node, filter: Node, bias: Node | None, groups: int) -> DType:
    outputs, inputs = filter.dims[0], filter.dims[3]
    if groups < 1 or not isinstance(outputs, int) or outputs % groups:
        raise Error(f"groups={groups} must divide the filter's {outputs} output channels")
    if dims.differ(x.dims[3], inputs * groups):
        raise Error(
            f"the input has {x.dims[3]} channels, but the filter takes {inputs} x {groups} groups;"
            " images are NHWC and filters [out, kh, kw, in/groups]"
        )
    return product_dtype(x, filter, bias, channel_axis=0)


def _check_dynamic(x: Node, pointwise: bool) -> None:
    if x.quant is DYNAMIC and x.attrs["axes"] < 3 and not pointwise:
        raise Error("the pixels of an image must share one scale; use quantize_dynamic(axes=3)")


def _conv_rule(
    x: Node,
    filter: Node,
    bias: Node | None = None,
    *,
    stride: Ints,
    dilation: Ints,
    padding: Shape,
    groups: int,
) -> Typed:
    check_rank(filter, 4, _FILTER)
    check_image(x)
    dtype = _check_channels(x, filter, bias, groups)
    size = window.output_size(x, filter.dims[1:3], stride, dilation, padding)
    _check_dynamic(x, pointwise=(*filter.dims[1:3], *stride) == (1,) * 4 and not any(padding))
    return (x.dims[0], *size, filter.dims[0]), dtype


def _grouped_product(pixels: Array, weights: Array, groups: int) -> Array:
    """[..., groups * in] by [groups * out, in]."""
    outputs, inputs = weights.shape
    rows = pixels.reshape(np.prod(pixels.shape[:-1]), groups, inputs).transpose(1, 0, 2)
    result = rows @ weights.reshape(groups, outputs // groups, inputs).transpose(0, 2, 1)
    return result.transpose(1, 0, 2).reshape(*pixels.shape[:-1], outputs)


def _conv(x: Array, filter: Array, bias: Any = 0, *, groups: int, **geometry: Ints) -> Array:
    taps = window.taps(x, filter.shape[1:3], **geometry)
    return sum((_grouped_product(seen, filter[:, y, x], groups) for y, x, seen in taps), bias)


def _transposed_rule(
    x: Node,
    filter: Node,
    bias: Node | None = None,
    *,
    stride: Ints,
    dilation: Ints,
    padding: Shape,
    output_padding: Shape,
    groups: int,
) -> Typed:
    check_rank(filter, 4, _FILTER)
    window.check_pixels(x)
    window.check_window(x, filter.dims[1:3], stride, dilation, padding)
    _check_dynamic(x, pointwise=False)
    if len(output_padding) != 2 or any(dims.less(e, 0) for e in output_padding):
        raise Error(f"output_padding must be two sizes that are not negative, not {output_padding}")
    size = [
        (x.dims[1 + i] - 1) * stride[i]
        + window.extent(filter.dims[1 + i], dilation[i])
        + output_padding[i]
        - padding[2 * i]
        - padding[2 * i + 1]
        for i in range(2)
    ]
    if any(dims.less(dim, 1) for dim in size):
        raise Error(f"the result would be {size[0]} by {size[1]} pixels; use less padding")
    return (x.dims[0], *size, filter.dims[0]), _check_channels(x, filter, bias, groups)


def _transposed(
    x: Array,
    filter: Array,
    bias: Any = 0,
    *,
    stride: Ints,
    dilation: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
) -> Array:
    span = [(x.shape[1 + i] - 1) * stride[i] + 1 for i in range(2)]
    full = [span[i] + (filter.shape[1 + i] - 1) * dilation[i] + output_padding[i] for i in range(2)]
    result = np.zeros((x.shape[0], *full, filter.shape[0]))
    for row, column in np.ndindex(*filter.shape[1:3]):
        top, left = row * dilation[0], column * dilation[1]
        target = result[:, top : top + span[0] : stride[0], left : left + span[1] : stride[1]]
        target += _grouped_product(x, filter[:, row, column], groups)
    return result[:, padding[0] : full[0] - padding[1], padding[2] : full[1] - padding[3]] + bias


CONV2D = Op("conv2d", _conv_rule, _conv, "sums")
CONV_TRANSPOSE2D = Op("conv_transpose2d", _transposed_rule, _transposed, "sums")


def _three(setting: Any, what: str) -> tuple[Any, ...]:
    items = tuple(setting) if isinstance(setting, Iterable) else (setting,) * 3
    if len(items) != 3:
        raise Error(f"give {what} once, or for each of depth, height and width, not {setting}")
    return items


def convolve_planes(
    convolution: Callable[[Value, Value, Operand | None], Value],
    x: Value,
    filter: Value,
    bias: Operand | None,
    groups: int,
    stride: int = 1,
    dilation: int = 1,
) -> Value:
    """Makes a 3-D `convolution(images, filter, bias)` of a 2-D one, with the depth not padded.

    Each plane of the result comes from one image, whose channels are all the planes that it reads.
    """
    (batch, depth, _, _, channels), (_, taps, _, _, each) = x.dims, filter.dims
    taps, reach = integer(taps, "the filter's depth"), window.extent(taps, dilation)
    if not 0 < taps <= _MOST_PLANES:
        raise Error(f"the filter's depth must be from 1 to {_MOST_PLANES}, not {taps}")
    check_size(channels, each * groups, "the count of input channels")
    count = (depth - reach) // stride + 1
    if dims.less(depth, reach):
        raise Error(f"the window's depth {reach} exceeds the padded input's {depth}; add padding")
    planes = [
        slice_axis(x, 1, tap * dilation, count, stride).fuse_dims(0, 2) for tap in range(taps)
    ]
    if each == 1 < groups and x.dtype == FLOAT32 and not filter.quant:
        # Depthwise kernels are far faster than those for a few channels in each group.
        terms = [convolution(p, filter[:, i], None if i else bias) for i, p in enumerate(planes)]
        return sum(terms[1:], terms[0]).split_dim(0, (batch, count))
    first, *others = (images.reshape(*images.dims[:3], groups, each) for images in planes)
    images = (first.concatenate(*others, axis=4) if others else first).fuse_dims(3, 2)
    if filter.data is None or (filter.quant and filter.quant.block):
        flat = filter.dequantize() if filter.quant and not filter.quant.per_tensor else filter
        flat = flat.moveaxis(1, 3).fuse_dims(3, 2)
    else:
        moved = np.moveaxis(filter.data, 1, 3)
        flat = x.new_constant(moved.reshape(*moved.shape[:3], taps * int(each)), filter.quant)
    return convolution(images, flat, bias).split_dim(0, (batch, count))


class ConvolutionOps:
    __slots__ = ()

    @method
    def conv2d(
        x: Value,
        filter: Operand,
        bias: Operand | None = None,
        *,
        stride: Pair = 1,
        padding: Padding = "valid",
        dilation: Pair = 1,
        groups: int = 1,
        quant: Quant | None = None,
    ) -> Value:
        """Convolves [batch, height, width, in] with a filter [out, kh, kw, in / groups]."""
        operands = weights_and_bias(x, filter, bias)
        check_rank(operands[0], 4, _FILTER)
        stride, dilation = pair(stride, "stride"), pair(dilation, "dilation")
        return x.apply(
            CONV2D,
            x,
            *operands,
            stride=stride,
            dilation=dilation,
            padding=window.window_padding(x, operands[0].dims[1:3], stride, dilation, padding),
            groups=integer(groups, "groups"),
            quant=quant,
        )

    convolution_2d = conv2d

    @method
    def depthwise_conv2d(
        x: Value,
        filter: Operand,
        bias: Operand | None = None,
        *,
        stride: Pair = 1,
        padding: Padding = "valid",
        dilation: Pair = 1,
        quant: Quant | None = None,
    ) -> Value:
        """`conv2d` with one group for each channel; the filter is [in * multiplier, kh, kw, 1]."""
        check_image(x)
        weights, channels = x.operand(filter), integer(x.dims[3], "the channel count")
        check_rank(weights, 4, _FILTER)
        check_size(weights.dims[3], 1, "the last size of a filter [in * multiplier, kh, kw, 1]")
        return x.conv2d(
            weights,
            bias,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=channels,
            quant=quant,
        )

    depthwise_convolution_2d = depthwise_conv2d

    @method
    def conv1d(
        x: Value,
        filter: Operand,
        bias: Operand | None = None,
        *,
        stride: int = 1,
        padding: str | int | Sequence[DimLike] = "valid",
        dilation: int = 1,
        groups: int = 1,
        quant: Quant | None = None,
    ) -> Value:
        """Convolves [batch, length, in] with a filter [out, k, in / groups]."""
        weights = x.operand(filter)
        check_rank(x, 3, "the input [batch, length, channels]")
        check_rank(weights, 3, "the filter [out, k, in/groups]")
        if weights.data is None:
            weights = weights.expand_dims(1)
        else:
            weights = x.new_constant(weights.data[:, None], weights.quant)
        sides: Any = padding if isinstance(padding, str) else (0, padding)
        result = x.expand_dims(1).conv2d(
            weights,
            bias,
            stride=(1, stride),
            padding=sides,
            dilation=(1, dilation),
            groups=groups,
            quant=quant,
        )
        return result.squeeze(1)

    @method
    def conv3d(
        x: Value,
        filter: Operand,
        bias: Operand | None = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: Padding = "valid",
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        quant: Quant | None = None,
    ) -> Value:
        """Convolves [batch, depth, height, width, in] with a filter [out, kd, kh, kw, in / groups].

        Settings are as for `conv2d`, with the depth's first.
        """
        weights, groups = x.operand(filter), integer(groups, "groups")
        check_rank(x, 5, "the input [batch, depth, height, width, channels]")
        check_rank(weights, 5, "the filter [out, kd, kh, kw, in/groups]")
        strides, dilations = _three(stride, "stride"), _three(dilation, "dilation")
        step, spacing = pair(strides[0], "stride")[0], pair(dilations[0], "dilation")[0]
        along: Any = padding
        across: Any = padding
        if not isinstance(padding, str):
            sides, *across = _three(padding, "padding")
            along = sides, 0
        total = window.same_total(x.dims[1], window.extent(weights.dims[1], spacing), step)
        ends = window.explicit_padding(along, (total, 0))[:2]
        padded = x.pad(((0, 0), ends, (0, 0), (0, 0), (0, 0))) if any(ends) else x
        settings: dict[str, Any] = {"stride": strides[1:], "dilation": dilations[1:]}

        def convolution(images: Value, flat: Value, bias: Operand | None) -> Value:
            return images.conv2d(flat, bias, padding=across, groups=groups, quant=quant, **settings)

        return convolve_planes(convolution, padded, weights, bias, groups, step, spacing)

    @method
    def conv_transpose2d(
        x: Value,
        filter: Operand,
        bias: Operand | None = None,
        *,
        stride: Pair = 1,
        padding: Padding = "valid",
        output_padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        quant: Quant | None = None,
    ) -> Value:
        """Transposed convolution. The filter is [out, kh, kw, in / groups] and is not flipped.

        Padding is cut from the result; "same" makes the result `stride` times the input's size.
        """
        operands = weights_and_bias(x, filter, bias)
        check_rank(operands[0], 4, _FILTER)
        stride, dilation = pair(stride, "stride"), pair(dilation, "dilation")
        extra = dims.as_shape(both(output_padding))
        surplus = [
            window.extent(size, spacing) - step + more
            for size, spacing, step, more in zip(
                operands[0].dims[1:3], dilation, stride, extra, strict=False
            )
        ]
        if isinstance(padding, str) and padding != "valid":
            extra = tuple(
                more + dims.maximum(-total, 0) for more, total in zip(extra, surplus, strict=False)
            )
        return x.apply(
            CONV_TRANSPOSE2D,
            x,
            *operands,
            stride=stride,
            dilation=dilation,
            padding=window.explicit_padding(padding, (dims.maximum(total, 0) for total in surplus)),
            output_padding=extra,
            groups=integer(groups, "groups"),
            quant=quant,
        )

    deconvolution_2d = conv_transpose2d
