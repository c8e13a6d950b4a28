"""What importers run on the graph that they have translated op by op."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from xgraph.compiler.rewrite.causal import causal_mask
from xgraph.compiler.rewrite.engine import Uses, rewrite
from xgraph.compiler.rewrite.epilogues import toward_products
from xgraph.compiler.rewrite.fold import fold_node_but_weights, reshaped, scalar
from xgraph.compiler.rewrite.integer_ops import use_integer_ops
from xgraph.compiler.rewrite.lineage import Lineage
from xgraph.compiler.rewrite.patterns import recognize_patterns
from xgraph.compiler.rewrite.regrouping import as_one_transpose
from xgraph.compiler.rewrite.transposes import sink_transposes
from xgraph.compiler.specialize import specialize
from xgraph.graph import Graph
from xgraph.ir import dims, dtypes
from xgraph.ir.dtypes import DType
from xgraph.names import rearranged
from xgraph.ops.matrix import ATTENTION, FULLY_CONNECTED, MATMUL
from xgraph.ops.normalization import SOFTMAX
from xgraph.ops.shape import BROADCAST, RESHAPE, TRANSPOSE, inverse
from xgraph.value import Value

#: Constants of up to this many elements are compared by content.
_COMPARED = 16
#: Reordering weights copies them, which for more elements than this costs more than it saves.
_REORDERED = 1 << 22


def simplify(graph: Graph, stored: Collection[DType] = (), lineage: Lineage | None = None) -> Graph:
    """The same function with fewer, larger ops, and channels-last images throughout.

    Patterns allow for the rounding of the model's scalars. `stored` holds the dtypes of any that
    the importer has already widened. `lineage` is that of the model, if the importer kept it.
    """
    lineage = lineage or Lineage.of(graph)
    scalars = (value for value in graph.values if scalar(value) is not None)
    stored = {*stored, *(value.dtype for value in scalars if value.dtype in dtypes.FLOATS)}
    graph = merge_duplicates(rewrite(graph, _prepare))
    graph = merge_duplicates(rewrite(sink_transposes(graph), _prepare))
    graph = recognize_patterns(use_integer_ops(graph), stored)
    return lineage.settled(merge_duplicates(rewrite(graph, _finish)))


def merge_duplicates(graph: Graph) -> Graph:
    """Computes once what several nodes compute alike."""
    first: dict[Any, Value] = {}

    def identity(value: Value) -> Any:
        if value.data is None or value.data.size > _COMPARED:
            return id(value)
        return value.dtype, value.dims, value.quant, value.data.tobytes()

    def rule(node: Value, uses: Uses) -> Value:
        # As numbers, 0.0 and -0.0 would compare equal.
        settings = sorted((k, v.hex() if type(v) is float else v) for k, v in node.attrs.items())
        key = node.op, node.quant, *settings, *map(identity, node.inputs)
        return node if node.op.is_opaque else first.setdefault(key, node)

    graph = rewrite(graph, rule)
    names: dict[Value, str] = {}
    same = {name: names.setdefault(x.inputs[0], name) for name, x in graph.found_sizes.items()}
    if len(names) == len(same):
        return graph
    # Once these are one size, more nodes are alike.
    same |= {name: name for name in graph.dynamic_dims}
    return merge_duplicates(specialize(graph, {x: dims.named(y) for x, y in same.items()}))


def _prepare(node: Value, uses: Uses) -> Value | None:
    if node.op.elementwise and any(operand.op is BROADCAST for operand in node.inputs):
        return _defer_broadcast(node)
    if node.op is RESHAPE and (product := _unmerge_batch(node, uses)) is not None:
        return product
    # A transpose that only moves axes of size 1 still tells the layout of what follows it.
    if node.op is TRANSPOSE and node.owner is not None:
        return None
    return fold_node_but_weights(node, uses)


def _finish(node: Value, uses: Uses) -> Value | None:
    if node.op is ATTENTION and (causal := causal_mask(node, uses)) is not None:
        return causal
    if node.op is FULLY_CONNECTED and (reordered := _flatten_in_place(node)) is not None:
        return reordered
    if node.op is RESHAPE and (direct := _keep_leading_axes(node, uses)) is not None:
        return direct
    if node.op.elementwise and (earlier := toward_products(node, uses)) is not None:
        return earlier
    if node.op in (RESHAPE, TRANSPOSE) and (moved := as_one_transpose(node, uses)) is not None:
        return moved
    return fold_node_but_weights(node, uses)


def _defer_broadcast(node: Value) -> Value | None:
    """Computes before repeating, which keeps an attention mask small."""
    if node.quant and not node.quant.per_tensor:
        return None
    operands = (x.inputs[0] if x.op is BROADCAST else x for x in node.inputs)
    return node.with_inputs(*operands).broadcast_to(node.dims)


def _unmerge_batch(node: Value, uses: Uses) -> Value | None:
    """Drops the reshapes around a matrix product that was exported for one batch axis only."""
    product = node.inputs[0]
    if product.op is not MATMUL or uses(product) > 1 or node.dims[-2:] != product.dims[-2:]:
        return None
    if node.ndim <= product.ndim or any(x.dims[:-2] != product.dims[:-2] for x in product.inputs):
        return None
    if any(x.quant and not x.quant.per_tensor for x in product.inputs):
        return None

    def unmerged(x: Value) -> Value:
        shape = node.dims[:-2] + x.dims[-2:]
        if x.op is SOFTMAX and x.inputs[0].op is RESHAPE and uses(x) == 1:
            return x.with_inputs(reshaped(x.inputs[0], shape))
        return reshaped(x, shape)

    return product.with_inputs(*map(unmerged, product.inputs))


def _flatten_in_place(node: Value) -> Value | None:
    """Reorders a classifier's weights, rather than the image that it flattens."""
    flat, weights, *bias = node.inputs
    if flat.op is not RESHAPE or flat.inputs[0].op is not TRANSPOSE or weights.data is None:
        return None
    image = flat.inputs[0]
    axes, sizes = image.attrs["axes"], image.dims[1:]
    if (
        axes[0] != 0
        or not dims.is_static(sizes)
        or math.prod(map(int, sizes)) != weights.dims[1]
        or not 0 < weights.data.size <= _REORDERED
        or (weights.quant and (weights.quant.block or weights.quant.axis))
    ):
        return None
    columns = weights.data.reshape(-1, *map(int, sizes)).transpose(inverse(axes))
    reordered = Value.new_constant(columns.reshape(weights.data.shape), weights.quant)
    undoing = ("reshape", columns.shape), ("transpose", axes), ("reshape", weights.dims)
    rearranged(reordered, weights, undoing)
    return node.with_inputs(flat.with_inputs(image.inputs[0]), reordered, *bias)


def _keep_leading_axes(node: Value, uses: Uses) -> Value | None:
    """Drops the reshapes around a layer that was exported for matrices only."""
    layer = node.inputs[0]
    if layer.op is not FULLY_CONNECTED or uses(layer) > 1 or layer.inputs[0].op is not RESHAPE:
        return None
    flat, *parameters = layer.inputs
    x = flat.inputs[0]
    if x.dims != (*node.dims[:-1], flat.dims[-1]) or node.dims[-1:] != layer.dims[-1:]:
        return None
    return layer.with_inputs(x, *parameters)
