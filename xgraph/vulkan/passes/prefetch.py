"""Reads each small product's weights into the GPU's cache while the product before it runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from xgraph.compiler.guards import typical
from xgraph.compiler.lower.primitives import Primitive
from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir.dims import ceil_divide
from xgraph.ir.dtypes import INT32
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Operand

#: Weights of these sizes are worth a dispatch, and do not push each other out of the cache.
_LEAST_BYTES, _MOST_BYTES = 1 << 19, 1 << 23
#: If all of them take less, they are still there from the last run.
_CACHED_BYTES = 1 << 26
#: With more operations for each byte of weights, a product has time to wait for memory.
_MOST_OPERATIONS = 512
#: A load brings in this many words. Each thread makes several.
_SECTOR_WORDS, _LOADS = 8, 8


def add_prefetches(
    target: Target, steps: Sequence[tuple[Primitive, list[Dispatch]]], levels: list[list[Dispatch]]
) -> Iterator[tuple[Dispatch, Dispatch]]:
    """Adds dispatches to the levels, and yields each with the product that it serves."""
    weights = {
        dispatch: buffer
        for primitive, dispatches in steps
        for dispatch in dispatches
        if dispatch.name.startswith("gemm") and dispatch.shader.whole_subgroups
        for buffer in dispatch.buffers
        if buffer.kind == "constant" and _LEAST_BYTES <= buffer.size <= _MOST_BYTES
        if typical(primitive.flops) <= _MOST_OPERATIONS * buffer.size
    }
    if sum(buffer.size for buffer in set(weights.values())) < _CACHED_BYTES:
        return
    target = attrs.evolve(target, shares_shaders=True)
    busy = [level for level in levels if any(dispatch in weights for dispatch in level)]
    for before, level in zip(busy, [list(level) for level in busy[1:]], strict=False):
        for product in filter(weights.__contains__, level):
            before.append(_prefetch(target, weights[product]))
            yield before[-1], product


def _prefetch(target: Target, buffer: Buffer) -> Dispatch:
    count = ceil_divide(buffer.size // 4, _SECTOR_WORDS * _LOADS)
    words = View.dense(buffer, INT32, (buffer.size // 4,))

    def compute(kernel: Kernel, item: Operand) -> None:
        places = [(item + kernel.size(count) * i) * _SECTOR_WORDS for i in range(_LOADS)]
        loaded = [
            kernel.read(words, Place([(at, 1)], 1, kernel.below(at, words.size))) for at in places
        ]
        # The compiler must keep loads that a store may need. This one never happens.
        zero = kernel.call("encode_float32", kernel.number(0.0))
        total = kernel.call("bitwise_and_int", sum(x for (x,) in loaded), zero)
        kernel.write(
            View.temporary(INT32, (1,)), Place([(0, 1)], 1, kernel.call("holds", total)), [total]
        )

    return each_item(target, "prefetch", count, compute)
