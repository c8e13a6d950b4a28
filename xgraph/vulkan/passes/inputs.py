"""Finds the float32 inputs that are rounded before any use.

The host rounds those as it copies them, so that a half or a quarter of their bytes cross the bus.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import attrs

from xgraph.compiler.lower.formula import copy_of
from xgraph.compiler.lower.primitives import Conv, Map, Primitive
from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir.dtypes import FLOAT16, FLOAT32, INT8, UINT8
from xgraph.vulkan.dispatch import Narrow, Target

#: An input that is on the device already takes a pass of its own, which must be cheap beside the
#: convolution.
_MOST_CHANNELS = 4


def round_inputs(steps: Sequence[Primitive], target: Target) -> list[Primitive]:
    """Also gives the target the inputs' stand-ins, and how each is rounded."""
    wanted: dict[Buffer, set[Narrow | None]] = collections.defaultdict(set)
    for step in steps:
        for view in step.reads():
            if view.buffer.kind == "input":
                wanted[view.buffer].add(_first_rounding(step, view, target))
    for buffer, (narrow, *others) in wanted.items():
        if narrow and not others:
            count = buffer.size // FLOAT32.itemsize
            stored = Buffer("input", count * narrow.dtype.itemsize, buffer.index)
            target.stand_ins[buffer] = View.dense(stored, narrow.dtype, (count,))
            target.rounded_inputs[buffer.index] = narrow

    def rest_of(step: Primitive) -> Primitive:
        if isinstance(step, Map) and len(step.formula.operands) == 1:
            (x,) = step.formula.operands
            if x.buffer.kind == "input" and x.buffer in target.stand_ins:
                return attrs.evolve(step, formula=copy_of(target.stored(x)))
        return step

    return list(map(rest_of, steps))


def _first_rounding(step: Primitive, x: View, target: Target) -> Narrow | None:
    if x.dtype != FLOAT32 or x.size * FLOAT32.itemsize != x.buffer.size:
        return None
    if isinstance(step, Conv) and target.half:
        is_image = step.x is x and x.shape[-1] in range(_MOST_CHANNELS + 1)
        return Narrow(FLOAT16) if is_image and step.reads().count(x) == 1 else None
    if not isinstance(step, Map) or step.output.buffer.kind != "temporary":
        return None
    dtype, (_, *rest) = target.stored(step.output).dtype, step.formula.instructions
    if dtype == FLOAT16 and not rest:
        return Narrow(FLOAT16)
    if dtype in (INT8, UINT8) and [instruction.op for instruction in rest] == ["quantize"]:
        return Narrow(dtype, rest[0].value)
    return None
