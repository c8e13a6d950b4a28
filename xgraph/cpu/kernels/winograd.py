"""Tasks for 3x3 convolution by Winograd's algorithm; see native/cpu/kernels/winograd.c."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xgraph.compiler.choices import choose
from xgraph.compiler.lower.primitives import Conv
from xgraph.compiler.lower.view import View, at_least_rank
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.kernels import packing
from xgraph.cpu.kernels.epilogue import Epilogue
from xgraph.cpu.kernels.gemm import choose_panel
from xgraph.cpu.kernels.packing import Layout, split
from xgraph.cpu.kernels.winograd_gains import channel_gains
from xgraph.cpu.records import PLACES
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, Window, nbytes
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32, Array

_INPUT, _PRODUCT = RECORDS["WinogradInput"], RECORDS["Winograd"]
_POINTS = 36
#: A tile's 16 pixels take this many products each, where the plain algorithm takes 9.
SHARE_OF_PRODUCTS = _POINTS / 16 / 9
#: Room after a tile's points for its flag. It also keeps tiles from sharing sets of the cache.
_TILE_END = 16


def takes(target: Target, conv: Conv) -> bool:
    return _has_shape(conv) and bool(_gains(target, conv))


def _has_shape(conv: Conv) -> bool:
    return (
        conv.weights.is_constant
        and (*conv.weights.shape[-3:-1], *conv.stride, *conv.dilation) == (3, 3, 1, 1, 1, 1)
        and conv.integer is None
    )


def suits(target: Target, conv: Conv) -> bool:
    """A size that may change plays no part, so that weights are packed once for every size."""
    outputs, _, _, depth = conv.weights.shape[-4:]
    return (
        _has_shape(conv)
        and min(outputs // conv.groups, depth) >= costs.FEWEST_WINOGRAD_CHANNELS
        and not (
            target.one_shape and math.prod(conv.output.shape[1:3]) < costs.FEWEST_WINOGRAD_PIXELS
        )
        and not (target.bfloat16 and _bfloat16_is_faster(target, conv))
        and bool(_gains(target, conv))
    )


def _gains(target: Target, conv: Conv) -> list[View]:
    """The filters' `channel_gains`, or nothing if they have none."""

    def make() -> list[Array]:
        filters = packing.real_weights(conv.weights, conv.weight_quant).array()
        gains = channel_gains(filters, conv.groups, target.isa.lanes)
        return [] if gains is None else [gains]

    form = "gains", conv.groups, conv.weight_quant
    return list(map(View.constant, target.weights.derived(conv.weights, form, make)))


def _transforms_ahead(target: Target, conv: Conv) -> bool:
    size = 4 * _POINTS * conv.weights.size // 9
    if target.isa.has_few_registers:
        return size <= costs.MOST_TRANSFORMED_BYTES_WITH_FEW_REGISTERS
    batch, height, width, _ = conv.output.shape
    tiles = batch * dims.ceil_divide(height, 4) * dims.ceil_divide(width, 4)
    if target.one_shape and tiles < costs.FEWEST_TILES_FOR_TRANSFORMED_FILTERS:
        return False
    return size <= costs.MOST_TRANSFORMED_BYTES


def packed_width(task: Task) -> float:
    """The bytes that the kernel reads for each weight."""
    weights = task.operands[PLACES["WEIGHTS"]]
    assert weights
    return 4 * int(weights.shape[-2]) / 9


def _bfloat16_is_faster(target: Target, conv: Conv) -> bool:
    return target.isa.name == "amx" or not _transforms_ahead(target, conv)


