"""Tasks for depthwise convolution and pooling."""

from __future__ import annotations

import attrs
import numpy as np

from xgraph.cpu import packing
from xgraph.cpu.elementwise import copy_task, map_task
from xgraph.cpu.finish import Finish
from xgraph.cpu.packing import Layout, Work
from xgraph.cpu.records import RECORDS
from xgraph.cpu.target import Target
from xgraph.cpu.task import BYTES_PER_CYCLE, Task, nbytes, window_reach
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.ir.node import Ints
from xgraph.ir.quant import Quant
from xgraph.lower.primitives import Conv, Map, Pool
from xgraph.lower.program import Instruction, Program, copy_of
from xgraph.lower.view import View

#: Names the task that turns quantized integers into floats, less their zero point.
CENTER = "center"

_PANEL = 64
#: With more outputs for each channel, the matrix kernel is as fast.
_MOST_REPEATS = 4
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
    return 256 + height * width * 255 * 255 <= _EXACT


def without_multiplier(target: Target, work: Work, conv: Conv) -> Conv:
    """Repeats each input channel for its outputs, if those are too few to fill a vector."""
    outputs = conv.weights.shape[-4]
    multiplier = outputs // conv.groups
    if not (1 < multiplier <= min(target.isa.lanes // 2, _MOST_REPEATS) and conv.groups > 1):
        return conv
    repeated = View.temporary(conv.x.dtype, (*conv.x.shape[:-1], outputs))
    plain = attrs.evolve(conv, x=repeated, groups=outputs)
    if not suits(plain):
        return conv
    copies = packing.split(repeated, -1, conv.groups, multiplier)
    work.append(Map(copies, copy_of(conv.x.restrided(copies.shape, (*conv.x.strides, 0)))))
    return plain


def _split_bias(bias: View | None) -> tuple[View | None, View | None]:
    """Two floats that sum to the bias. With the first, the sum of products stays exact."""
    if bias is None:
        return None, None
    whole = bias.array().astype(np.int64)
    large = whole & ~255
    return View.constant((whole - large).astype(FLOAT32)), View.constant(large.astype(FLOAT32))


def _geometry(layer: Conv | Pool, kernel: Ints) -> dict[str, int]:
    return {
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
        start, offset = _split_bias(integer.bias)
        extras = [View.constant(np.ascontiguousarray(integer.scale, FLOAT32)), conv.bias, offset]
    layout = Layout("float32", min(_PANEL, channels + -channels % isa.lanes))
    (weights,) = packing.made_by(
        target,
        work,
        conv.weights,
        (layout, quant),
        [layout.shape(conv.weights.shape)],
        lambda packed: packing.pack(packing.real_weights(conv.weights, quant), layout, packed),
    )
    return Task(
        "depthwise",
        conv.output.shape,
        [finish.output, source.output, weights, start, finish.residual, *extras],
        RECORDS["Depthwise"](**finish.fields, **_geometry(conv, (height, width))),
        conv.output.size / isa.lanes * (0.7 * height * width + finish.cycles_per_vector),
        isa.lanes,
        window_reach(conv, (height, width))._replace(channelwise=True, alignment=isa.lanes),
        weight_bytes=nbytes(weights),
        source=source,
    )


def pool_task(target: Target, pool: Pool) -> Task:
    (top, left), (rows, width) = pool.padding, pool.x.shape[1:3]
    geometry = _geometry(pool, pool.kernel)
    return Task(
        "pool",
        pool.output.shape,
        [pool.output, pool.x, pool.row_counts, pool.column_counts],
        RECORDS["Pool"](**geometry, rows=rows, width=width, top=top, left=left),
        pool.flops / target.isa.lanes + nbytes(pool.x) / BYTES_PER_CYCLE,
        target.isa.lanes,
        window_reach(pool, pool.kernel)._replace(left=0, width=0, channelwise=True),
    )
