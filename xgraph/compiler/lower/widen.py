"""Spells out conversions, so that most kernels see only float32, int32 and int64."""

from __future__ import annotations

from xgraph.compiler.lower.narrow_weights import BY_EXPERTS
from xgraph.compiler.rewrite.engine import Uses, rewrite
from xgraph.compiler.rewrite.fold import fold_constant
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.dtypes import FLOAT32, INT32, WIDE
from xgraph.ir.quant import DYNAMIC
from xgraph.ops.bias import accumulator_bias, oversized_bias, with_room_for_bias
from xgraph.ops.convolution import CONV2D
from xgraph.ops.elementwise import CAST, CLAMP
from xgraph.ops.interpolation import INTERPOLATE
from xgraph.ops.matrix import ATTENTION, FULLY_CONNECTED, MATMUL, sums_integers
from xgraph.ops.pooling import MAX_POOL2D
from xgraph.ops.quantization import QUANTIZE, QUANTIZE_DYNAMIC
from xgraph.ops.resize import RESIZE
from xgraph.ops.shape import CONCATENATE, PAD, TRANSPOSE
from xgraph.value import Value


def widen(graph: Graph, origins: dict[Value, Value] | None = None) -> Graph:
    """Afterwards only these take narrow or quantized data: elementwise ops (quantized only for
    conversions and a clamp that keeps its parameters), max pooling that keeps its parameters, ops
    that move data, scatters, products, `interpolate`, and attention (narrow keys and values).
    """
    return rewrite(graph, _widen, origins)


def _widen(node: Value, uses: Uses) -> Value | None:
    op = node.op
    if op is ATTENTION:
        return _attention(node)
    for operand in node.inputs:
        if operand.dtype.itemsize < 4 or operand.quant is not None:
            break
    else:
        return None
    if op.is_product:
        return _product(node)
    if op.quantized == "stores" or op is INTERPOLATE:
        return None
    if op in (CONCATENATE, PAD) or (op is RESIZE and node.attrs["mode"] != "bilinear"):
        if node.quant is None or node.quant.per_tensor:
            return node.with_inputs(*[_stored_like(node, operand) for operand in node.inputs])
    elif op is QUANTIZE or op is QUANTIZE_DYNAMIC:
        return node.with_inputs(_wide(node.inputs[0]))
    elif op.quantized == "converts":
        x = node.inputs[0]
        return _wide(x) if x.data is not None else None
    elif op.only_moves_data:
        x, *indices = node.inputs
        if op is TRANSPOSE and x.op is QUANTIZE and x.quant.per_tensor and uses(x) == 1:  # type: ignore[union-attr]
            # Kernels transpose floats far faster than bytes.
            return x.with_inputs(x.inputs[0].transpose(node.attrs["axes"]))
        if x.dtype != dtypes.INT4:
            return None
        return node.with_inputs(_as_int8(x), *indices)
    if op.elementwise and not any(operand.quant for operand in node.inputs):
        return None
    if op is CLAMP and node.quant == node.inputs[0].quant:
        return None
    if (
        op is MAX_POOL2D
        and _is_stored_like(node, node.inputs[0])
        and node.quant
        and node.quant.per_tensor
    ):
        return None
    operands = [x if x.dtype == dtypes.BOOL else _wide(x) for x in node.inputs]
    return _stored_like(node, Value.apply(op, *operands, **node.attrs))


def _attention(node: Value) -> Value | None:
    def as_stored(cache: Value) -> Value:
        if cache.op is CAST and cache.dtype == FLOAT32 and cache.inputs[0].dtype in dtypes.FLOATS:
            cache = cache.inputs[0]
        return _wide(cache) if cache.quant else cache

    query, key, value, *masks = node.inputs
    operands = [_wide(query), as_stored(key), as_stored(value)]
    operands += [x if x.dtype == dtypes.BOOL else _wide(x) for x in masks]
    if all(a is b for a, b in zip(operands, node.inputs, strict=True)):
        return None
    return _stored_like(node, Value.apply(ATTENTION, *operands, **node.attrs))


def _as_int8(x: Value) -> Value:
    assert x.data is not None
    return Value.new_constant(x.data.astype(dtypes.INT8), x.quant)


def _folded(value: Value) -> Value:
    folded = fold_constant(value) if value.data is None and value.inputs else None
    return value if folded is None else folded


def _wide(x: Value) -> Value:
    return _folded(x.dequantize() if x.quant else x.astype(WIDE[x.dtype]))


def _is_stored_like(node: Value, x: Value) -> bool:
    return (x.dtype, x.quant) == (node.dtype, node.quant)


def _stored_like(node: Value, x: Value) -> Value:
    if _is_stored_like(node, x):
        return x
    if node.quant is None:
        return x.astype(node.dtype)
    return _folded(_wide(x).quantize(node.quant, node.dtype))


def _product(node: Value) -> Value:
    x, weights, *bias = node.inputs
    dynamic = x.quant is DYNAMIC
    if node.op is BY_EXPERTS:
        operands = x if dynamic else _wide(x), weights, bias[0], *map(_wide, bias[1:])
        return _stored_like(node, Value.apply(BY_EXPERTS, *operands))
    by_rows = node.op is FULLY_CONNECTED or node.op is MATMUL or _is_pointwise(node)
    if sums_integers(x, weights) and (by_rows or not dynamic):
        if not dynamic:
            node = with_room_for_bias(node)
            x, weights, *bias = node.inputs
            if (real := oversized_bias(node)) is not None:
                offset = Value.new_constant(real)
                return _stored_like(node, Value.apply(node.op, x, weights, offset, **node.attrs))
            return node.with_inputs(x, weights, *[_integer_bias(node, b) for b in bias])
        if node.op is CONV2D:
            assert weights.data is not None
            rows = Value.new_constant(weights.data[:, 0, 0], weights.quant)
            return _stored_like(node, x.fully_connected(rows, *map(_wide, bias)))
        return _stored_like(node, Value.apply(node.op, x, weights, *map(_wide, bias)))
    blocks_of_rows = weights.quant is None or not weights.quant.block or node.op is FULLY_CONNECTED
    kept = weights if weights.data is not None and blocks_of_rows else _wide(weights)
    # Lowering dequantizes a dynamic input, since no op can.
    operands = x if dynamic else _wide(x), kept, *map(_wide, bias)
    return _stored_like(node, Value.apply(node.op, *operands, **node.attrs))


def _is_pointwise(node: Value) -> bool:
    return (
        node.op is CONV2D
        and node.inputs[1].data is not None
        and node.inputs[1].dims[1:3] == node.attrs["stride"] == (1, 1)
        and (node.attrs["padding"], node.attrs["groups"]) == ((0, 0, 0, 0), 1)
    )


def _integer_bias(node: Value, bias: Value) -> Value:
    """A bias that joins the sum is plain int32; one that is added afterwards is float32."""
    if not node.quant and bias.dtype != INT32:
        return _wide(bias)
    x, weights = node.inputs[0].quant, node.inputs[1].quant
    assert x is not None and weights is not None
    unit = x.scale * weights.scale.reshape(-1)
    if bias.data is not None:
        return Value.new_constant(accumulator_bias(bias, bias.data, unit).astype(INT32))
    if bias.dtype == INT32 and bias.quant is None:
        return bias
    return (_wide(bias) / unit.astype(FLOAT32)).rint().astype(INT32)
