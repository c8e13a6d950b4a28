"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOATS, Array, DType
from xgraph.ir.node import Node, Op, Typed
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.ops.method import Operand, check_rank, check_size, common_dtype, integer, method, real
from xgraph.ops.quantization import dynamic_block

if TYPE_CHECKING:
    from xgraph.value import Value


def weights_and_bias(x: Value, weights: Operand, bias: Operand | None) -> tuple[Value, ...]:
    if bias is None:
        return (x.operand(weights),)
    accumulated = x.quant and isinstance(bias, np.ndarray) and bias.dtype == dtypes.INT32
    return x.operand(weights), x.lift(bias) if accumulated else x.operand(bias)


def product_dtype(x: Node, weights: Node, bias: Node | None, channel_axis: int) -> DType:
    """The result's dtype. Weights and bias may be narrower or wider floats, or quantized."""
    dtype = common_dtype(FLOATS, x)
    common_dtype(FLOATS, weights)
    if x.quant and (
        x.quant.axis is not None or x.quant.block or x.dtype.itemsize > 1 or x.dtype == dtypes.INT4
    ):
        raise Error("a quantized input must be int8 or uint8 with one scale; dequantize() it")
    if weights.quant and (
        weights.quant.axis not in (None, channel_axis) or weights.dtype == dtypes.INT32
    ):
        raise Error(
            f"quantized weights must be 4 or 8 bits, with any channel scales on axis {channel_axis}"
        )
    if sums_integers(x, weights) and may_overflow(x, weights, channel_axis):
        raise Error("sums this long could overflow 32 bits; split them, or dequantize() the input")
    if bias is not None:
        check_rank(bias, 1, "the bias")
        check_size(bias.dims[0], weights.dims[channel_axis], "the size of the bias")
        # An int32 bias without parameters is in units of input scale times weight scale.
        if not (
            bias.dtype == dtypes.INT32 and sums_integers(x, weights) and x.quant is not DYNAMIC
        ):
            common_dtype(FLOATS, bias)
    return dtype


def _largest_centered(operand: Node) -> int:
    """The greatest distance that a stored number can have from its zero point."""
    assert operand.quant is not None
    low, high = dtypes.integer_range(operand.dtype)
    zero = operand.quant.zero_point
    if operand.quant is DYNAMIC or not zero.size:
        return high - low
    return max(high - int(zero.min()), int(zero.max()) - low)


def may_overflow(x: Node, weights: Node, channel_axis: int = 0, bias: Any = 0) -> bool:
    """Whether some input could drive an integer sum, plus `bias`, out of 32 bits."""
    summed = tuple(range(1, weights.ndim)) if channel_axis == 0 else (weights.ndim - 2,)
    terms = dims.product(weights.dims[axis] for axis in summed)
    room = (2**31 - 1 - abs(bias)) // _largest_centered(x)
    if not isinstance(terms, int):
        return dims.less(int(np.min(room)), terms * _largest_centered(weights))
    if np.all(terms * _largest_centered(weights) <= room):
        return False
    if weights.data is None or weights.quant is None:
        return True
    zero = weights.quant.spread(weights.data.shape)[1].astype(np.int16)
    return not np.all(np.abs(weights.data.astype(np.int16) - zero).sum(summed) <= room)


def sums_integers(x: Node, weights: Node) -> bool:
    """Whether each result of a product is one exact integer sum, scaled."""
    return bool(x.quant and weights.quant and not weights.quant.block and not dynamic_block(x))


def _fully_connected_rule(x: Node, weights: Node, bias: Node | None = None) -> Typed:
    check_rank(weights, 2, "the weights [out, in]")
    if not x.dims or dims.differ(x.dims[-1], weights.dims[1]):
        raise Error(f"the input's last size must be {weights.dims[1]}; weights are [out, in]")
    return (*x.dims[:-1], weights.dims[0]), product_dtype(x, weights, bias, channel_axis=0)


