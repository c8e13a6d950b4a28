"""Runs graphs in NumPy. Each float op computes in float64 and rounds once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Node, op_error
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.ops.matrix import may_overflow, sums_integers
from xgraph.ops.quantization import Stored, quantize_array, saturate
from xgraph.value import Value

#: A value's contents: only `quantize_dynamic` has parameters to carry along.
Contents = Array | Stored
#: A sum of this many products of bytes is below 2^29.
_SHORT_SUM = 1 << 13


def trace(graph: Graph, inputs: Sequence[Array]) -> Iterator[tuple[Value, Contents]]:
    """Every value of a graph with fixed shapes, in order, with its contents."""
    last_use = {operand: value for value in graph.values for operand in value.inputs}
    live: dict[Value, Contents] = {
        port.value: array for port, array in zip(graph.inputs, inputs, strict=True)
    }
    for value in graph.values:
        if value not in live:
            live[value] = evaluate(value, [live[operand] for operand in value.inputs])
        yield value, live[value]
        for operand in value.inputs:
            if last_use[operand] is value:
                live.pop(operand, None)


def run(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    wanted = {port.value for port in graph.outputs}
    results = {value: contents for value, contents in trace(graph, inputs) if value in wanted}
    return [np.array(results[port.value], order="C") for port in graph.outputs]


def evaluate(node: Node, operands: Sequence[Contents]) -> Contents:
    """One node's result. It may be a view of an operand."""
    if node.data is not None:
        return node.data
    op = node.op
    try:
        with np.errstate(all="ignore"):
            if op.quantized == "moves":
                return np.asarray(op.reference(*operands, **node.attrs))
            if op.quantized == "sums" and sums_integers(*node.inputs[:2]):
                return _integer_product(node, operands)
            result = op.reference(*map(real, node.inputs, operands), **node.attrs)
            return result if node.quant is DYNAMIC else _store(node, np.asarray(result))
    except Error as error:
        raise op_error(op.name, error, node.inputs) from None
    except MemoryError as error:
        raise op_error(op.name, Error(f"out of memory: {error}"), node.inputs) from None


def stored(node: Node, contents: Contents) -> Stored:
    if isinstance(contents, Stored):
        return contents
    assert node.quant is not None
    return Stored(contents, *node.quant.spread(contents.shape))


def real(node: Node, contents: Contents) -> Array:
    array = stored(node, contents).real() if node.quant else np.asarray(contents)
    return array.astype(np.float64) if array.dtype in dtypes.FLOATS else array


def _store(node: Node, result: Array) -> Array:
    if node.quant:
        return quantize_array(result, node.quant, node.dtype)
    # Narrow floats are computed in float32, so they round through it.
    return (result.astype(np.float32) if node.dtype in dtypes.FLOATS else result).astype(
        node.dtype, copy=False
    )


def accumulator_bias(bias: Node, contents: Array, unit: Array) -> Array:
    """A bias as integers in the accumulator's `unit`, the input's scale times the weights'."""
    if bias.dtype == dtypes.INT32 and (
        bias.quant is None or np.allclose(bias.quant.scale, unit, 1e-5, 0)
    ):
        return contents.astype(np.int64) - (bias.quant.zero_point if bias.quant else 0)
    return saturate(real(bias, contents) / unit, np.array(0), dtypes.INT32).astype(np.int64)


def oversized_bias(node: Node) -> Array | None:
    """For a product of integers with fixed scales: its constant bias as float32, if 32 bits have
    no room for it beside the sum. That befalls a channel whose weights are all near zero.
    """
    x, weights, *rest = node.inputs
    if not rest or (data := rest[0].data) is None or not x.quant or not weights.quant:
        return None
    plain = rest[0].dtype == dtypes.INT32 and rest[0].quant is None
    with np.errstate(all="ignore"):
        unit = (x.quant.scale * weights.quant.scale.reshape(-1)).astype(np.float64)
        bias = data * unit if plain else real(rest[0], data)
        steps = np.ceil(abs(bias / unit) * 1.0001)
        return bias.astype(np.float32) if may_overflow(x, weights, bias=steps) else None


def with_room_for_bias(node: Node) -> Node:
    """A quantized product with an oversized bias, with those channels in coarser units.

    Their weights lose low bits, which add up to less than a 2^-9 part of the bias.
    """
    bias = oversized_bias(node) if node.quant else None
    x, weights, *_ = node.inputs
    if bias is None or weights.data is None or weights.data.size > len(bias) * _SHORT_SUM:
        return node
    assert x.quant is not None and weights.quant is not None
    old = stored(weights, weights.data)
    with np.errstate(all="ignore"):
        unit = (x.quant.scale * old.scale.reshape(-1)).astype(np.float64)
        steps = bias / unit
        factor = np.where(abs(steps) > 1 << 30, 2 ** np.ceil(np.log2(abs(steps)) - 30), 1)
        scale = (old.scale.reshape(-1) * factor).astype(np.float32)
    if not np.isfinite(scale).all() or not np.isfinite(steps).all():
        return node
    rounded = np.rint(old.centered() / factor.reshape(-1, *[1] * (weights.ndim - 1)))
    data = (rounded.astype(np.int32) + old.zero_point).astype(weights.dtype)
    given = node.inputs[2]
    assert given.data is not None
    unchanged = accumulator_bias(given, given.data, unit.astype(np.float32))
    whole = np.where(factor > 1, np.rint(steps / factor), unchanged)
    coarser = node.new_constant(data, Quant(scale, weights.quant.zero_point, axis=0))
    return node.with_inputs(x, coarser, node.new_constant(whole.astype(np.int32)))


def _integer_product(node: Node, operands: Sequence[Contents]) -> Array:
    if node.inputs[0].quant is not DYNAMIC and (roomy := with_room_for_bias(node)) is not node:
        node, operands = roomy, [operands[0], *(evaluate(x, ()) for x in roomy.inputs[1:])]
    x, weights = map(stored, node.inputs[:2], operands)
    # float64 holds these sums exactly, and NumPy multiplies it far faster than integers.
    total = node.op.reference(
        x.centered().astype(np.float64), weights.centered().astype(np.float64), **node.attrs
    )
    unit = x.scale * weights.scale.reshape(-1)
    real_bias = np.zeros((), np.float32)
    fixed = node.inputs[0].quant is not DYNAMIC
    if fixed and (oversized := oversized_bias(node)) is not None:
        return _store(node, total.astype(np.float32) * unit + oversized)
    if len(operands) == 3:
        bias, contents = node.inputs[2], np.asarray(operands[2])
        if fixed and (node.quant or bias.dtype == dtypes.INT32):
            total = total + accumulator_bias(bias, contents, unit)
        else:
            real_bias = real(bias, contents).astype(np.float32)
    if node.quant and fixed:
        return saturate(
            total.astype(np.float32) * (unit / node.quant.scale), node.quant.zero_point, node.dtype
        )
    return _store(node, total.astype(np.float32) * unit + real_bias)
