"""Prepares a graph for the writer: state becomes ports, and images get their channels first."""

from __future__ import annotations

import operator

import attrs

from xgraph.compiler.rewrite.engine import Uses, rewrite
from xgraph.compiler.rewrite.simplify import merge_duplicates
from xgraph.compiler.rewrite.transposes import sink_transposes
from xgraph.formats.onnx.export import boxes, images
from xgraph.formats.onnx.export.calls import call
from xgraph.formats.onnx.export.products import attention_in_steps
from xgraph.formats.onnx.export.widening import stored_like
from xgraph.graph import Graph, StatePort
from xgraph.ir.dtypes import BOOL, FLOAT32, INT8, INT64
from xgraph.ir.naming import unused
from xgraph.ir.node import ANY_BUILDER
from xgraph.ops.detection import ROI_ALIGN
from xgraph.ops.matrix import ATTENTION
from xgraph.ops.normalization import LOG_SOFTMAX, RMS_NORM, SOFTMAX
from xgraph.ops.random import RUN_COUNT
from xgraph.ops.shape import TRANSPOSE
from xgraph.value import Value


def prepared(graph: Graph) -> Graph:
    graph = _with_run_count(graph).without_state()
    if any(map(_needs_early_opset, graph.nodes)):
        graph = rewrite(graph, {ATTENTION: _in_early_operators, RMS_NORM: _in_early_operators})
    graph = rewrite(graph, _on_planes)
    # The second pass moves on the transposes that a softmax has let through.
    graph = sink_transposes(rewrite(sink_transposes(graph), _softmax_in_place))
    return merge_duplicates(graph)


def _with_run_count(graph: Graph) -> Graph:
    """Nothing in an ONNX model lasts between runs, so the count is one more state."""
    if not any(value.op is RUN_COUNT for value in graph.values):
        return graph
    count = Value.new_input((), INT64, None, ANY_BUILDER)
    graph = rewrite(graph, {RUN_COUNT: lambda node, uses: count})
    states = *graph.states, StatePort(unused("run count", {*graph.names}), count, count + 1)
    whole = Graph.unchecked(graph.inputs, graph.outputs, states, graph.found_sizes.values())
    return attrs.evolve(whole, named=graph.named)


def _needs_early_opset(node: Value) -> bool:
    """ONNX Runtime has no RoiAlign for later opsets, and its optimizer fails there on int8."""
    is_int8 = (x.dtype == INT8 and x.quant and x.quant.per_tensor for x in (node, *node.inputs))
    return node.op is ROI_ALIGN or any(is_int8)


def _in_early_operators(node: Value, uses: Uses) -> Value:
    operands = [x if x.dtype == BOOL else x.widened() for x in node.inputs]
    if node.op is ATTENTION:
        return stored_like(node, attention_in_steps(node.apply(ATTENTION, *operands, **node.attrs)))
    x, *affine = operands
    x /= (x.square().mean(-1, keepdims=True) + node.attrs["eps"]).sqrt()
    for combine, operand in zip((operator.mul, operator.add), affine, strict=False):
        x = combine(x, operand)
    return stored_like(node, x)


def _on_planes(node: Value, uses: Uses) -> Value | None:
    rule = images.RULES.get(node.op.name)
    if node.op is ROI_ALIGN and node.attrs["samples"]:
        rule = boxes.roi_align
    return None if rule is None or 0 in node.dims else rule(node)


def _softmax_in_place(node: Value, uses: Uses) -> Value | None:
    if node.op not in (SOFTMAX, LOG_SOFTMAX) or node.dtype != FLOAT32 or 0 in node.dims:
        return None
    if (x := node.inputs[0]).op is not TRANSPOSE:
        return None
    name, axes = "Softmax" if node.op is SOFTMAX else "LogSoftmax", x.attrs["axes"]
    return call(name, x.inputs[0], axis=axes[-1]).transpose(axes)
