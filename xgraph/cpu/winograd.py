"""Tasks for 3x3 convolution by Winograd's algorithm; see native/cpu/kernels/winograd.c."""

from __future__ import annotations

from xgraph.cpu import packing
from xgraph.cpu.finish import Finish
from xgraph.cpu.packing import Layout, Work
from xgraph.cpu.records import RECORDS
from xgraph.cpu.target import Target
from xgraph.cpu.task import Reach, Task, nbytes
from xgraph.ir.dtypes import FLOAT32
from xgraph.lower.primitives import Conv
from xgraph.lower.view import View

_POINTS = 36
#: With fewer channels, the transforms cost more than they save.
_FEWEST_CHANNELS = 16
#: Filters that would be larger than this when transformed are transformed at each use.
_LARGEST_TRANSFORMED = 4 << 20


def suits(target: Target, conv: Conv) -> bool:
    """The image's size plays no part, so that weights are packed once for every size."""
    outputs, height, width, depth = conv.weights.shape[-4:]
    return (
        (height, width, *conv.stride, *conv.dilation, conv.groups) == (3, 3, 1, 1, 1, 1, 1)
        and min(outputs, depth) >= _FEWEST_CHANNELS
        and conv.integer is None
        and conv.weights.is_constant
        and not (target.bfloat16 and _bfloat16_is_faster(target, outputs * depth))
    )


def _transforms_ahead(filters: int) -> bool:
    return 4 * _POINTS * filters <= _LARGEST_TRANSFORMED


def _bfloat16_is_faster(target: Target, filters: int) -> bool:
    return target.isa.name == "amx" or not _transforms_ahead(filters)


def winograd_task(target: Target, work: Work, conv: Conv, finish: Finish) -> Task:
    lanes, dot = target.isa.lanes, target.isa.dot("float32")
    outputs, depth = conv.weights.shape[::3]
    ahead = _transforms_ahead(outputs * depth)
    panel = packing.panel_width(dot, outputs) if ahead else lanes
    shape = -(-outputs // panel), _POINTS if ahead else 9, depth * panel
    (weights,) = packing.made_by(
        target,
        work,
        conv.weights,
        ("winograd", conv.weight_quant),
        [shape],
        lambda packed: _transform(conv, lanes, panel, packed),
    )
    batch, height, width, _ = conv.output.shape
    tiles, padded_depth = (batch, -(-height // 4), -(-width // 4)), depth + -depth % lanes
    points = View.temporary(FLOAT32, (*tiles, _POINTS * padded_depth))
    count = batch * tiles[1] * tiles[2]
    source = Task(
        "winograd_input",
        points.shape,
        [points, conv.x],
        RECORDS["WinogradInput"](top=conv.padding[0], left=conv.padding[1]),
        count * padded_depth / lanes * 100,
    )
    per_vector = _POINTS * depth * (0.5 if ahead else 0.7) + 100 + 16 * finish.cycles_per_vector
    return Task(
        "winograd",
        (*tiles, outputs),
        [finish.output, points, weights, conv.bias, finish.residual],
        RECORDS["Winograd"](
            **finish.fields, dot=dot.number if ahead else -1, panel=panel, depth=depth
        ),
        count * outputs / lanes * per_vector,
        panel,
        Reach(gap=16),
        feeds=False,
        weight_bytes=nbytes(weights),
        source=source,
    )


def _transform(conv: Conv, lanes: int, panel: int, packed: View) -> Work:
    filters = packing.real_weights(conv.weights, conv.weight_quant).transpose((0, 3, 2, 1))
    layout, depth = Layout("float32", lanes), filters.shape[1]
    plain = View.temporary(FLOAT32, layout.shape(filters.shape))
    work = packing.pack(filters, layout, plain)
    panels, points, _ = packed.shape
    # Axes: panel, vector in the panel, input channel, point. Each element stands for a vector.
    per_panel, size = panel // lanes, points * depth * panel
    strides = (lanes, panel, depth * panel) if points == _POINTS else (0, 9 * lanes, lanes)
    whole, rest = divmod(plain.shape[0], per_panel)
    for first, count, vectors in (0, whole, per_panel), (whole, panels - whole, rest):
        if count:
            shape = count, vectors, depth
            source = plain.slice(0, first * per_panel, count * vectors)
            source = source.restrided(
                (*shape, 9), (9 * depth * panel, 9 * depth * lanes, 9 * lanes, lanes)
            )
            result = packed.slice(0, first, count).restrided((*shape, points), (size, *strides))
            work.append(Task("winograd_weights", (*shape, 1), [result, source], cycles=result.size))
    return work
