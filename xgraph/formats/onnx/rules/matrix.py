"""Matrix products."""

from __future__ import annotations

import re

from xgraph.errors import Error
from xgraph.formats.binding import Weights
from xgraph.formats.composites import positions
from xgraph.formats.onnx.table import rule
from xgraph.ir import dims
from xgraph.ir.dtypes import FLOATS
from xgraph.value import Value

#: Each row adds nodes to the graph.
_LARGEST_DETERMINANT = 256


@rule("MatMul")
def matmul(x: Value, y: Weights) -> Value:
    if x.dtype in FLOATS:
        return x @ y
    if y.ndim == 1:
        return (x * y).sum(-1).astype(x.dtype)
    return (x.expand_dims(-1) * (y if x.ndim == 1 else y.expand_dims(-3))).sum(-2).astype(x.dtype)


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


class _Term:
    """An operand of Einsum, with a label for each axis."""

    def __init__(self, value: Value, labels: list[str]) -> None:
        while repeated := next((label for label in labels if labels.count(label) > 1), None):
            first = labels.index(repeated)
            second = labels.index(repeated, first + 1)
            rest = [i for i in range(len(labels)) if i not in (first, second)]
            squares = value.transpose([*rest, first, second]).fuse_dims(len(rest), 2)
            size = value.dims[first]
            value = squares.gather(Value.new_range(0, size, size + 1), -1)
            labels = [*(labels[i] for i in rest), repeated]
        self.value, self.labels = value, labels

    def sizes(self, labels: list[str]) -> list[dims.Dim]:
        return [self.value.dims[self.labels.index(label)] for label in labels]

    def only(self, labels: list[str]) -> _Term:
        """Sums over the other labels, and puts these in order."""
        dropped = [i for i, label in enumerate(self.labels) if label not in labels]
        kept = [label for label in self.labels if label in labels]
        wanted = [label for label in labels if label in kept]
        value = self.value.sum(dropped).astype(self.value.dtype) if dropped else self.value
        return _Term(value.transpose([kept.index(label) for label in wanted]), wanted)

    def contract(self, other: _Term, needed: set[str]) -> _Term:
        shared = [label for label in self.labels if label in other.labels]
        batch, inner = ([x for x in shared if (x in needed) == kept] for kept in (True, False))
        rows, columns = (
            [x for x in term.labels if x in needed and x not in shared] for term in (self, other)
        )
        depth = dims.broadcast_shapes(tuple(self.sizes(inner)), tuple(other.sizes(inner)))

        def matrices(term: _Term, outer: list[str]) -> Value:
            front, sizes = term.sizes(batch), term.sizes(outer)
            value = term.only(batch + outer + inner).value.broadcast_to([*front, *sizes, *depth])
            return value.reshape(*front, dims.product(sizes), dims.product(depth))

        product = matmul(matrices(self, rows), matrices(other, columns).swapaxes(-1, -2))
        shape = [*product.dims[:-2], *self.sizes(rows), *other.sizes(columns)]
        return _Term(product.reshape(shape), batch + rows + columns)


def _labels(text: str, rank: int) -> list[str]:
    """The axes under an ellipsis are labelled by number, from the last."""
    if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", text):
        raise Error(f"{text!r:.60} is not a term of an equation")
    front, ellipsis, back = text.partition("...")
    hidden = rank - len(front + back) if ellipsis else 0
    labels = [*front, *map(str, range(hidden)[::-1]), *back]
    if len(labels) != rank:
        raise Error(f"the term {text!r:.60} does not fit rank {rank}")
    return labels


@rule("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    labels = [_labels(text, x.ndim) for text, x in zip(left.split(","), operands, strict=True)]
    hidden = len({label for term in labels for label in term if label.isdigit()})
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    wanted = _labels(right, len(right.replace("...", "?" * hidden)))
    result, *terms = map(_Term, operands, labels)
    for i, term in enumerate(terms, 1):
        result = result.contract(term, set(wanted).union(*(later.labels for later in terms[i:])))
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(result.labels):
        raise Error(f"the output {right!r:.60} must name axes of the inputs, once each")
    return result.only(wanted).value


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