def _matmul_rule(x: Node, y: Node) -> Typed:
    if x.ndim < 2 or y.ndim < 2:
        raise Error("both operands must have rank 2 or more")
    if dims.differ(x.dims[-1], y.dims[-2]):
        raise Error(f"inner sizes {x.dims[-1]} and {y.dims[-2]} differ; transpose an operand")
    if y.quant and y.quant.block:
        raise Error("weights quantized per block are [out, in]; use fully_connected")
    batch = dims.broadcast_shapes(x.dims[:-2], y.dims[:-2])
    return (*batch, x.dims[-2], y.dims[-1]), product_dtype(x, y, None, channel_axis=y.ndim - 1)


#: Which query is aligned with which key. "square" is "start", with as many queries as keys.
_CAUSAL = ("none", "start", "end", "square")
_LONGEST_WINDOW = 1 << 30

#: How attention turns scores into weights. The builder's is the first, and the others are what
#: models spell out: to them -inf is a number like any other, which hides no NaN.
#:   hiding       a key whose mask is -inf is left out, with its value; no key at all gives zeros
#:   plain        the softmax, which is NaN for a row that is all -inf
#:   safe         likewise, but such a row's weights are zero
#:   nan_to_zero  likewise, but every weight that is NaN becomes zero
Softmax: TypeAlias = Literal["hiding", "plain", "safe", "nan_to_zero"]


def causal_diagonal(causal: str, queries: Dim, keys: Dim) -> Dim | None:
    """The offset by which query i sees keys 0 to i + offset. None if it sees them all."""
    if causal == "none":
        return None
    return keys - queries if causal == "end" else 0


def causal_band(causal: str, window: int, queries: int, keys: int) -> Array:
    """[queries, keys] of bools: which keys a query sees, if no mask hides them."""
    if (diagonal := causal_diagonal(causal, queries, keys)) is None:
        return np.ones((queries, keys), np.bool_)
    behind = np.arange(queries)[:, None] + int(diagonal) - np.arange(keys)
    return (behind >= 0) & (behind < (window or math.inf))


def _attention_rule(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    keep: Node | None = None,
    *,
    scale: float,
    causal: str,
    softmax: str,
    window: int,
) -> Typed:
    """A score is the scaled product, or 0 where `keep` is false, plus the mask.

    Where `causal` rules a key out, the mask is -inf, and a `keep` that is given is false.
    A `window` of 0 is none.
    """
    for name, operand in ("query", query), ("key", key), ("value", value):
        check_rank(operand, 4, f"the {name} [batch, heads, tokens, channels]")
    batch, heads, queries, channels = query.dims
    check_size(key.dims[0], batch, "the key's batch size")
    check_size(key.dims[3], channels, "the key's channel count")
    for axis, name in enumerate(("batch size", "head count", "token count")):
        check_size(value.dims[axis], key.dims[axis], f"the value's {name}")
    shared = key.dims[1]
    if shared == 0 or dims.differ(heads % shared, 0):
        raise Error(f"the key's {shared} heads must divide the query's {heads}")
    scores = (batch, heads, queries, key.dims[2])
    for given in (x for x in (mask, keep) if x is not None):
        pairs = zip(reversed(given.dims), reversed(scores), strict=False)
        if given.ndim > 4 or not all(dims.stretches_to(size, full) for size, full in pairs):
            raise Error(f"the mask must broadcast to [batch, heads, queries, keys], here {scores}")
    if mask is not None:
        common_dtype(FLOATS, mask)
    if keep is not None and keep.dtype != dtypes.BOOL:
        raise Error(f"the second mask must be bool, not {keep.dtype}")
    if causal not in _CAUSAL:
        raise Error(f"causal must be False, True, 'start' or 'end', not {causal!r:.60}")
    if softmax not in get_args(Softmax):
        raise Error(f"softmax must be one of {get_args(Softmax)}, not {softmax!r:.60}")
    if window and softmax != "hiding":
        raise Error(f"a {softmax} softmax cannot have a window")
    if not 0 <= window <= _LONGEST_WINDOW:
        raise Error(f"window must be from 1 to {_LONGEST_WINDOW}, not {window}")
    if window and causal == "none":
        raise Error("a window needs causal=, which gives each query its position among the keys")
    if causal == "square" and dims.differ(queries, key.dims[2]):
        raise Error(
            f"causal=True needs as many queries as keys, not {queries} and {key.dims[2]};"
            " pass 'end' if the queries are the last tokens, as over a cache, or else 'start'"
        )
    dtype = common_dtype(FLOATS, query)
    for cache in key, value:
        common_dtype(FLOATS, *([cache] if dtype == dtypes.FLOAT32 else [query, cache]))
    return (batch, heads, queries, value.dims[3]), dtype


