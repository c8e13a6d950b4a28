"""Lets a norm or an attention compute the map that follows it, such as a quantization."""

from __future__ import annotations

from collections.abc import Sequence

from xgraph.compiler.lower.primitives import Attention, Map, Normalize, Primitive, Product
from xgraph.compiler.lower.view import View
from xgraph.ir.dtypes import FLOAT16, FLOAT32, INT8, UINT8
from xgraph.vulkan.dispatch import Target
from xgraph.vulkan.kernels.elementwise import Followed
from xgraph.vulkan.kernels.rows import ranged_buffers
from xgraph.vulkan.passes.dataflow import Dataflow, is_whole_temporary

#: Each needs room for its address.
_MOST_OPERANDS = 4


def attach_followers(steps: Sequence[Primitive], target: Target) -> list[Primitive]:
    # A kernel reports the extremes of one buffer only.
    flow, ranged = Dataflow(steps), set(ranged_buffers(steps))
    for step in steps:
        if not isinstance(step, Map) or len(step.formula.operands) > _MOST_OPERANDS:
            continue
        sources = {view for view in step.formula.operands if not view.is_constant}
        if len(sources) != 1 or flow.writers[step.output.buffer] != [step]:
            continue
        (source,) = sources
        match flow.writers[source.buffer]:
            case [Normalize() | Attention() as first] if (
                is_whole_temporary(source)
                and step.output.buffer.kind == "temporary"
                and first.output.size == source.size
                and source.buffer not in ranged
            ):
                flow.drop(step)
                is_read = bool(flow.readers[source.buffer])
                if target.half and is_read and _is_residual(flow, step, source):
                    narrow = View.temporary(FLOAT16, (source.size,))
                    target.stand_ins.setdefault(source.buffer, narrow)
                nodes = first.nodes + step.nodes
                flow.merge(
                    [first], Followed(step.output, first, step, source, is_read, nodes=nodes)
                )
    return flow.steps()


def _is_residual(flow: Dataflow, follower: Map, source: View) -> bool:
    """Whether it only goes to products: quantized by the follower, and as it is to epilogues."""
    readers = flow.readers[follower.output.buffer] + flow.readers[source.buffer]
    quantizes = source.dtype == FLOAT32 and follower.output.dtype in (INT8, UINT8)
    return quantizes and all(isinstance(reader, Product) for reader in readers)
