"""Runs graphs in NumPy. Each float op computes in float64 and rounds once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Node, op_error
from xgraph.ir.quant import DYNAMIC
from xgraph.ops.bias import accumulator_bias, oversized_bias, with_room_for_bias
from xgraph.ops.matrix import sums_integers
from xgraph.ops.quantization import Contents, quantize_array, real_values, saturate, stored
from xgraph.ops.random import RUN_COUNT
from xgraph.reference.control import Interpreter
from xgraph.value import Value


def trace(graph: Graph, inputs: Sequence[Array]) -> Iterator[tuple[Value, Contents]]:
    """Every value of a graph with fixed shapes, in order, with its contents.

    A value in a branch or a loop comes as often as it is computed.
    """
    if graph.has_control:
        yield from Interpreter(graph, inputs, evaluate).trace()
        return
    last_use = {operand: value for value in graph.values for operand in value.inputs}
    live: dict[Value, Contents] = {
        port.value: array for port, array in zip(graph.inputs, inputs, strict=True)
    }
    if counts := [value for value in graph.values if value.op is RUN_COUNT]:
        live |= dict.fromkeys(counts, evaluate(counts[0], ()))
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
            if op.quantized in ("moves", "stores"):
                return np.asarray(op.reference(*operands, **node.attrs))
            if op.is_product and sums_integers(*node.inputs[:2]):
                return _integer_product(node, operands)
            result = op.reference(*map(real_values, node.inputs, operands), **node.attrs)
            return result if node.quant is DYNAMIC else _store(node, np.asarray(result))
    except Error as error:
        raise op_error(op.name, error, node.inputs) from None
    except MemoryError as error:
        raise op_error(op.name, Error(f"out of memory: {error}"), node.inputs) from None


def _store(node: Node, result: Array) -> Array:
    if node.quant:
        return quantize_array(result, node.quant, node.dtype)
    # Narrow floats are computed in float32, so they round through it.
    return (result.astype(np.float32) if node.dtype in dtypes.FLOATS else result).astype(
        node.dtype, copy=False
    )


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
            real_bias = real_values(bias, contents).astype(np.float32)
    if node.quant and fixed:
        return saturate(
            total.astype(np.float32) * (unit / node.quant.scale), node.quant.zero_point, node.dtype
        )
    return _store(node, total.astype(np.float32) * unit + real_bias)
