"""Lowers `quantize_dynamic(block=...)`."""

from __future__ import annotations

import numpy as np

from xgraph.compiler.lower.context import Context
from xgraph.compiler.lower.formula import Formula, FormulaWriter
from xgraph.compiler.lower.primitives import Map, Reduce, RoundBlocks
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.value import Value


def rounded_blocks(context: Context, node: Value) -> View:
    """The floats that the node stands for."""
    x, block = context.view(node.inputs[0]), node.attrs["block"]
    count = dims.product((*x.shape[:-1], x.shape[-1] // block))
    if context.rounds_blocks:
        rows = context.reshaped(context.rows(node.inputs[0]), (count, block))
        output = View.temporary(FLOAT32, rows.shape)
        context.emit(RoundBlocks(output, rows))
        return View.dense(output.buffer, FLOAT32, x.shape)
    blocks = context.reshaped(x, (count, block, 1))
    magnitudes, rounded = (View.temporary(FLOAT32, blocks.shape) for _ in range(2))
    largest = View.temporary(FLOAT32, (count, 1, 1))

    def emit(output: View) -> None:
        context.emit(Map(output, Formula(tuple(writer.instructions), tuple(writer.operands))))

    writer = FormulaWriter(blocks.shape, context.view)
    writer.emit("abs", FLOAT32, writer.load(blocks))
    emit(magnitudes)
    context.emit(Reduce(largest, magnitudes, "max"))

    writer = FormulaWriter(blocks.shape, context.view)
    real = writer.load(blocks)
    unit = writer.emit("divide", FLOAT32, writer.load(largest), writer.number(127, FLOAT32))
    vanishes = writer.emit("less", INT32, unit, writer.number(np.finfo(FLOAT32).tiny, FLOAT32))
    scale = writer.emit("where", FLOAT32, vanishes, writer.number(1, FLOAT32), unit)
    whole = writer.emit("rint", FLOAT32, writer.emit("divide", FLOAT32, real, scale))
    writer.emit("multiply", FLOAT32, whole, scale)
    emit(rounded)
    return View.dense(rounded.buffer, FLOAT32, x.shape)
