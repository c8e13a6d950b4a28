"""Keeps constants narrow where a graph widens them only to multiply by them or to gather rows.

It runs before folding, which would widen them for good.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from xgraph.compiler.rewrite.engine import Uses, rewrite
from xgraph.compiler.rewrite.fold import transposed_constant
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32, FLOATS, INT4, INT32, Array
from xgraph.ir.node import OPS, Node, Op, Typed
from xgraph.ir.packed_int4 import PackedInt4, held_bytes, to_pairs
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.ops.elementwise import CAST
from xgraph.ops.indexing import TAKE
from xgraph.ops.matrix import FULLY_CONNECTED, MATMUL
from xgraph.ops.quantization import DEQUANTIZE, dynamic_block
from xgraph.ops.shape import RESHAPE, TRANSPOSE
from xgraph.value import Value

#: For a back end that multiplies by weights in blocks. From the terms in a sum, the weights'
#: parameters and the input's own block, it gives the terms in a block, or 0 if it cannot.
BlockSize: TypeAlias = Callable[[int, Quant | None, int], int]


def _by_experts_rule(x: Node, experts: Node, indices: Node, bias: Node | None = None) -> Typed:
    batch = dims.broadcast_shapes(x.dims[:-2], indices.dims)
    return (*batch, *x.dims[-2:-1], experts.dims[1]), x.real_dtype


#: x @ experts[indices].T + bias, for constant experts [count, out, in]. Only sessions make it.
BY_EXPERTS = Op(
    "product_by_experts",
    _by_experts_rule,
    lambda x, experts, indices, bias=0: x @ experts[indices].swapaxes(-1, -2) + bias,
    "sums",
)
del OPS[BY_EXPERTS.name]


def keep_weights_narrow(
    graph: Graph, origins: dict[Value, Value], block_size: BlockSize | None
) -> Graph:
    """With `block_size`, products also pick their own weights, so that no gather copies them."""

    def product(node: Value, uses: Uses) -> Value | None:
        return _product(node, block_size)

    graph = rewrite(graph, dict.fromkeys((FULLY_CONNECTED, MATMUL), product), origins)
    return rewrite(graph, {TAKE: _gather}, origins)


class StoredWeights(NamedTuple):
    """Where a product's weights come from."""

    constant: Value
    #: Whether its last axes are [in, out].
    is_transposed: bool
    #: What picks matrices along its first axis, if anything does.
    indices: Value | None


def _widens(value: Value) -> bool:
    casts = value.op is CAST and value.dtype == FLOAT32 and value.inputs[0].dtype in FLOATS
    return casts or value.op is DEQUANTIZE


def stored_weights(product: Value) -> StoredWeights | None:
    value, is_transposed, indices = product.inputs[1], product.op is MATMUL, None
    batch = value.dims[:-2]
    while value.data is None:
        op, rank = value.op, value.ndim
        if op is TRANSPOSE and value.attrs["axes"] == (*range(rank - 2), rank - 1, rank - 2):
            is_transposed = not is_transposed
        elif (
            op is TAKE and indices is None and (value.attrs["axis"], value.inputs[0].ndim) == (0, 3)
        ):
            indices = value.inputs[1].reshape(batch)
        elif op is RESHAPE and indices is None and value.dims[-2:] == value.inputs[0].dims[-2:]:
            pass
        elif not _widens(value):
            return None
        value = value.inputs[0]
    matches = (value.ndim, batch) == (2, ()) if indices is None else indices.owner is not None
    return StoredWeights(value, is_transposed, indices) if matches else None


def _product(node: Value, block_size: BlockSize | None) -> Value | None:
    x, given, *bias = node.inputs
    found = stored_weights(node) if given.data is None else None
    if found is None or node.quant or (x.quant and x.quant is not DYNAMIC):
        return None
    weights, is_transposed, indices = found
    assert weights.data is not None
    rank, quant = weights.ndim, weights.quant
    if quant and (
        weights.dtype == INT32
        or (quant.block and is_transposed)
        or quant.axis == rank - 1 - is_transposed
    ):
        return None
    if is_transposed:
        weights = transposed_constant(weights, (*range(rank - 2), rank - 1, rank - 2))
    if indices is None:
        # With a scale for each row of x, the sum would become one of integers.
        stays_real = not x.quant or dynamic_block(x) or not quant or quant.block
        return x.fully_connected(weights, *bias) if stays_real else None
    if block_size and weights.element_count and block_size(int(weights.dims[2]), quant, 0):
        return Value.apply(BY_EXPERTS, x, weights, indices, *bias)
    return None


def _gather(node: Value, uses: Uses) -> Value | None:
    """Gathers from the stored numbers, and widens only those."""
    wide, indices = node.inputs
    table, axis = wide.inputs[0] if _widens(wide) else wide, node.attrs["axis"]
    if table is wide or table.data is None:
        return None
    if table.quant is None:
        return node.with_inputs(table, indices).astype(FLOAT32)
    if axis == table.ndim - 1 or not table.data.size:
        return None

    def gathered(numbers: Array) -> Value:
        constant = Value.new_constant(numbers)
        varies = numbers.ndim and numbers.shape[axis] == table.dims[axis]
        return (node.with_inputs(constant, indices) if varies else constant).astype(FLOAT32)

    def parameter(numbers: Array) -> Value:
        if not numbers.ndim:
            return gathered(numbers)
        if quant.block is None:
            spread = [
                int(table.dims[i]) if i in (axis, quant.axis) else 1 for i in range(table.ndim)
            ]
            along = (-1,) + (1,) * (table.ndim - 1 - (quant.axis or 0))
            return gathered(np.broadcast_to(numbers.reshape(along), spread))
        rows, block = gathered(numbers), min(quant.block, length)
        repeated = rows.expand_dims(-1).broadcast_to((*rows.dims, block))
        return repeated.reshape(*rows.dims[:-1], rows.dims[-1] * block)[..., :length]

    quant, length = table.quant, int(table.dims[-1])
    if table.dtype == INT4:
        stored = _unpaired(gathered, table.data)[..., :length]
    else:
        stored = gathered(table.data)
    scale, zero_point = map(parameter, quant.stored_parameters)
    return (stored - zero_point) * scale


def _unpaired(gathered: Callable[[Array], Value], table: Array) -> Value:
    """The int4 numbers in gathered bytes, as floats."""
    is_offset = isinstance(table, PackedInt4) and table.is_offset
    pairs = gathered(held_bytes(table) if is_offset else to_pairs(table)).expand_dims(-1)
    high = (pairs * (1 / 16)).floor()
    unsigned = (pairs - high * 16).concatenate(high, axis=-1)
    numbers = unsigned - 8 if is_offset else (unsigned < 8).where(unsigned, unsigned - 16)
    return numbers.reshape(*pairs.dims[:-2], 2 * pairs.dims[-2])
