"""Finds the constant behind a product's operand, which is then packed once and never copied.

Models with relative positions multiply their queries by such operands.
"""

from __future__ import annotations

from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import reshaped, transposed
from xgraph.compiler.rewrite.match import is_plain, likely
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOAT32
from xgraph.ops.indexing import TAKE
from xgraph.ops.matrix import MATMUL
from xgraph.ops.shape import BROADCAST, RESHAPE, TRANSPOSE
from xgraph.value import Value

#: Looking a row up and packing it takes about as long as multiplying by this many.
_ROWS_PER_LOOKUP = 4


def by_constant_rows(node: Value, uses: Uses) -> Value | None:
    """x @ y, for a y whose columns are looked up in a table, or repeated for each of a batch."""
    x, y = node.inputs
    if not is_plain(node, MATMUL) or y.op is not TRANSPOSE or node.dtype != FLOAT32:
        return None
    swap = (*range(y.ndim - 2), y.ndim - 1, y.ndim - 2)
    rows = transposed(y, swap)
    source = rows.inputs[0] if rows.op is RESHAPE else rows
    if source.op not in (TAKE, BROADCAST) or source.dims[-1:] != rows.dims[-1:]:
        return None
    constant = source.inputs[0]
    if constant.data is None or constant.dtype != FLOAT32 or constant.ndim < 2:
        return None
    if x.dims[:-2] != node.dims[:-2] or dims.product(source.dims) != dims.product(rows.dims):
        return None
    if source.op is BROADCAST:
        matrices = {constant.dims[-2:], source.dims[-2:], rows.dims[-2:]}
        if rows.dims[:-2] != x.dims[:-2] or len(matrices) > 1:
            return None
        columns = Value.new_constant(constant.data.swapaxes(-1, -2))
        return (reshaped(x, source.dims[:-2] + x.dims[-2:]) @ columns).reshape(node.dims)
    if constant.ndim != 2 or source.attrs["axis"]:
        return None
    if likely(constant.dims[0] - _ROWS_PER_LOOKUP * node.dims[-1]) > 0:
        return None
    indices = source.inputs[1].reshape(*rows.dims[:-2], 1, rows.dims[-2]).broadcast_to(node.dims)
    return x.fully_connected(constant).take_along_axis(indices, -1)
