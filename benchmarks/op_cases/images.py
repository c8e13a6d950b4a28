"""Ops on images: channels-last for xgraph and LiteRT, channels-first for the other engines."""

from collections.abc import Iterator
from functools import partial
from operator import methodcaller

import numpy as np

import xgraph as xg
from benchmarks.case import Case, normal
from benchmarks.measure import channels_first
from benchmarks.peer_files import Node

SIZES = {"small": (9, 11, 19), "large": (57, 59, 67)}  # Height, width and channels.

_VALID = 1  # TFLite's paddings. Its default is "same".

_image_case = partial(Case, images=True)


def cases(height: int, width: int, channels: int) -> Iterator[Case]:
    x = normal(1, height, width, channels)
    yield _convolution("conv2d 1x1", x, 2 * channels + 1, 1)
    yield _convolution("conv2d 3x3", x, channels + 2, 3)
    yield _convolution("conv2d 3x3 stride 2", x, channels + 2, 3, stride=2)
    yield _convolution("conv2d 3x3 dilated", x, channels + 2, 3, dilation=2)
    yield _convolution(
        "conv2d 3x3 grouped", normal(1, height, width, 3 * channels), 57, 3, groups=3
    )
    yield _convolution("conv2d 7x7 stem", normal(1, 4 * height + 1, 4 * width + 1, 3), 35, 7, 2)
    yield _convolution("depthwise_conv2d 3x3", x, channels, 3, groups=channels)
    yield _convolution("depthwise_conv2d 5x5 stride 2", x, channels, 5, 2, groups=channels)
    yield from _other_convolutions(x)
    yield from _pools(x)
    yield from _resamplings(x)
    yield from _rearrangements(x)


