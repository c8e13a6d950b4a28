"""Lowers the nodes of custom ops. Those that are the outputs of one call share a primitive."""

from __future__ import annotations

from xgraph.compiler.lower.context import Context
from xgraph.compiler.lower.primitives import Custom
from xgraph.compiler.lower.view import View
from xgraph.custom.op import OUTPUT, CustomOp
from xgraph.value import Value


def lower_custom(context: Context, node: Value, op: CustomOp) -> View:
    # As numbers, 0.0 and -0.0 would compare equal.
    call = op, *map(id, node.inputs), *(repr(node.attrs[name]) for name in op.attributes)
    if spare := context.spare_outputs.pop((call, node.attrs[OUTPUT]), None):
        return View.dense(spare.buffer, node.dtype, node.dims)
    launch, own = op.launch(node.inputs, node.attrs), node.attrs[OUTPUT]
    outputs = [View.temporary(dtype, shape) for shape, dtype in launch.outputs]
    target = context.target(node)
    outputs[own] = target if _is_plain(target) else View.temporary(node.dtype, node.dims)
    context.spare_outputs |= {(call, i): view for i, view in enumerate(outputs) if i != own}
    inputs = [x if _is_plain(x) else context.densified(x) for x in map(context.view, node.inputs)]
    if any(view.size for view in outputs):
        context.primitives.append(
            Custom(outputs[0], tuple(outputs[1:]), tuple(inputs), op, launch, nodes=context.nodes)
        )
    return outputs[own]


def _is_plain(view: View) -> bool:
    return view.is_dense and view.offset == 0