def winograd_tasks(target: Target, conv: Conv, epilogue: Epilogue) -> list[Task]:
    """Each group of each image is an item."""
    lanes, dot, groups = target.isa.lanes, target.isa.dot("float32"), conv.groups
    outputs, depth = conv.weights.shape[0] // groups, conv.weights.shape[3]
    usual = "ahead" if _transforms_ahead(target, conv) else "at_each_use"
    ahead = choose("filters", conv.nodes, usual, lambda: ("ahead", "at_each_use")) == "ahead"
    panel = choose_panel(conv, dot, outputs) if ahead else lanes
    shapes = [(groups, dims.ceil_divide(outputs, lanes), 9, depth * lanes)]
    shapes += [(groups, dims.ceil_divide(outputs, panel), _POINTS, depth * panel)] * ahead
    form = "winograd", groups, conv.weight_quant, ahead, panel
    made, packing_tasks = packing.packed_weights(
        target, conv.weights, form, shapes, lambda *packed: _transform(target, conv, packed)
    )
    taps, weights = made[0], made[-1]
    batch, height, width, _ = conv.output.shape
    x, output, residual, bias = (
        view
        and split(
            view.broadcast((batch, *at_least_rank(view, 4).shape[1:])),
            -1,
            groups,
            view.shape[-1] // groups,
        ).transpose((0, 3, 1, 2, 4))
        for view in (conv.x, epilogue.output, epilogue.residual, conv.bias)
    )
    tiles, padded_depth = (
        (batch, groups, dims.ceil_divide(height, 4), dims.ceil_divide(width, 4)),
        dims.round_up(depth, lanes),
    )
    points = View.temporary(FLOAT32, (*tiles, _POINTS * padded_depth + _TILE_END))
    (top, left), count = conv.padding, math.prod(tiles)
    source = Task(
        "winograd_input",
        points.shape,
        (points, x, *_gains(target, conv)),
        _INPUT(top=top, left=left, rows=height, width=width),
        count * padded_depth / lanes * costs.WINOGRAD_TRANSFORM_VECTOR,
    )
    product = costs.WINOGRAD_PRODUCT_VECTOR if ahead else costs.WINOGRAD_TRANSFORMING_PRODUCT_VECTOR
    per_vector = _POINTS * depth * product + costs.WINOGRAD_TRANSFORM_VECTOR
    per_vector += 16 * epilogue.cycles_per_vector
    task = Task(
        "winograd",
        (*tiles, outputs),
        (output, points, weights, bias, residual, None, None, taps),
        _PRODUCT(**epilogue.fields, dot=dot.number if ahead else -1, panel=panel, depth=depth),
        count * outputs / lanes * per_vector,
        panel,
        Window(),
        residual_position=PLACES["RESIDUAL"],
        has_panels=True,
        can_fill_window=False,
        weight_bytes=nbytes(weights) // groups,
        source=source,
    )
    return [*packing_tasks, task]


def _transform(target: Target, conv: Conv, results: Sequence[View]) -> list[Task]:
    groups, lanes = conv.groups, target.isa.lanes
    filters = packing.real_weights(conv.weights, conv.weight_quant).transpose((0, 3, 2, 1))
    filters = split(filters, -4, groups, filters.shape[0] // groups)
    layout = Layout("float32", lanes)
    plain = View.temporary(FLOAT32, layout.shape(filters.shape))
    tasks = packing.pack(target, filters, layout, plain)
    return tasks + [task for packed in results for task in _weights_tasks(plain, packed)]


def _weights_tasks(plain: View, packed: View) -> list[Task]:
    depth, lanes = plain.fixed_shape[-2] // 9, plain.fixed_shape[-1]
    groups, panels, points, _ = packed.fixed_shape
    panel = packed.fixed_shape[-1] // depth
    tasks: list[Task] = []
    # Axes: group, panel, vector in the panel, input channel, point. An element stands for a vector.
    plain_strides = plain.strides[0], 9 * depth * panel, 9 * depth * lanes, 9 * lanes, lanes
    inner = (lanes, panel, depth * panel) if points == _POINTS else (0, 9 * lanes, lanes)
    per_panel = panel // lanes
    whole, rest = divmod(plain.fixed_shape[1], per_panel)
    for first, count, vectors in (0, whole, per_panel), (whole, panels - whole, rest):
        if count:
            shape = groups, count, vectors, depth
            source = plain.slice(1, first * per_panel, 1).restrided((*shape, 9), plain_strides)
            result = packed.slice(1, first, 1).restrided(
                (*shape, points), (*packed.strides[:2], *inner)
            )
            tasks.append(
                Task("winograd_weights", (*shape, 1), (result, source), cycles=result.size)
            )
    return tasks
