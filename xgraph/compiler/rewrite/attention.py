"""Recognizes softmax(query @ key * scale + mask) @ value, in the forms that exporters write."""

from __future__ import annotations

import math
from typing import NamedTuple

from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import transposed
from xgraph.compiler.rewrite.match import ADD, DIVIDE, MULTIPLY, either_way, is_plain, with_scalar
from xgraph.errors import Error
from xgraph.ir.node import OPS, Ints, Op
from xgraph.ops.elementwise import CAST, WHERE
from xgraph.ops.matrix import MATMUL
from xgraph.ops.normalization import SOFTMAX
from xgraph.ops.reduction import MAX, SUM
from xgraph.ops.shape import BROADCAST, RESHAPE, TRANSPOSE
from xgraph.value import Value

#: A score this low absorbs any real one, so adding it is the same as putting it in its place.
_MASKED = -1e20
_NOT = OPS["bitwise_not"]


class _Scores(NamedTuple):
    """product * scale + mask."""

    product: Value
    scale: float = 1.0
    mask: Value | None = None

    def masked(self, mask: Value) -> _Scores:
        mask = _unbroadcast(mask)
        if _fill(mask) == 0:
            return self
        return self._replace(mask=mask if self.mask is None else self.mask + mask)


def _unbroadcast(value: Value) -> Value:
    return value.inputs[0] if value.op is BROADCAST else value


def _fill(value: Value) -> float | None:
    """The number in a constant whose elements are all alike."""
    data = _unbroadcast(value).data
    if data is None or not data.size or (data != data.flat[0]).any():
        return None
    return float(data.flat[0])


def _scaled(value: Value) -> tuple[Value, float] | None:
    """x and c, if the value is x * c for a positive number c."""
    for op, power in (MULTIPLY, 1), (DIVIDE, -1):
        if (found := with_scalar(value, op)) and 0 < found[1] < math.inf:
            return found[0], found[1] ** power
    return None


def _scores(value: Value, uses: Uses, steps: int = 4) -> _Scores | None:
    if uses(value) > 1 or not steps:
        return None
    if is_plain(value, MATMUL):
        return _Scores(value)
    if scaled := _scaled(value):
        x, factor = scaled
        if inner := _scores(x, uses, steps - 1):
            mask = None if inner.mask is None else inner.mask * factor
            return _Scores(inner.product, inner.scale * factor, mask)
    elif is_plain(value, ADD):
        for x, mask in either_way(value):
            if inner := _scores(x, uses, steps - 1):
                return inner.masked(mask)
    elif is_plain(value, WHERE):
        condition, *choices = value.inputs
        for x, fill in choices, choices[::-1]:
            low = _fill(fill)
            if low is not None and low <= _MASKED and (inner := _scores(x, uses, steps - 1)):
                numbers = (x.operand(0 if choice is x else low) for choice in choices)
                return inner.masked(_unbroadcast(condition).where(*numbers))
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    """The query or key without the share of the scale that some exporters give it."""
    if value.op is TRANSPOSE and (scaled := _scaled(value.inputs[0])):
        return transposed(scaled[0], value.attrs["axes"]), scaled[1]
    return _scaled(value) or (value, 1.0)


def _untransposed(value: Value) -> tuple[Value, Ints]:
    if value.op is TRANSPOSE:
        return value.inputs[0], value.attrs["axes"]
    return value, tuple(range(value.ndim))


