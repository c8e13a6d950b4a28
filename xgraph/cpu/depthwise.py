"""Tasks for depthwise convolution and pooling."""

from __future__ import annotations

import numpy as np

from xgraph.cpu import packing
from xgraph.cpu.elementwise import copy_task, map_task
from xgraph.cpu.finish import Finish
from xgraph.cpu.packing import Layout, Work
from xgraph.cpu.records import RECORDS
from xgraph.cpu.target import Target
from xgraph.cpu.task import Reach, Task, nbytes, window_reach
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.ir.node import Ints
from xgraph.ir.quant import Quant
from xgraph.lower.primitives import Conv, Pool
from xgraph.lower.program import Instruction, Program
from xgraph.lower.view import View

#: Names the task that turns quantized integers into floats, less their zero point.
CENTER = "center"

_PANEL = 64
_MINUS_INFINITY = 0xFF800000
#: float32 holds every integer up to here.
_EXACT = 1 << 24


def suits(conv: Conv) -> bool:
    outputs, height, width, depth = conv.weights.shape[-4:]
    if not (outputs == conv.groups > 1 and depth == 1):
        return False
    if conv.integer is None:
        return True
    # Integer sums are made in float32, which is as fast here and must be as exact.
    bias = conv.integer.bias
    if not conv.weights.is_constant or (bias is not None and not bias.is_constant):
        return False
    start = 0 if bias is None else np.abs(bias.array().astype(np.int64)).max()
    return bool(start + height * width * 255 * 255 <= _EXACT)


def _sliding(target: Target, layer: Conv | Pool, kernel: Ints) -> tuple[Reach, dict[str, int]]:
    reach = window_reach(layer, kernel)._replace(channelwise=True, alignment=target.isa.lanes)
    return reach, {
        f"{name}_{axis}": pair[i]
        for name, pair in (
            ("kernel", kernel),
            ("stride", layer.stride),
            ("dilation", layer.dilation),
        )
        for i, axis in enumerate("yx")
    }


def depthwise_task(target: Target, work: Work, conv: Conv, finish: Finish) -> Task:
    isa, integer, quant = target.isa, conv.integer, conv.weight_quant
    channels, height, width, _ = conv.weights.shape
    if integer is None:
        source, start, extras = copy_task(isa, conv.x), conv.bias, []
    else:
        assert quant is not None
        quant = Quant(np.ones_like(quant.scale), quant.zero_point, quant.axis)
        center = Instruction("dequantize", FLOAT32, (0,), (1.0, integer.zero_point))
        program = Program((Instruction("load", INT32, (), 0), center), (conv.x,))
        source = map_task(isa, View.temporary(FLOAT32, conv.x.shape), program)
        source.label = CENTER
        start = integer.bias and View.constant(integer.bias.array().astype(FLOAT32))
        extras = [View.constant(np.ascontiguousarray(integer.scale, FLOAT32)), conv.bias]
    layout = Layout("float32", min(_PANEL, channels + -channels % isa.lanes))
    (weights,) = packing.made_by(
        target,
        work,
        conv.weights,
        (layout, quant),
        [layout.shape(conv.weights.shape)],
        lambda packed: packing.pack(packing.real_weights(conv.weights, quant), layout, packed),
    )
    reach, geometry = _sliding(target, conv, (height, width))
    return Task(
        "depthwise",
        conv.output.shape,
        [finish.output, source.output, weights, start, finish.residual, *extras],
        RECORDS["Depthwise"](**finish.fields, **geometry),
        conv.output.size / isa.lanes * (0.7 * height * width + finish.cycles_per_vector),
        isa.lanes,
        reach,
        weight_bytes=nbytes(weights),
        source=source,
    )


def pool_task(target: Target, pool: Pool) -> Task:
    source = copy_task(target.isa, pool.x)
    reach, geometry = _sliding(target, pool, pool.kernel)
    return Task(
        "pool",
        pool.output.shape,
        [pool.output, source.output, pool.row_counts, pool.column_counts],
        RECORDS["Pool"](**geometry),
        pool.flops / target.isa.lanes,
        target.isa.lanes,
        reach._replace(fill=_MINUS_INFINITY if pool.kind == "max" else 0),
        source=source,
    )
