"""Matrix products and attention."""

from __future__ import annotations

import math
import re
from typing import Any

from xgraph.errors import Error
from xgraph.formats.binding import Weights
from xgraph.formats.composites import positions
from xgraph.formats.onnx.table import rule
from xgraph.formats.onnx.tensors import graph_dtype, stored_dtype
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import FLOATS
from xgraph.value import Value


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


def _split_heads(x: Value, heads: int | None) -> Value:
    if x.ndim != 3:
        return x
    if not heads:
        raise Error("inputs of rank 3 need q_num_heads and kv_num_heads")
    return x.split_dim(2, (heads, -1)).swapaxes(1, 2)


@rule("Attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: bool,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float,
    softmax_precision: int = 1,
    outputs: int,
) -> Any:
    """`softmax_precision` is met by float32, unless it asks for more."""
    graph_dtype(stored_dtype(softmax_precision))
    if softcap or outputs > 3:
        return NotImplemented
    q, k, v = map(_split_heads, (query, key, value), (q_num_heads, kv_num_heads, kv_num_heads))
    # The position among the keys of the first query.
    offset: Any = 0
    if (past_key is None) != (past_value is None):
        raise Error("past_key and past_value go together")
    if past_key is not None and past_value is not None:
        offset = past_key.dims[2]
        k, v = past_key.concatenate(k, axis=2), past_value.concatenate(v, axis=2)
    keys, seen = positions(k.dims[2]), []
    if nonpad_kv_seqlen is not None:
        lengths = nonpad_kv_seqlen.reshape(-1, 1, 1, 1)
        offset = lengths - q.dims[2] if past_key is None else offset
        seen.append(keys < lengths)
    causal = is_causal and isinstance(offset, int) and offset == 0
    ahead = keys - positions(q.dims[2], 1) - offset
    seen += [ahead <= 0] * (is_causal and not causal)
    seen += [ahead >= -left_window_size] * (left_window_size >= 0)
    seen += [ahead <= right_window_size] * (right_window_size >= 0)
    if mask is not None:
        mask = mask.where(0.0, -math.inf) if mask.dtype == dtypes.BOOL else mask
        if (missing := k.dims[2] - mask.dims[-1]) != 0:
            mask = mask.pad([(0, 0)] * (mask.ndim - 1) + [(0, missing)], -math.inf)
    for allowed in seen:
        mask = allowed.where(0.0 if mask is None else mask, -math.inf)
    result = q.attention(k, v, mask, causal="start" if causal else False, scale=scale)
    return result.swapaxes(1, 2).fuse_dims(2, 2) if query.ndim == 3 else result, k, v
