"""Matrix products."""

from __future__ import annotations

from xgraph.errors import Error
from xgraph.formats.binding import Weights
from xgraph.formats.composites import positions
from xgraph.formats.onnx.table import rule
from xgraph.ir.dtypes import FLOATS
from xgraph.ops.einsum import einsum, exact_matmul
from xgraph.value import Value

#: Each row adds nodes to the graph.
_LARGEST_DETERMINANT = 256


@rule("MatMul")
def matmul(x: Value, y: Weights) -> Value:
    return exact_matmul(x, y)


@rule("Gemm")
def gemm(
    a: Value,
    b: Weights,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    a = a.swapaxes(-1, -2) if transA and a.ndim > 1 else a
    if c is not None and beta != 1:
        c = c * beta if beta else None
    if a.dtype not in FLOATS:
        result = matmul(a, b.T if transB else b)
    else:
        weights = b if transB else b.T
        if alpha == 1 and c is not None and c.dims == weights.dims[:1]:
            return a.fully_connected(weights, c)
        result = a.fully_connected(weights)
    result = result if alpha == 1 else result * alpha
    return result if c is None else result + c


@rule("Einsum")
def einsum_node(*operands: Value, equation: str) -> Value:
    return einsum(equation, operands)


@rule("Det")
def determinant(x: Value) -> Value:
    """Gaussian elimination, in which each step takes the largest pivot and drops its row."""
    size = x.dims[-1] if x.ndim > 1 and x.dims[-2] == x.dims[-1] else None
    if not isinstance(size, int) or size > _LARGEST_DETERMINANT:
        raise Error(f"the matrices must be square, with a fixed size up to {_LARGEST_DETERMINANT}")
    result = x.operand(1).broadcast_to((*x.dims[:-2], 1, 1))
    for left in reversed(range(size)):
        best = abs(x[..., :1]).argmax(-2, keepdims=True)
        row = x.take_along_axis(best, -2)
        pivot = row[..., :1]
        result *= (best % 2 == 0).where(pivot, -pivot)
        others = positions(left, 1)
        x = x.take_along_axis((others < best).where(others, others + 1), -2)
        x = x[..., 1:] - x[..., :1] / (pivot == 0).where(1, pivot) * row[..., 1:]
    return result.squeeze((-2, -1))
