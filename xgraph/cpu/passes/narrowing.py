"""Stores a tensor as bfloat16 when the products that read it would round it to that anyway."""

from __future__ import annotations

import attrs

from xgraph.compiler.lower.primitives import Map, Primitive
from xgraph.compiler.lower.view import Buffer, View
from xgraph.cpu.primitives import CpuProduct
from xgraph.ir.dtypes import BFLOAT16, FLOAT32


def narrow_activations(primitives: list[Primitive]) -> list[Primitive]:
    """Products' epilogues, such as a residual's addition, then read the rounded tensor too."""
    wanted: set[Buffer] = set()
    barred: set[Buffer] = set()
    for primitive in primitives:
        others = primitive.reads() + primitive.writes()
        free = [primitive.output] if _writes_narrow(primitive) else []
        if isinstance(primitive, CpuProduct):
            free += primitive.epilogue.operands
            # An odd count of channels is padded as it is converted.
            if primitive.arithmetic == "bfloat16" and primitive.weights.shape[-1] % 2 == 0:
                wanted.add(primitive.x.buffer)
                free.append(primitive.x)
        for view in free:
            if view.dtype == FLOAT32:
                others.remove(view)
        barred.update(view.buffer for view in others)
    halves = {b: Buffer(b.kind, b.size // 2) for b in wanted - barred if b.kind == "temporary"}

    def narrowed(view: View) -> View:
        half = halves.get(view.buffer)
        return view if half is None else view._replace(buffer=half, dtype=BFLOAT16)

    def rewritten(primitive: Primitive) -> Primitive:
        output = narrowed(primitive.output)
        if not isinstance(primitive, CpuProduct):
            return attrs.evolve(primitive, output=output)
        x, epilogue = narrowed(primitive.x), primitive.epilogue.with_views(narrowed)
        return attrs.evolve(primitive, output=output, x=x, epilogue=epilogue)

    return [rewritten(primitive) for primitive in primitives]


def _writes_narrow(primitive: Primitive) -> bool:
    """A copy of float32 has faster kernels than a conversion."""
    if isinstance(primitive, Map):
        return not primitive.formula.is_load
    return isinstance(primitive, CpuProduct)
