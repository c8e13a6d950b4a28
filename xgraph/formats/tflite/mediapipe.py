"""MediaPipe's custom operators, which LiteRT runs too. Their options are raw C structs."""

from __future__ import annotations

import struct

from xgraph.formats.foreign import require
from xgraph.formats.tflite.layers import transposed_convolution
from xgraph.formats.tflite.table import Call, rule
from xgraph.ir.dims import Dim
from xgraph.ir.node import Ints
from xgraph.ops.method import check_pair, check_rank
from xgraph.ops.window import Padding
from xgraph.value import Value

_PADDINGS: dict[int, Padding] = {1: "same", 2: "valid"}


def _options(c: Call, count: int) -> tuple[Padding, Ints]:
    """The padding, and the `count` numbers after it."""
    data, layout = c.tensors.custom_options(c.operator), struct.Struct(f"<{1 + count}i")
    require(len(data) >= layout.size, f"the options take {layout.size} bytes, not {len(data)}")
    padding, *numbers = layout.unpack_from(data)
    require(padding in _PADDINGS, f"the padding {padding} is unknown")
    return _PADDINGS[padding], tuple(numbers)


@rule("CUSTOM 'Convolution2DTransposeBias'")
def _transposed(c: Call) -> Value:
    padding, (stride_w, stride_h) = _options(c, 2)
    x, filter, stride = c[0], c[1], (stride_h, stride_w)
    check_rank(x, 4, "the input")
    check_rank(filter, 4, "the filter")
    check_pair(stride, "stride")
    source, result = (c.tensors.table(indices[0]) for indices in (c.inputs, c.outputs))
    declared = len(source.shape) == len(result.shape) == 4 and -1 not in result.shape_signature[1:3]
    size: list[Dim] = []
    for axis, step in enumerate(stride, 1):
        # Several sizes of the result fit one of the input. The declared shapes tell which is meant.
        last = step if padding == "same" else filter.dims[axis]
        if declared:
            last = result.shape[axis] - (source.shape[axis] - 1) * step
            first = 1 if padding == "same" else filter.dims[axis]
            require(first <= last < first + step, "the result's shape does not fit the input's")
        size.append((x.dims[axis] - 1) * step + last)
    return transposed_convolution(c, x, filter, c[2], size, stride, padding)


def _pooling(c: Call) -> tuple[Ints, Padding]:
    padding, (stride_w, stride_h, width, height, activation) = _options(c, 5)
    require((stride_h, stride_w) == (height, width), "the stride must be the window's size")
    require(not activation, "a fused activation is not supported")
    return (height, width), padding


@rule("CUSTOM 'MaxPoolingWithArgmax2D'")
def _argmax_pool(c: Call) -> tuple[Value, Value]:
    kernel, padding = _pooling(c)
    return c[0].argmax_pool2d(kernel, padding=padding)


@rule("CUSTOM 'MaxUnpooling2D'")
def _unpool(c: Call) -> Value:
    """Windows do not overlap, so neither padding removes anything."""
    return c[0].unpool2d(c[1].astype("int32"), _pooling(c)[0])
