"""Lets maps and attention write where a copy would take their results, such as a float16 cache."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from xgraph.compiler.lower.primitives import Attention, Map, Primitive
from xgraph.compiler.lower.view import View, coalesce
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32, FLOATS
from xgraph.vulkan.passes.dataflow import Dataflow, is_whole_temporary


def forward_copies(steps: Sequence[Primitive]) -> list[Primitive]:
    flow = Dataflow(steps)
    for copy in steps:
        if not isinstance(copy, Map) or not copy.formula.is_load:
            continue
        source, target = copy.formula.operands[0], copy.output
        if source.dtype != FLOAT32 or target.dtype not in FLOATS or not is_whole_temporary(source):
            continue
        writers = flow.in_order(flow.writers[source.buffer])
        moved = [_redirected(writer, source, target) for writer in writers]
        is_private = flow.readers[source.buffer] == [copy]
        # Earlier writes to the target could fall on what is still needed there.
        is_fresh = all(flow.in_order([copy, user])[0] is copy for user in flow.users(target.buffer))
        if writers and all(moved) and is_private and is_fresh:
            for writer, new in zip(writers, filter(None, moved), strict=True):
                flow.merge([writer], attrs.evolve(new, nodes=new.nodes + copy.nodes))
            flow.drop(copy)
    return flow.steps()


def _redirected(writer: Primitive, source: View, target: View) -> Primitive | None:
    """The same primitive, if strides can say where in the target each of its results belongs."""
    part = writer.output
    is_formula = isinstance(writer, Map) and not writer.formula.is_load
    if not (is_formula or isinstance(writer, Attention)):
        return None
    if not dims.is_static((part.offset, *part.shape, *part.strides, *source.shape)):
        return None
    source, target = coalesce([source, target])
    axes = list(zip(source.shape, source.strides, target.strides, strict=True))
    starts = [part.offset // stride % size for size, stride, _ in axes]
    offset = target.offset + sum(at * axis[2] for at, axis in zip(starts, axes, strict=True))
    strides: list[Dim] = []
    for count, step in zip(part.shape, part.strides, strict=True):
        if count == 1:
            strides.append(0)
            continue
        axis = next((i for i, (_, stride, _) in enumerate(axes) if stride <= step), None)
        if axis is None or step % axes[axis][1]:
            return None
        strides.append(step // axes[axis][1] * axes[axis][2])
        starts[axis] += (count - 1) * (step // axes[axis][1])
        if starts[axis] >= axes[axis][0]:
            return None
    output = View(target.buffer, target.dtype, offset, part.shape, tuple(strides))
    return attrs.evolve(writer, output=output) if output.has_dense_rows else None