def _shared_heads(value: Value) -> Value:
    """The key or value before each of its heads was repeated for a group of queries."""
    merged, axes = _untransposed(value)
    if merged.op is not RESHAPE or merged.ndim != 4:
        return value
    heads, repeated = axes[1], merged.inputs[0]
    spread, order = _untransposed(repeated)
    if spread.op is not BROADCAST or spread.ndim != 5 or spread.inputs[0].ndim != 5:
        return value
    source = spread.inputs[0]
    shared = (*merged.dims[:heads], repeated.dims[heads], *merged.dims[heads + 1 :])
    if (
        tuple(source.dims[axis] for axis in order)
        != (*shared[: heads + 1], 1, *shared[heads + 1 :])
        or repeated.dims[:heads] + repeated.dims[heads + 2 :]
        != shared[:heads] + shared[heads + 1 :]
    ):
        return value
    copies = order[heads + 1]
    kept = [axis - (axis > copies) for axis in order if axis != copies]
    return transposed(source.squeeze(copies).transpose(kept), axes)


def _finds_blind_queries(test: Value, weights: Value, mask: Value | None) -> bool:
    """Whether `test` holds just where a query sees no key. The attention op gives those zeros."""
    if test.data is not None:
        return not test.data.any()
    if test.op is OPS["not_equal"]:  # PyTorch tests the weights for NaN.
        return all(x is weights for x in test.inputs)
    if _all_masked(test) is weights.inputs[0]:
        return True
    best = _tested_for(test, "equal", -math.inf)
    return best is not None and _over_keys(best, MAX) and _unbroadcast(best.inputs[0]) is mask


def _tested_for(test: Value, comparison: str, number: float) -> Value | None:
    found = with_scalar(test, OPS[comparison])
    return found[0] if found and found[1] == number else None


def _over_keys(value: Value, op: Op) -> bool:
    return value.op is op and value.attrs == {"axes": (value.ndim - 1,), "keepdims": True}


def _all_masked(test: Value) -> Value | None:
    """The scores, if the test is (scores == -inf).all(-1), as the builder spells it."""
    if test.op is not _NOT:
        return None
    count = _tested_for(test.inputs[0], "not_equal", 0)
    if count is None or not _over_keys(count, SUM) or count.inputs[0].op is not CAST:
        return None
    seen = count.inputs[0].inputs[0]
    return _tested_for(seen.inputs[0], "equal", -math.inf) if seen.op is _NOT else None


def attention(node: Value, uses: Uses) -> Value | None:
    weights, value = node.inputs
    test, readers = None, 1
    if is_plain(weights, WHERE) and _fill(weights.inputs[1]) == 0:
        test, _, weights = weights.inputs
        readers += sum(x is weights for x in test.inputs)
    if not is_plain(weights, SOFTMAX) or uses(weights) > readers or not 2 <= node.ndim <= 4:
        return None
    tested = None if test is None else _all_masked(test)
    scores = _scores(weights.inputs[0], lambda x: uses(x) - (x is tested))
    if not scores or (test is not None and not _finds_blind_queries(test, weights, scores.mask)):
        return None
    (query, query_scale), (key, key_scale) = map(_unscaled, scores.product.inputs)
    if any(operand.dims[:-2] != query.dims[:-2] for operand in (key, value)):
        return None
    key = transposed(key, (*range(key.ndim - 2), key.ndim - 1, key.ndim - 2))
    if query.dims[:-1] != node.dims[:-1]:
        # The mask's dynamic sizes have other names than the query's, so it could be the larger.
        pairs = zip(query.dims[:-1], node.dims[:-1], strict=False)
        if query.ndim != node.ndim or any(isinstance(a, int) and a != b for a, b in pairs):
            return None
        query = query.broadcast_to((*node.dims[:-1], query.dims[-1]))
        key, value = (x.broadcast_to(node.dims[:-2] + x.dims[-2:]) for x in (key, value))
    shared_key, shared_value = _shared_heads(key), _shared_heads(value)
    if shared_key.dims[:-1] == shared_value.dims[:-1]:
        key, value = shared_key, shared_value
    scale = scores.scale * query_scale * key_scale
    try:
        result = query.attention(key, value, scores.mask, scale=scale)
    except Error:  # The mask is larger than the scores, or the dtypes differ.
        return None
    return result if (result.dtype, result.dims) == (node.dtype, node.dims) else None
