"""Chooses the kernels that compute each primitive."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from xgraph.compiler.lower import primitives
from xgraph.compiler.lower.primitives import Primitive, Product
from xgraph.compiler.lower.view import View
from xgraph.vulkan.dispatch import Dispatch, Shader, Target
from xgraph.vulkan.kernels.attention import attention
from xgraph.vulkan.kernels.attention_row import attention_row, takes_one_row
from xgraph.vulkan.kernels.boxes import roi_align, suppress
from xgraph.vulkan.kernels.custom import custom
from xgraph.vulkan.kernels.elementwise import Followed, elementwise
from xgraph.vulkan.kernels.excite import Excite, excite
from xgraph.vulkan.kernels.interpolate import interpolate
from xgraph.vulkan.kernels.lookup import gather, resample
from xgraph.vulkan.kernels.matvec import MatVec, matvec
from xgraph.vulkan.kernels.pool import pool
from xgraph.vulkan.kernels.product import product
from xgraph.vulkan.kernels.reduction import reduce
from xgraph.vulkan.kernels.rows import normalize, quantize_rows, ranged_buffers, round_blocks
from xgraph.vulkan.kernels.scatter import scatter
from xgraph.vulkan.kernels.sort import nonzero, sort
from xgraph.vulkan.kernels.weights import Packing
from xgraph.vulkan.shaders.kernel import OutOfWords

_KERNELS: dict[type[Primitive], Callable[[Target, Any], Iterator[Dispatch]]] = {
    primitives.Map: elementwise,
    primitives.Pool: pool,
    primitives.Attention: attention,
    primitives.Reduce: reduce,
    primitives.Normalize: normalize,
    primitives.QuantizeRows: quantize_rows,
    primitives.RoundBlocks: round_blocks,
    primitives.Sort: sort,
    primitives.Nonzero: nonzero,
    primitives.Suppress: suppress,
    primitives.RoiAlign: roi_align,
    primitives.Custom: custom,
    primitives.Gather: gather,
    primitives.Scatter: scatter,
    primitives.Interpolate: interpolate,
    primitives.Resample: resample,
}
#: Past this many, compiling more specialized shaders would cost more than they save.
_MANY_SHADERS = 128


def select_dispatches(
    target: Target, steps: Sequence[Primitive], pack_constant: Callable[[Packing], View]
) -> Iterator[list[Dispatch]]:
    """Those of each primitive, in an order that can run."""
    target = attrs.evolve(target, watched={buffer: [] for buffer in ranged_buffers(steps)})
    readers = collections.Counter(step.x for step in steps if isinstance(step, Product))
    shaders: set[Shader] = set()
    for step in steps:
        if len(shaders) > _MANY_SHADERS:
            target = attrs.evolve(target, shares_shaders=True)
        # Products of one tensor run side by side, so each has only a part of the device to fill.
        neighbours = readers[step.x] if isinstance(step, Product) else 1
        dispatches = _dispatches(attrs.evolve(target, neighbours=neighbours), step, pack_constant)
        shaders.update(dispatch.shader for dispatch in dispatches)
        for dispatch in dispatches:
            for buffer in dispatch.writes:
                target.watched.get(buffer, []).append(dispatch)
        yield dispatches


def _dispatches(
    target: Target, step: Primitive, pack_constant: Callable[[Packing], View]
) -> list[Dispatch]:
    if isinstance(step, Followed):
        target, step = attrs.evolve(target, writers={step.source.buffer: step.write}), step.first
    packs: list[Dispatch] = []

    def pack(packing: Packing) -> View:
        if packing.source.is_constant:
            return pack_constant(packing)
        view = packing.new_view("temporary")
        packs.append(packing.dispatch(target, view))
        return view

    try:
        if isinstance(step, Product):
            main = list(product(target, step, pack))
            return packs + main
        if isinstance(step, Excite):
            return list(excite(target, step, pack))
        if isinstance(step, MatVec):
            return list(matvec(target, step, pack))
        if isinstance(step, primitives.Attention) and takes_one_row(target, step):
            return list(attention_row(target, step))
        return list(_KERNELS[type(step)](target, step))
    except OutOfWords:
        assert target.most_pushed > 0
        fewer = attrs.evolve(target, most_pushed=max(target.most_pushed - 4, 0))
        return _dispatches(fewer, step, pack_constant)
