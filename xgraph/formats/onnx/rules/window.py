"""The geometry that ONNX's convolutions and poolings share."""

from __future__ import annotations

from xgraph.errors import Error
from xgraph.formats.windows import Axis
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.node import Ints
from xgraph.ops.method import check_choice
from xgraph.ops.window import same_total
from xgraph.value import Value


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
