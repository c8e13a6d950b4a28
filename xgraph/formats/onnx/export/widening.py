"""Brings nodes to the dtypes that runtimes have kernels for: float32, int32 and int64."""

from __future__ import annotations

from xgraph.formats.onnx.export.calls import cast, folded
from xgraph.formats.onnx.export.quantization import looked_up
from xgraph.ir.dtypes import BFLOAT16, BOOL, FLOAT32, INT4, INT8, WIDE
from xgraph.ops.elementwise import CAST, WHERE
from xgraph.ops.indexing import TAKE
from xgraph.ops.quantization import DEQUANTIZE
from xgraph.ops.scatter import SCATTER
from xgraph.ops.shape import BROADCAST, CONCATENATE, PAD
from xgraph.value import Value

_TAKE_BOOLS = {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "flatnonzero"}


def stored_like(node: Value, x: Value) -> Value:
    """x in the node's dtype, and with its quantization parameters."""
    if (x.dtype, x.quant) == (node.dtype, node.quant):
        return x
    return x.quantize(node.quant, node.dtype) if node.quant else x.astype(node.dtype)


def widened(node: Value) -> Value | None:
    """The node between conversions, or None if its rule takes it as it is."""
    op, operands = node.op, node.inputs
    if op is TAKE and (rows := _table_rows(node)) is not None:
        return rows
    if op.quantized == "converts" or op.is_product or op.is_opaque or op is CAST:
        return None
    if op in (CONCATENATE, PAD):
        wanted = [stored_like(node, x) for x in operands]
    elif op.only_moves_data or (op is SCATTER and (node.quant or node.attrs["combine"] == "set")):
        if operands[0].dtype == INT4 and (data := operands[0].data) is not None:
            return node.with_inputs(
                Value.new_constant(data.astype(INT8), node.quant), *operands[1:]
            )
        if op is BROADCAST and node.dtype == BFLOAT16:
            wide = cast(operands[0], FLOAT32)
            return node.with_inputs(wide).astype(BFLOAT16)
        return None
    else:
        takes_bools = op.name in _TAKE_BOOLS or op.name == "attention"
        wanted = [
            x if x.dtype == BOOL and (takes_bools or (op is WHERE and not place)) else _wide(x)
            for place, x in enumerate(operands)
        ]
    if all(new is old for new, old in zip(wanted, operands, strict=True)):
        return None
    return stored_like(node, Value.apply(op, *wanted, **node.attrs))


def _wide(x: Value) -> Value:
    return x.dequantize() if x.quant else x.astype(WIDE[x.dtype])


def _table_rows(take: Value) -> Value | None:
    table, indices = take.inputs
    if table.op is not DEQUANTIZE or table.ndim != 2 or take.attrs["axis"]:
        return None
    weights = folded(table.inputs[0])
    return None if weights.data is None else looked_up(weights, indices)
