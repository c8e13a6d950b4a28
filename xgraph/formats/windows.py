"""Convolution and pooling of channels-first values, with one to three spatial axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from xgraph.formats.composites import pad_or_crop
from xgraph.ir.dims import Dim
from xgraph.ops.convolution import convolve_planes
from xgraph.ops.window import extent
from xgraph.value import Value


class Axis(NamedTuple):
    """How a window slides along one spatial axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def reach(self) -> Dim:
        return extent(self.kernel, self.dilation)

    def padded(self, total: Dim, auto_pad: str) -> Axis:
        """With this much padding, split as `auto_pad` says."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)


def keywords(axes: list[Axis]) -> dict[str, Any]:
    """The axes as the arguments of an op on images or volumes."""
    axes = [Axis(), *axes] if len(axes) == 1 else axes
    return {
        "stride": tuple(axis.stride for axis in axes),
        "dilation": tuple(axis.dilation for axis in axes),
        "padding": tuple((axis.before, axis.after) for axis in axes),
    }


def as_image(x: Value) -> Value:
    """[n, c, w] or [n, c, h, w] as [n, h, w, c]. The same turns ONNX's filters into xgraph's."""
    last = x.moveaxis(1, -1)
    return last.expand_dims(1) if x.ndim == 3 else last


def on_image(function: Callable[[Value], Value], x: Value) -> Value:
    """Applies an op on images to a channels-first value with one or two spatial axes."""
    result = function(as_image(x))
    return (result.squeeze(1) if x.ndim == 3 else result).moveaxis(-1, 1)


def convolve(
    x: Value,
    filter: Value,
    bias: Value | None,
    axes: list[Axis],
    groups: int,
    prepare: Callable[[Value], Value] | None = None,
) -> Value:
    """`prepare` is applied to the channels-last image."""

    def convolution(image: Value) -> Value:
        image = prepare(image) if prepare else image
        op = image.conv3d if len(axes) > 2 else image.conv2d
        return op(as_image(filter), bias, groups=groups, **keywords(axes))

    return on_image(convolution, x)


def convolve_transposed(
    x: Value, filter: Value, bias: Value | None, axes: list[Axis], extra: list[Dim], groups: int
) -> Value:
    def convolution(image: Value, weights: Value, bias: Any) -> Value:
        more: Any = [0, *extra][-2:]
        return image.conv_transpose2d(
            weights, bias, output_padding=more, groups=groups, **keywords(axes[-2:])
        )

    if len(axes) <= 2:
        return on_image(lambda image: convolution(image, as_image(filter), bias), x)
    # Along the first axis it is a convolution, by the flipped filter, of x with zeros between.
    depth = axes[0]
    gaps = [(0, (depth.stride - 1) * (i == 2)) for i in range(x.ndim + 1)]
    spread = as_image(x).expand_dims(2).pad(gaps).fuse_dims(1, 2)
    before = depth.reach - 1 - depth.before
    after = depth.reach - depth.stride - depth.after + extra[0]
    padded = pad_or_crop(spread, [(before, after) if i == 1 else (0, 0) for i in range(x.ndim)])
    flipped = as_image(filter.flip(2))
    volume = convolve_planes(convolution, padded, flipped, bias, groups, 1, depth.dilation)
    return volume.moveaxis(-1, 1)


def pool(function: Callable[..., Value], x: Value, axes: list[Axis], **options: bool) -> Value:
    if len(axes) <= 2:
        kernel = [1, *(axis.kernel for axis in axes)][-2:]
        return on_image(lambda image: function(image, kernel, **keywords(axes), **options), x)
    # A window is a box, so its first axis can be pooled apart from the others.
    planes = pool(function, x.fuse_dims(1, 2), axes[1:], **options).split_dim(1, x.dims[1:3])
    columns = pool(function, planes.fuse_dims(3, x.ndim - 3), [axes[0], Axis()], **options)
    return columns.split_dim(3, planes.dims[3:])
