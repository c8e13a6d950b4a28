"""From a widened graph to a list of primitives."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from xgraph.compiler.lower import fuse
from xgraph.compiler.lower.context import Context
from xgraph.compiler.lower.custom import lower_custom
from xgraph.compiler.lower.formula import FormulaWriter
from xgraph.compiler.lower.fourier import transform_rules
from xgraph.compiler.lower.narrow_weights import BlockSize
from xgraph.compiler.lower.overwrites import hoist_readers, last_reads
from xgraph.compiler.lower.primitives import Map, Primitive
from xgraph.compiler.lower.products import lower_product, start_epilogue
from xgraph.compiler.lower.rules import RULES
from xgraph.compiler.lower.view import Buffer, View
from xgraph.compiler.rewrite.engine import Rule, rewrite
from xgraph.custom.op import definition
from xgraph.graph import Graph
from xgraph.ir.dims import Dim
from xgraph.ir.node import Op
from xgraph.ops.quantization import dynamic_block
from xgraph.value import Value


def lower(
    graph: Graph,
    optimize: bool = True,
    block_size: BlockSize | None = None,
    rounds_blocks: bool = False,
    transforms: Callable[[Dim], bool] = lambda length: False,
    expansions: Mapping[Op, Rule] | None = None,
) -> list[Primitive]:
    """Primitives in an order that can run. Several may each write a part of one buffer.

    Without `optimize`, every node has primitives and a buffer of its own. A back end that
    multiplies dynamically quantized rows by weights in blocks says which with `block_size`. One
    that implements `Fourier` says for which lengths with `transforms`. Its own `expansions`
    spell out some ops as others first.
    """
    graph, origins = _expanded(graph, {**transform_rules(transforms), **(expansions or {})})
    views = {}
    for index, port in enumerate(graph.inputs):
        shape = port.value.dims
        buffer = Buffer("input", math.prod(shape) * port.dtype.itemsize, index)
        views[port.value] = View.dense(buffer, port.dtype, shape)
    outputs = fuse.output_views(graph)
    graph = hoist_readers(graph)
    groups, (last, saved) = fuse.group_nodes(graph, optimize), last_reads(graph)
    places = fuse.place(graph, outputs, last) if optimize else {}
    context = Context(views, outputs, places, block_size)
    for node in groups:
        if node.op.is_product and dynamic_block(node.inputs[0]):
            context.block_readers.setdefault(node.inputs[0], []).append(node)
    context.rounds_blocks = rounds_blocks
    for node in graph.nodes:
        group = groups.get(node)
        if group is None:
            context.nodes = (node,)
            custom = definition(node.op)
            view = (
                lower_custom(context, node, custom)
                if custom
                else RULES[node.op.name](context, node)
            )
            views[node] = context.densified(view) if node in saved else view
        elif not group.nodes or node is group.nodes[0]:
            views[node] = context.target(node)
            _lower_group(context, group, views[node])
    for port, output in zip(graph.outputs, outputs, strict=True):
        context.nodes = (port.value,)
        context.copy(context.view(port.value), output)
    for primitive in context.primitives if origins else ():
        primitive.nodes = tuple(dict.fromkeys(origins[node] for node in primitive.nodes))
    return context.primitives


def _expanded(graph: Graph, rules: Mapping[Op, Rule]) -> tuple[Graph, dict[Value, Value]]:
    """The rewritten graph, and the old node that each new one helps to compute."""
    if not any(node.op in rules for node in graph.nodes):
        return graph, {}
    origins = {value: value for value in graph.values}
    graph = rewrite(graph, rules, origins)
    for node in reversed(graph.values):
        for operand in node.inputs:
            origins.setdefault(operand, origins[node])
    return graph, origins


def _lower_group(context: Context, group: fuse.Group, output: View) -> None:
    product, members = group.product, group.nodes[::-1]
    context.nodes = tuple(members if product is None else [product, *members])
    writer = FormulaWriter(output.shape, context.view)
    if product is not None:
        start_epilogue(writer, product)
    for member in members:
        writer.add(member)
    formula = writer.finish(context.nodes[-1])
    if product is None:
        context.emit(Map(output, formula))
    elif output.size:
        lower_product(context, product, formula, output)
