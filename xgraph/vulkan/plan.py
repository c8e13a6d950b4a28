"""From primitives to levels of dispatches."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from xgraph.compiler.lower import primitives
from xgraph.compiler.lower.arena import plan_arena
from xgraph.compiler.lower.primitives import Attention, Map, Pool, Primitive, Product
from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir.dtypes import FLOAT16, FLOAT32, FLOATS
from xgraph.runtime.backend import Step
from xgraph.vulkan.constants import Constants
from xgraph.vulkan.device import ALIGNMENT
from xgraph.vulkan.dispatch import PUSH_WORDS, Dispatch, Shader, Target
from xgraph.vulkan.kernel import OutOfWords
from xgraph.vulkan.kernels.attention import attention
from xgraph.vulkan.kernels.elementwise import elementwise
from xgraph.vulkan.kernels.lookup import gather, resample
from xgraph.vulkan.kernels.pool import pool
from xgraph.vulkan.kernels.product import product
from xgraph.vulkan.kernels.reduction import reduce
from xgraph.vulkan.kernels.rows import normalize, quantize_rows, ranged_buffers
from xgraph.vulkan.kernels.weights import Packing

_KERNELS: dict[type[Primitive], Callable[[Target, Any], Iterator[Dispatch]]] = {
    Map: elementwise,
    Pool: pool,
    Attention: attention,
    primitives.Reduce: reduce,
    primitives.Normalize: normalize,
    primitives.QuantizeRows: quantize_rows,
    primitives.Gather: gather,
    primitives.Resample: resample,
}
_NARROWED: dict[type[Primitive], tuple[str, ...]] = {
    primitives.Conv: ("x", "weights"),
    primitives.MatMul: ("x", "weights"),
    Attention: ("x", "key", "value"),
    Pool: ("x",),
}
#: Past this many, compiling more specialized shaders would cost more than they save.
_MANY_SHADERS = 128


class Plan:
    """The dispatches of a level depend only on earlier levels, and so run together."""

    def __init__(self, target: Target, steps: Sequence[Primitive], constants: Constants) -> None:
        steps = _without_widening(target, steps)
        if target.half:
            _narrow_temporaries(target, steps)
        target.watched = {buffer: [] for buffer in ranged_buffers(steps)}
        self.steps = list(zip(steps, _each_dispatches(target, steps, constants), strict=True))
        self.levels: list[list[Dispatch]] = []
        # Several dispatches may write a buffer, but never the same elements.
        ready: dict[Buffer, int] = collections.defaultdict(int)
        for _, dispatches in self.steps:
            for dispatch in dispatches:
                level = max((ready[buffer] for buffer in dispatch.reads), default=0)
                if level == len(self.levels):
                    self.levels.append([])
                self.levels[level].append(dispatch)
                for buffer in dispatch.writes:
                    ready[buffer] = max(ready[buffer], level + 1)
        used = [[buffer for d in level for _, buffer in d.pointers] for level in self.levels]
        self.buffers = dict.fromkeys(buffer for level in used for buffer in level)
        self.offsets, self.arena_size = plan_arena(used, ALIGNMENT)

    def describe(self) -> list[Step]:
        return [
            Step.of(" + ".join(d.name for d in dispatches), [step], _arithmetic(dispatches))
            for step, dispatches in self.steps
        ]


def _arithmetic(dispatches: Sequence[Dispatch]) -> str:
    return next((d.arithmetic for d in dispatches if d.arithmetic != "float32"), "float32")


def _each_dispatches(
    target: Target, steps: Sequence[Primitive], constants: Constants
) -> Iterator[list[Dispatch]]:
    readers = collections.Counter(step.x for step in steps if isinstance(step, Product))
    shaders: set[Shader] = set()
    for step in steps:
        if len(shaders) > _MANY_SHADERS:
            target = attrs.evolve(target, pushed_sizes=PUSH_WORDS, pushes_numbers=True)
        # Products of one tensor run side by side, so each has only a part of the device to fill.
        neighbours = readers[step.x] if isinstance(step, Product) else 1
        dispatches = _dispatches(attrs.evolve(target, neighbours=neighbours), step, constants)
        shaders.update(dispatch.shader for dispatch in dispatches)
        for dispatch in dispatches:
            for buffer in dispatch.writes:
                target.watched.get(buffer, []).append(dispatch)
        yield dispatches


def _dispatches(target: Target, step: Primitive, constants: Constants) -> list[Dispatch]:
    packs: list[Dispatch] = []

    def pack(packing: Packing) -> View:
        if packing.source.is_constant:
            return constants.packed(packing)
        view = packing.new_view("temporary")
        packs.append(packing.dispatch(target, view))
        return view

    try:
        if isinstance(step, Product):
            main = list(product(target, step, pack))
            return packs + main
        return list(_KERNELS[type(step)](target, step))
    except OutOfWords:
        assert target.pushed_sizes
        fewer = attrs.evolve(target, pushed_sizes=max(target.pushed_sizes - 4, 0))
        return _dispatches(fewer, step, constants)


def _without_widening(target: Target, steps: Sequence[Primitive]) -> list[Primitive]:
    """Kernels read any dtype, so a narrow float tensor can stand in for its float32 copy."""
    kept: list[Primitive] = []
    for step in steps:
        if isinstance(step, Map) and step.formula.is_load:
            source, copy = step.formula.operands[0], step.output
            if (
                (copy.buffer.kind, copy.dtype) == ("temporary", FLOAT32)
                and source.dtype in FLOATS - {FLOAT32}
                and copy.size * 4 == copy.buffer.size
                and copy.is_dense
                and source.is_dense
            ):
                target.stand_ins[copy.buffer] = source
                continue
        kept.append(step)
    return kept


def _narrow_temporaries(target: Target, steps: Sequence[Primitive]) -> None:
    """Stores as float16 what is multiplied or pooled. The rest keeps float32's range."""
    for step in steps:
        for view in [getattr(step, name) for name in _NARROWED.get(type(step), ())]:
            buffer = view.buffer
            if (buffer.kind, view.dtype) == ("temporary", FLOAT32):
                target.stand_ins.setdefault(buffer, View.temporary(FLOAT16, (buffer.size // 4,)))