def _convolution(
    name: str,
    x: np.ndarray,
    outputs: int,
    kernel: int,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> Case:
    """With odd sizes, "same" padding is equal on both sides at these strides."""
    filter, bias = normal(outputs, kernel, kernel, x.shape[-1] // groups), normal(outputs)
    pad = kernel // 2 * dilation
    strides = {"strideW": stride, "strideH": stride}
    options = strides | {"dilationWFactor": dilation, "dilationHFactor": dilation}
    tflite = Node("CONV_2D:Conv2D", 0, filter, bias, **options)
    if groups == x.shape[-1]:
        kind = "DEPTHWISE_CONV_2D:DepthwiseConv2D"
        tflite = Node(kind, 0, filter.swapaxes(0, 3), bias, depthMultiplier=1, **options)
    layer = "Convolution" if groups == 1 else f"ConvolutionDepthWise 7={groups}"
    parameters = f"0={outputs} 1={kernel} 2={dilation} 3={stride} 4={pad} 5=1 6={filter.size}"
    return _image_case(
        name,
        [x],
        lambda x: x.conv2d(
            filter, bias, stride=stride, padding=pad, dilation=dilation, groups=groups
        ),
        tflite,
        Node(f"{layer} {parameters}", channels_first(filter), bias),
    )


def _other_convolutions(x: np.ndarray) -> Iterator[Case]:
    _, height, width, channels = x.shape
    outputs = channels + 2
    filter, bias = normal(outputs, 3, 3, channels), normal(outputs)
    shape = np.int32([1, 2 * height + 1, 2 * width + 1, outputs])
    options = {"padding": _VALID, "strideW": 2, "strideH": 2}
    yield _image_case(
        "conv_transpose2d",
        [x],
        methodcaller("conv_transpose2d", filter, bias, stride=2),
        Node("TRANSPOSE_CONV:TransposeConv", shape, filter, 0, bias, **options),
        Node(
            f"Deconvolution 0={outputs} 1=3 3=2 5=1 6={filter.size}", channels_first(filter), bias
        ),
    )
    taps = normal(outputs, 5, channels)
    yield _image_case(
        "conv1d",
        [x.reshape(1, -1, channels)],
        methodcaller("conv1d", taps, bias),
        ncnn=Node(f"Convolution1D 0={outputs} 1=5 5=1 6={taps.size}", channels_first(taps), bias),
    )


def _pools(x: np.ndarray) -> Iterator[Case]:
    options = {"padding": _VALID, "strideW": 2, "strideH": 2, "filterWidth": 3, "filterHeight": 3}
    for name, tflite, ncnn in (
        ("max_pool2d", "MAX_POOL_2D", 0),
        ("avg_pool2d", "AVERAGE_POOL_2D", 1),
    ):
        yield _image_case(
            name,
            [x],
            methodcaller(name, 3, stride=2),
            Node(f"{tflite}:Pool2D", 0, **options),
            Node(f"Pooling 0={ncnn} 1=3 2=2 5=1"),
        )
    yield _image_case(
        "global_avg_pool2d",
        [x],
        methodcaller("global_avg_pool2d", keepdims=True),
        Node("MEAN:Reducer", 0, np.int32([1, 2]), keepDims=True),
        Node("Pooling 0=1 4=1"),
    )
    yield Case(
        "argmax_pool2d, unpool2d",
        [x],
        lambda x: xg.Value.unpool2d(*x.argmax_pool2d(2), 2),
        onnx=False,
    )
    channels = 3 * x.shape[-1]
    weight, bias = normal(channels), normal(channels)
    yield _image_case(
        "group_norm",
        [normal(*x.shape[:3], channels)],
        methodcaller("group_norm", 3, weight, bias),
        ncnn=Node(f"GroupNorm 0=3 1={channels} 2=0.00001", weight, bias),
        onnx=Node("GroupNormalization", 0, weight, bias, num_groups=3),
    )


def _resamplings(x: np.ndarray) -> Iterator[Case]:
    _, height, width, _ = x.shape
    size = 2 * height, 2 * width
    yield _image_case(
        "resize_bilinear",
        [x],
        methodcaller("resize_bilinear", size),
        Node("RESIZE_BILINEAR:ResizeBilinear", 0, np.int32(size), halfPixelCenters=True),
        Node("Interp 0=2 1=2.0 2=2.0"),
    )
    yield _image_case(
        "resize_nearest",
        [x],
        methodcaller("resize_nearest", size),
        Node("RESIZE_NEAREST_NEIGHBOR:ResizeNearestNeighbor", 0, np.int32(size)),
        Node("Interp 0=1 1=2.0 2=2.0"),
    )


def _rearrangements(x: np.ndarray) -> Iterator[Case]:
    _, height, width, channels = x.shape
    yield _image_case(
        "concat",
        [x, normal(1, height, width, channels + 2)],
        lambda x, y: x.concat(y, axis=3),
        Node("CONCATENATION:Concatenation", 0, 1, axis=3),
        Node("Concat 0=0"),
    )
    widths = ((0, 0), (1, 1), (1, 1), (0, 0))
    yield _image_case(
        "pad",
        [x],
        methodcaller("pad", widths),
        Node("PAD", 0, np.int32(widths)),
        Node("Padding 0=1 1=1 2=1 3=1"),
    )
    yield _image_case(
        "depth_to_space",
        [normal(1, height, width, 4 * channels)],
        methodcaller("depth_to_space", 2),
        Node("DEPTH_TO_SPACE:DepthToSpace", 0, blockSize=2),
        Node("PixelShuffle 0=2 1=1"),
        onnx=Node("DepthToSpace", 0, blocksize=2),
    )
    yield _image_case(
        "space_to_depth",
        [normal(1, 2 * height, 2 * width, channels)],
        methodcaller("space_to_depth", 2),
        Node("SPACE_TO_DEPTH:SpaceToDepth", 0, blockSize=2),
        Node("Reorg 0=2 1=1"),
        onnx=Node("SpaceToDepth", 0, blocksize=2),
    )
