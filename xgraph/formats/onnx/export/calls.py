"""ONNX's operators as nodes, so that rules can mix them with core ops."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx

from xgraph.compiler.rewrite.fold import fold_constant
from xgraph.graph import in_order
from xgraph.ir import dims
from xgraph.ir.dim_arrays import tabulate
from xgraph.ir.dims import Dim, Number, Shape
from xgraph.ir.dtypes import INT64, Array, DType
from xgraph.ir.node import OPS, Op
from xgraph.ops.control import found_size
from xgraph.ops.quantization import DEQUANTIZE
from xgraph.value import Value


def _own_op(name: str) -> Op:
    """An op that only the exporter knows, whose nodes are told their shape and dtype."""
    Op(name, lambda *operands, shape, dtype, **rest: (shape, dtype), lambda: None, is_opaque=True)
    return OPS.pop(name)


OPERATOR, SIZES, TABLE = map(_own_op, ("onnx", "sizes", "table"))
#: Narrow weights of more elements stay narrow in the file.
_FOLDED_CAST = 64


def call(
    name: str,
    *operands: Value | Array | None,
    dims: Shape | None = None,
    dtype: DType | None = None,
    **attributes: Any,
) -> Value:
    """The operator's first result, which by default has the first operand's sizes and dtype.

    None leaves an operand out. `results` is the count of results, and `index` picks another.
    """
    given = [
        x if isinstance(x, Value) else Value.new_constant(x) for x in operands if x is not None
    ]
    return Value.apply(
        OPERATOR,
        *given,
        shape=given[0].dims if dims is None else tuple(dims),
        dtype=given[0].dtype if dtype is None else dtype,
        name=name,
        gaps=[place for place, x in enumerate(operands) if x is None],
        attributes=attributes,
    )


def call_for(node: Value, name: str, *operands: Value | Array | None, **attributes: Any) -> Value:
    """`call` for a result like the node's."""
    return call(name, *operands, dims=node.dims, dtype=node.dtype, **attributes)


def cast(x: Value, dtype: DType) -> Value:
    """ONNX's own conversion, for numbers that the dtype can hold."""
    return call("Cast", x, dtype=dtype, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))


def vector(sizes: Iterable[Dim]) -> Value:
    items = tuple(sizes)
    if dims.is_static(items):
        return Value.new_constant(np.array(items, INT64))
    return Value.apply(SIZES, shape=(len(items),), dtype=INT64, items=items)


def table(entry: Number, count: Dim, dtype: DType) -> Value:
    """An expression of `dims.INDEX`, for each position up to `count`."""
    if isinstance(count, int) and dims.names_in(entry) <= {""}:
        return Value.new_constant(tabulate(entry, count).astype(dtype))
    return Value.apply(TABLE, shape=(count,), dtype=dtype, items=(entry,))


def with_found_size(result: Value, axis: int) -> Value:
    """An operator's result, whose size along the axis only the run knows."""
    size = found_size(call("Shape", result, dims=(1,), dtype=INT64, start=axis, end=axis + 1))
    return call("Identity", result, dims=(*result.dims[:axis], size, *result.dims[axis + 1 :]))


def folded(value: Value) -> Value:
    """The value as a constant, if constants alone decide it. Narrow weights stay narrow."""
    if value.owner is not None or value.data is not None:
        return value
    known: dict[Value, Value] = {}
    for node in in_order([], [value]):
        operands = [known[x] for x in node.inputs]
        is_weights = node.op is DEQUANTIZE or (
            node.op is OPS["cast"]
            and node.dtype.itemsize > operands[0].dtype.itemsize
            and not dims.is_below(node.element_count, _FOLDED_CAST)
        )
        constant = node if node.data is not None else None
        if constant is None and not is_weights:
            constant = fold_constant(node.with_inputs(*operands))
        if constant is None:
            return value
        known[node] = constant
    return known[value]


def choose(condition: Value, special: Value | float, usual: Value) -> Value:
    """`where`, for a special case that constants often rule out."""
    known = folded(condition).data
    return usual if known is not None and not known.any() else condition.where(special, usual)


def number(x: Value) -> Any:
    """The one number that a constant holds, or None."""
    data = folded(x).data
    return data.item() if data is not None and data.size == 1 else None
