"""Lowers `quantize_dynamic(block=...)`."""

from __future__ import annotations

import numpy as np

from xgraph import _native
from xgraph.compiler.lower.context import Context
from xgraph.compiler.lower.formula import Formula, FormulaWriter
from xgraph.compiler.lower.narrow_weights import BY_EXPERTS
from xgraph.compiler.lower.primitives import Map, QuantizeBlocks, Reduce, RoundBlocks
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32, INT4, INT8, INT32, UINT8, DType
from xgraph.ops.matrix import FULLY_CONNECTED
from xgraph.ops.quantization import dynamic_block
from xgraph.value import Value


def lower_input_blocks(context: Context, node: Value) -> View:
    """Quantizes once for the products that multiply integers, and rounds floats for the rest."""
    block, made = node.attrs["block"], dict[DType, View]()
    readers = context.block_readers[node]
    integer_readers = [product for product in readers if integer_block(context, product)]
    for product in integer_readers:
        dtype = INT4 if product.inputs[1].dtype == INT4 else INT8
        if dtype not in made:
            made[dtype] = quantized_blocks(context, context.rows(node.inputs[0]), block, dtype)
        context.quantized_blocks[product] = made[dtype]
    if integer_readers == readers:
        return made[dtype]
    return _rounded_blocks(context, node)


def integer_block(context: Context, product: Value) -> int:
    """The terms in a block, if a product with a dynamic input can sum integers block by block."""
    x, weights = product.inputs[:2]
    by_rows = product.op is FULLY_CONNECTED or product.op is BY_EXPERTS
    if not (context.block_size and by_rows and weights.quant) or weights.data is None:
        return 0
    return context.block_size(weights.data.shape[-1], weights.quant, dynamic_block(x))


def quantized_blocks(context: Context, x: View, block: int, weights: DType) -> View:
    length = int(x.shape[-1]) // block * (block + _native.BLOCK_TAIL)
    output = View.temporary(UINT8, (*x.shape[:-1], length))
    context.emit(QuantizeBlocks(output, x, block, weights))
    return output


def _rounded_blocks(context: Context, node: Value) -> View:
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
