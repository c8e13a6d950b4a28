"""Moves transposes toward the outputs, where they meet their inverses and cancel.

An importer wraps each convolution of a channels-first model in two transposes. Every rule here
turns op(transpose(x)) into transpose(op(x)), so one pass leaves only those at the model's edges.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xgraph.compiler.rewrite.engine import Rule, Uses, rewrite
from xgraph.compiler.rewrite.fold import moves_elements, reshaped, transposed
from xgraph.compiler.rewrite.regrouping import axis_groups
from xgraph.graph import Graph
from xgraph.ir.node import INPUT, OPS, Ints, Op
from xgraph.ops.matrix import FULLY_CONNECTED, MATMUL
from xgraph.ops.reduction import REDUCTIONS
from xgraph.ops.shape import RESHAPE, TRANSPOSE, inverse
from xgraph.value import Value

_TO_CHANNELS_FIRST = (0, 3, 1, 2)


def sink_transposes(graph: Graph) -> Graph:
    # What a matrix product gives, and what is computed from that, is in the layout that the next
    # product needs.
    settled: set[Value] = set()

    def rule(node: Value, uses: Uses) -> Value | None:
        follows = any(x in settled and x.dims == node.dims for x in node.inputs)
        if node.op in (FULLY_CONNECTED, MATMUL) or (node.op.elementwise and follows):
            settled.add(node)
            return None
        if node.op is OPS["slice"] and node.inputs[0] in settled:
            settled.add(node)
        if not any(operand.op is TRANSPOSE for operand in node.inputs):
            return None
        if any(value.quant and not value.quant.per_tensor for value in (node, *node.inputs)):
            return None
        if node.op.elementwise:
            return _elementwise(node)
        if node.op is OPS["concatenate"]:
            return _concatenate(node)
        applies = node.op in _RULES and node.inputs[0].op is TRANSPOSE
        return _RULES[node.op](node, uses) if applies else None

    return rewrite(graph, rule)


def _before(value: Value, axes: Ints) -> Value:
    """What gives `value`, or broadcasts as it does, once transposed by `axes`."""
    if all(dim == 1 for dim in value.dims) and value.op is not TRANSPOSE:
        return value
    return transposed(value.expand_dims(range(len(axes) - value.ndim)), inverse(axes))


def _source(node: Value) -> tuple[Value, Ints]:
    """The first operand before its transpose, and the transpose's axes."""
    return node.inputs[0].inputs[0], node.inputs[0].attrs["axes"]


def _elementwise(node: Value) -> Value | None:
    # An operand that is broadcast is too small to decide the layout of the result.
    leaders = [
        operand
        for operand in node.inputs
        if operand.op is TRANSPOSE
        and (operand.owner is not None or node.owner is None)
        and [dim == 1 for dim in operand.dims] == [dim == 1 for dim in node.dims]
    ]
    if not leaders:
        return None
    axes = max(leaders, key=moves_elements).attrs["axes"]
    return node.with_inputs(*(_before(operand, axes) for operand in node.inputs)).transpose(axes)


def _concatenate(node: Value) -> Value | None:
    leaders = [operand for operand in node.inputs if operand.op is TRANSPOSE]
    axes = max(leaders, key=moves_elements).attrs["axes"]
    for operand in node.inputs:
        # An input image is transposed for its convolution anyway; a key-value cache is not.
        image = operand.op is INPUT and axes == _TO_CHANNELS_FIRST
        if not (operand.op is TRANSPOSE or operand.owner is None or image):
            return None
    operands = (transposed(operand, inverse(axes)) for operand in node.inputs)
    return node.with_inputs(*operands, axis=axes[node.attrs["axis"]]).transpose(axes)


def _per_axis(node: Value, uses: Uses) -> Value | None:
    """Ops whose attributes hold one item for each axis."""
    x, axes = _source(node)
    if node.ndim != x.ndim:
        return None
    changes = {name: tuple(items[i] for i in inverse(axes)) for name, items in node.attrs.items()}
    return node.with_inputs(x, *node.inputs[1:], **changes).transpose(axes)


def _reduction(node: Value, uses: Uses) -> Value:
    x, axes = _source(node)
    changes: dict[str, Any]
    if "axes" in node.attrs:
        reduced = tuple(sorted(axes[axis] for axis in node.attrs["axes"]))
        changes = {"axes": reduced}
    else:
        reduced = (axes[node.attrs["axis"]],)
        changes = {"axis": reduced[0]}
    kept = [axis for axis in axes if node.ndim == x.ndim or axis not in reduced]
    return node.with_inputs(x, **changes).transpose(_ranks(kept))


def _ranks(keys: Sequence[Any]) -> Ints:
    """Where each key stands once they are sorted."""
    return inverse(sorted(range(len(keys)), key=keys.__getitem__))


def _take(node: Value, uses: Uses) -> Value:
    x, axes = _source(node)
    axis, indices = node.attrs["axis"], node.inputs[1]
    keys = [(source, 0) for source in axes]
    keys[axis : axis + 1] = [(axes[axis], i) for i in range(indices.ndim)]
    return node.with_inputs(x, indices, axis=axes[axis]).transpose(_ranks(keys))


def _along_rows(node: Value, uses: Uses) -> Value | None:
    x, axes = _source(node)
    if axes[-1] != x.ndim - 1:
        return None
    return node.with_inputs(x, *node.inputs[1:]).transpose(axes)


def _reshape(node: Value, uses: Uses) -> Value | None:
    x, axes = _source(node)
    if not moves_elements(node.inputs[0]):
        return reshaped(x, node.dims)
    if 0 in x.dims or 0 in node.dims:
        return None
    groups = axis_groups(node.inputs[0].dims, node.dims)
    groups.sort(key=lambda group: min(axes[axis] for axis in group[0]))
    stored = [axes[axis] for old, _ in groups for axis in old]
    if stored != sorted(stored):
        # Axes that merge are not adjacent in memory, so elements must move, as in a channel
        # shuffle. Unless rows already end up whole, they move no further than the merge needs.
        if axes[-1] == x.ndim - 1:
            return None
        x = transposed(x, [axis for axis in range(x.ndim) if axis not in stored] + stored)
    order = [axis for _, new in groups for axis in new]
    for axis in range(node.ndim):
        if axis not in order:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return reshaped(x, tuple(node.dims[axis] for axis in order)).transpose(inverse(order))


_RULES: dict[Op, Rule] = {
    TRANSPOSE: lambda node, uses: transposed(node.inputs[0], node.attrs["axes"]),
    RESHAPE: _reshape,
    OPS["take"]: _take,
    **{OPS[name]: _per_axis for name in ("pad", "slice", "broadcast_to")},
    **{OPS[name]: _reduction for name in REDUCTIONS},
    **{OPS[name]: _along_rows for name in ("softmax", "log_softmax", "layer_norm", "rms_norm")},
}
