"""The geometry that ONNX's convolutions and poolings share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.node import Ints
from xgraph.ops.method import check_choice
from xgraph.ops.window import extent, same_total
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


def given_axes(x: Value, kernel: Shape, strides: Ints, dilations: Ints, pads: Ints) -> list[Axis]:
    rank = x.ndim - 2
    ones = (1,) * rank
    strides, dilations, pads = strides or ones, dilations or ones, pads or (0, 0) * rank
    if rank < 1 or {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise Error(f"the kernel, strides, dilations and pads must fit an input of rank {x.ndim}")
    if not dims.is_static(kernel) or min(*map(int, kernel), *strides, *dilations) < 1:
        raise Error("the kernel's size, strides and dilations must be fixed and positive")
    return list(map(Axis, map(int, kernel), strides, dilations, pads[:rank], pads[rank:]))


def is_same(auto_pad: str, pads: Ints) -> bool:
    check_choice(auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "auto_pad")
    if auto_pad != "NOTSET" and any(pads):
        raise Error("pads and auto_pad cannot both be given")
    return auto_pad.startswith("SAME")


def window_axes(
    x: Value, kernel: Shape, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> list[Axis]:
    axes = given_axes(x, kernel, strides, dilations, pads)
    if not is_same(auto_pad, pads):
        return axes
    return [
        axis.padded(same_total(size, axis.reach, axis.stride), auto_pad)
        for axis, size in zip(axes, x.dims[2:], strict=True)
    ]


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
