"""Recognizes softmax(query @ key * scale + mask) @ value, in the forms that exporters write."""

from __future__ import annotations

import math
from typing import NamedTuple

from xgraph.compiler.rewrite.engine import Uses
from xgraph.compiler.rewrite.fold import reshaped, transposed
from xgraph.compiler.rewrite.match import ADD, DIVIDE, MULTIPLY, either_way, is_plain, with_scalar
from xgraph.compiler.rewrite.regrouping import regrouped_shape
from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.node import OPS, Ints, Op
from xgraph.ops.elementwise import CAST, WHERE
from xgraph.ops.matrix import MATMUL, Softmax, attend
from xgraph.ops.normalization import SOFTMAX
from xgraph.ops.reduction import SUM
from xgraph.ops.shape import BROADCAST, RESHAPE, TRANSPOSE
from xgraph.value import Value

_NOT = OPS["bitwise_not"]
#: Factors are merged only within this ratio of 1, far from where their product leaves float32.
_MODERATE = 2.0**12


class _Scores(NamedTuple):
    """where(keep, product * scale, 0) + mask."""

    product: Value
    scale: float = 1.0
    mask: Value | None = None
    keep: Value | None = None

    def times(self, factor: float) -> _Scores:
        mask = None if self.mask is None else self.mask * factor
        return self._replace(scale=self.scale * factor, mask=mask)

    def plus(self, mask: Value) -> _Scores:
        mask = _unbroadcast(mask)
        if _fill(mask) == 0:
            return self
        return self._replace(mask=mask if self.mask is None else self.mask + mask)

    def where(self, keep: Value, fill: Value) -> _Scores:
        keep, fill = _unbroadcast(keep), _unbroadcast(fill)
        mask = keep.where(fill.operand(0) if self.mask is None else self.mask, fill)
        return self._replace(mask=mask, keep=keep if self.keep is None else self.keep & keep)

    def reshaped(self, shape: Shape) -> _Scores | None:
        """With other leading axes, as where a mask is added to each of an image's windows."""
        old = self.product.dims
        if any(x.dims[:-2] != old[:-2] for x in self.product.inputs):
            return None
        if dims.product(old) != dims.product(shape) or old[-2:] != shape[-2:] or 0 in old:
            return None

        def moved(mask: Value | None) -> Value | None:
            if mask is None:
                return None
            if (small := regrouped_shape(mask.dims, old, shape)) is not None:
                return reshaped(mask, small)
            matrices = (1, 1, *mask.dims)[-2:]
            return mask.broadcast_to(old[:-2] + matrices).reshape(shape[:-2] + matrices)

        product = self.product.with_inputs(*(_rebatched(x, shape) for x in self.product.inputs))
        return _Scores(product, self.scale, moved(self.mask), moved(self.keep))


def _rebatched(x: Value, shape: Shape) -> Value:
    return reshaped(x, shape[:-2] + x.dims[-2:])


def _unbroadcast(value: Value) -> Value:
    return value.inputs[0] if value.op is BROADCAST else value


def _fill(value: Value) -> float | None:
    """The number in a constant whose elements are all alike."""
    data = _unbroadcast(value).data
    if data is None or not data.size or (data != data.flat[0]).any():
        return None
    return float(data.flat[0])


def _scaled(value: Value) -> tuple[Value, float] | None:
    """x and c, if the value is x * c for a moderate positive number c."""
    for op, power in (MULTIPLY, 1), (DIVIDE, -1):
        if (found := with_scalar(value, op)) and 1 / _MODERATE <= found[1] <= _MODERATE:
            return found[0], found[1] ** power
    return None


def _scales_heads(factors: Value) -> bool:
    """Whether it holds a moderate positive number for each matrix of scores."""
    data = factors.data
    if data is None or data.shape[-2:] != (1, 1):
        return False
    return bool(((data >= 1 / _MODERATE) & (data <= _MODERATE)).all())


def _scores(value: Value, uses: Uses, steps: int = 7) -> _Scores | None:
    if uses(value) > 1 or not steps:
        return None
    if is_plain(value, MATMUL):
        return _Scores(value)
    if value.op is BROADCAST:
        return _scores(value.inputs[0], uses, steps)
    if is_plain(value, RESHAPE):
        inner = _scores(value.inputs[0], uses, steps - 1)
        is_whole = inner and inner.product.dims == value.inputs[0].dims
        return inner.reshaped(value.dims) if inner and is_whole else None
    if scaled := _scaled(value):
        x, factor = scaled
        if inner := _scores(x, uses, steps - 1):
            return inner.times(factor)
    elif is_plain(value, MULTIPLY):
        for x, factors in either_way(value):
            if is_plain(x, MATMUL) and uses(x) == 1 and _scales_heads(factors):
                return _Scores(x.with_inputs(x.inputs[0] * factors, x.inputs[1]))
    elif is_plain(value, ADD):
        for x, mask in either_way(value):
            if inner := _scores(x, uses, steps - 1):
                return inner.plus(mask)
    elif is_plain(value, WHERE):
        condition, chosen, other = value.inputs
        if inner := _scores(chosen, uses, steps - 1):
            return inner.where(condition, other)
        if inner := _scores(other, uses, steps - 1):
            return inner.where(~_unbroadcast(condition), chosen)
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    """The query or key without the share of the scale that some exporters give it."""
    x, axes = _untransposed(value)
    if (scaled := _scaled(x)) is None or scaled[1] > 1:
        return value, 1.0
    return transposed(scaled[0], axes), scaled[1]