def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Any = 0,
    keep: Any = True,
    *,
    scale: float,
    causal: str,
    softmax: str,
    window: int,
) -> Array:
    key, value = (np.repeat(a, query.shape[1] // key.shape[1], axis=1) for a in (key, value))
    # Scores round as in float32. Models rely on a large mask to absorb the product.
    products = (query @ key.swapaxes(2, 3)).astype(np.float32).astype(np.float64)
    band = causal_band(causal, window, *products.shape[2:])
    mask, keep = np.where(band, mask, -np.inf), keep is True or keep & band
    scores = (np.where(keep, products * scale, 0) + mask).astype(np.float32).astype(np.float64)
    seen = np.broadcast_to((softmax != "hiding") | (mask != -np.inf), scores.shape)
    scores = np.where(seen, scores, -np.inf)
    top = scores.max(axis=3, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - top)
    weights /= weights.sum(axis=3, keepdims=True)
    if softmax != "plain":
        weights = np.where(
            np.isnan(weights) if softmax == "nan_to_zero" else top == -np.inf, 0, weights
        )
    # A weight of zero would not hide a value that is infinite or NaN.
    finite = np.isfinite(value)
    result: Array = weights @ np.where(finite, value, 0)
    for index in np.unique(np.nonzero(~finite)[2]):
        rest = np.where(finite, 0, value)[:, :, index, None]
        result += np.where(seen[..., index, None], weights[..., index, None] * rest, 0)
    return result


FULLY_CONNECTED = Op(
    "fully_connected", _fully_connected_rule, lambda x, w, b=0: x @ w.T + b, "sums"
)
MATMUL = Op("matmul", _matmul_rule, np.matmul, "sums")
ATTENTION = Op("attention", _attention_rule, _attention)


def attend(
    *operands: Value, window: int = 0, quant: Quant | None = None, **attributes: Any
) -> Value:
    """The attention op, on a query, key and value that may lack the same leading axes."""
    query = operands[0]
    missing = tuple(range(4 - query.ndim)) if query.ndim >= 2 else ()
    whole = [operand.expand_dims(missing) for operand in operands[:3]]
    result = query.apply(ATTENTION, *whole, *operands[3:], quant=quant, window=window, **attributes)
    return result.squeeze(missing)


def for_each_head(x: Value, heads: Dim) -> Value:
    """Repeats each head of keys or values for the heads of queries that share it."""
    batch, shared, *rest = x.dims
    return x.expand_dims(2).broadcast_to((batch, shared, heads // shared, *rest)).fuse_dims(1, 2)


def _positions_of_tokens(x: Value, positions: Value) -> Value:
    if positions.ndim not in (1, 2) or positions.dtype.kind not in "iu" or positions.quant:
        raise Error("the positions must be integers of shape [tokens] or [batch, tokens]")
    check_size(positions.dims[-1], x.dims[1], "the count of positions")
    if positions.ndim == 2 and not dims.stretches_to(positions.dims[0], x.dims[0]):
        raise Error(f"the positions' batch size must be 1 or {x.dims[0]}, not {positions.dims[0]}")
    # Unlike the product's broadcast, this refuses a run with one position for several tokens.
    return positions.reshape(*positions.dims[:-1], x.dims[1])


class MatrixOps:
    __slots__ = ()

    @method
    def fully_connected(
        x: Value, weights: Operand, bias: Operand | None = None, *, quant: Quant | None = None
    ) -> Value:
        """x @ weights.T + bias, for weights [out, in]."""
        return x.apply(FULLY_CONNECTED, x, *weights_and_bias(x, weights, bias), quant=quant)

    @method
    def fully_connected_sparse(x: Value, weights: Any, bias: Operand | None = None) -> Value:
        """`fully_connected` for weights that may be a SciPy sparse matrix. It runs dense."""
        return x.fully_connected(
            weights.toarray() if hasattr(weights, "toarray") else weights, bias
        )

    @method
    def matmul(x: Value, y: Operand, *, quant: Quant | None = None) -> Value:
        """The matrix product, as NumPy's: leading axes broadcast, and vectors are allowed."""
        right = x.operand(y)
        if right.ndim == 1:
            return x.matmul(right.expand_dims(1), quant=quant).squeeze(-1)
        if x.ndim == 1:
            return x.expand_dims(0).matmul(right, quant=quant).squeeze(-2)
        return x.apply(MATMUL, x, right, quant=quant)

    batch_matrix_multiply = matmul

    @method
    def attention(
        query: Value,
        key: Operand,
        value: Operand,
        mask: Operand | None = None,
        *,
        causal: bool | Literal["start", "end"] = False,
        window: int | None = None,
        scale: float | None = None,
        quant: Quant | None = None,
    ) -> Value:
        """softmax(query @ key.T * scale + mask) @ value, on [batch, heads, tokens, channels].

        Keys and values may have fewer heads than queries, and may be float16 or bfloat16 beside a
        float32 query. A mask hides a key and its value where it is false or -inf. With `causal`, no
        query sees a later key: `"start"` aligns the first query with the first key, `"end"` the
        last with the last, and `True` requires as many queries as keys. With a `window` too, a
        query sees only that many keys, which end with its own. A query that sees no key gives
        zeros. `scale` defaults to 1 / sqrt(channels).
        """
        operands = [query, query.operand(key), query.operand(value)]
        if query.ndim < 2:
            check_rank(query, 4, "the query [batch, heads, tokens, channels]")
        if mask is not None:
            bias = query.lift(mask)
            operands.append(bias.where(0.0, -math.inf) if bias.dtype == dtypes.BOOL else bias)
        if scale is None:
            scale = max(integer(query.dims[-1], "without scale=, the channel count"), 1) ** -0.5
        alignment = causal if isinstance(causal, str) else "square" if causal else "none"
        if alignment == "square" and query.dims[-2:-1] == operands[1].dims[-2:-1]:
            alignment = "start"
        if window is not None and integer(window, "window") < 1:
            raise Error(f"window must be at least 1, not {window}")
        settings = {"scale": real(scale, "scale"), "causal": alignment, "softmax": "hiding"}
        return attend(*operands, window=int(window or 0), quant=quant, **settings)

    @method
    def rope(x: Value, weights: Operand, positions: Operand | None = None) -> Value:
        """Rotary embedding of [batch, tokens, heads, channels], pairing the two halves of a head.

        `weights` is [max tokens, channels]: cosines in its first half, sines in its second.
        `positions` are integers, [tokens] or [batch, tokens], that pick each token's row of it as
        `gather` does. They default to 0, 1, 2 and so on.
        """
        table = x.operand(weights)
        check_rank(x, 4, "the input [batch, tokens, heads, channels]")
        check_rank(table, 2, "the weights [max tokens, channels]")
        check_size(table.dims[1], x.dims[3], "the weights' channel count")
        if dims.differ(x.dims[3] % 2, 0):
            raise Error("the channels must pair up; slice off the odd one")
        if positions is None:
            if dims.never_negative(x.dims[1] - table.dims[0] - 1):
                raise Error(f"the weights need a row for each of the {x.dims[1]} tokens")
            rows = table.slice((0, 0), (x.dims[1], table.dims[1]))
        else:
            rows = table.gather(_positions_of_tokens(x, x.lift(positions)))
        cos, sin = rows.astype(np.float32).expand_dims(-2).split(2, axis=-1)
        first, second = x.astype(np.float32).split(2, axis=-1)
        turned = (first * cos - second * sin).concatenate(first * sin + second * cos, axis=-1)
        return turned.astype(common_dtype(FLOATS, x))