def _scale_on_query(query: Value, key: Value) -> tuple[Value, Value]:
    """Moves the key's share of the scale to the query, so that keys are read where they lie.

    Applied after the product, it would come too late to keep that from overflowing.
    """
    key, key_scale = _unscaled(key)
    if key_scale == 1:
        return query, key
    query, query_scale = _unscaled(query)
    x, axes = _untransposed(query)
    return transposed(x * (query_scale * key_scale), axes), key


def _untransposed(value: Value) -> tuple[Value, Ints]:
    if value.op is TRANSPOSE:
        return value.inputs[0], value.attrs["axes"]
    return value, tuple(range(value.ndim))


def _shared_heads(value: Value) -> Value:
    """The key or value before each of its heads was repeated for a group of queries."""
    merged, axes = _untransposed(value)
    if is_plain(merged, CAST):
        shared_narrow = _shared_heads(transposed(merged.inputs[0], axes))
        return value if shared_narrow.dims == value.dims else shared_narrow.astype(value.dtype)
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


def _unrepeated(key: Value, value: Value) -> tuple[Value, Value]:
    shared = _shared_heads(key), _shared_heads(value)
    return shared if shared[0].dims[:-1] == shared[1].dims[:-1] else (key, value)


def grouped_heads(node: Value, uses: Uses) -> Value | None:
    """Lets an attention op read each head of its keys and values once."""
    query, key, value, *masks = node.inputs
    shared = _unrepeated(key, value)
    return None if shared[0] is key else node.with_inputs(query, *shared, *masks)


def _softmax_kind(test: Value | None, weights: Value) -> Softmax | None:
    """The op's name for a softmax whose weights become zero where `test` holds, if it has one."""
    if test is None or (test.data is not None and not test.data.any()):
        return "plain"
    if test.op is OPS["not_equal"] and all(x is weights for x in test.inputs):
        return "nan_to_zero"
    return "safe" if _all_masked(test) is weights.inputs[0] else None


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
    if not is_plain(weights, SOFTMAX) or uses(weights) > readers:
        return None
    tested = None if test is None else _all_masked(test)
    scores = _scores(weights.inputs[0], lambda x: uses(x) - (x is tested))
    if not scores:
        return None
    softmax, sighted = _softmax_kind(test, weights), None
    if softmax is None:
        assert test is not None
        if _unbroadcast(test).dims[-1:] != (1,):
            return None
        # Such a row averages the values, and that times 0 is what weights of 0 would give.
        sighted = ~_unbroadcast(test)
        softmax, scores = "plain", scores.where(sighted, node.operand(0))
    shape = node.dims
    if node.ndim > 4:
        if scores.product.dims != weights.dims or value.dims[:-2] != weights.dims[:-2]:
            return None
        shape = (dims.product(shape[:-3]), *shape[-3:])
        scores, value = scores.reshaped(shape[:-1] + weights.dims[-1:]), _rebatched(value, shape)
        if not scores:
            return None
    query, key = _scale_on_query(*scores.product.inputs)
    if any(operand.dims[:-2] != query.dims[:-2] for operand in (key, value)):
        return None
    key = transposed(key, (*range(key.ndim - 2), key.ndim - 1, key.ndim - 2))
    if query.dims[:-1] != shape[:-1]:
        # The mask's dynamic sizes have other names than the query's, so it could be the larger.
        pairs = zip(query.dims[:-1], shape[:-1], strict=False)
        if query.ndim != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
            return None
        query = query.broadcast_to((*shape[:-1], query.dims[-1]))
        key, value = (x.broadcast_to(shape[:-2] + x.dims[-2:]) for x in (key, value))
    key, value = _unrepeated(key, value)
    if key.dims[-2] != value.dims[-2]:  # One key's score may be broadcast to every value.
        key = key.broadcast_to((*key.dims[:-2], value.dims[-2], key.dims[-1]))
    operands = query, key, value, *(x for x in (scores.mask, scores.keep) if x is not None)
    try:
        result = attend(*operands, scale=scores.scale, causal="none", softmax=softmax)
    except Error:  # The mask is larger than the scores, or the dtypes differ.
        return None
    if node.ndim > 4:
        result = result.reshape(node.dims)
    if sighted is not None:
        result *= sighted.astype(result.dtype)
    return result if (result.dtype, result.dims) == (node.dtype, node.dims) else None
