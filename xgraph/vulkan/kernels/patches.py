"""Small windows over images. A thread takes a patch of outputs, and loads each input once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from xgraph.compiler.guards import typical
from xgraph.compiler.lower.primitives import Conv, Pool
from xgraph.ir import dims
from xgraph.ir.dims import Shape, ceil_divide
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand

#: Every term is written out.
_MOST_TERMS = 64
#: For each core. A larger patch shares more loads, but its longer code repays only many outputs.
_FEW_OUTPUTS, _MANY_OUTPUTS = 2500, 20_000


class Patch(NamedTuple):
    rows: int
    columns: int
    channels: int


def choose_patch(target: Target, window: Pool | Conv, size: Shape, depth: int = 1) -> Patch | None:
    """For windows of this size, each of whose taps has `depth` terms."""
    terms = math.prod(size) * depth
    if not isinstance(terms, int) or not 1 < terms <= _MOST_TERMS:
        return None
    outputs = typical(window.output.size) // target.cores
    is_large = outputs >= _MANY_OUTPUTS
    compiles_slowly = target.info.kind == "cpu" and terms > 9 and not is_large
    if window.output.shape[2] == 1 or compiles_slowly:
        return None
    if outputs < _FEW_OUTPUTS:
        return Patch(1, 1, 2)
    overlaps = isinstance(window, Conv) and window.stride == window.dilation == (1, 1)
    return Patch(2, 4, 2) if is_large and overlaps and depth == 1 else Patch(1, 2, 2)


def each_patch(
    target: Target,
    name: str,
    window: Pool | Conv,
    size: Shape,
    patch: Patch,
    initial: float,
    add: Callable[[Kernel, Lanes, Place, int], Lanes],
    finish: Callable[[Kernel, Place, Lanes], None],
) -> Dispatch:
    """Calls `add(kernel, total, input, tap)` for each tap, then `finish(kernel, output, total)`.

    Both places have a coordinate for each axis. The last is the output's channel.
    """
    images, *extents = window.output.shape
    counts = [ceil_divide(*pair) for pair in zip(extents, patch, strict=True)]
    offsets = list(itertools.product(range(patch.rows), range(patch.columns)))
    taps = list(itertools.product(*(range(int(n)) for n in size)))

    def compute(kernel: Kernel, item: Operand) -> None:
        image, *cell = kernel.split(item, (images, *counts))
        *corner, channel = (index * step for index, step in zip(cell, patch, strict=True))

        def place(*along: tuple[Operand, Operand]) -> Place:
            pixel, inside = zip(*along, strict=True)
            at = [(index, 1) for index in (image, *pixel, channel)]
            return Place(at, patch.channels, kernel.all(*inside))

        def source(axis: int, ahead: int) -> tuple[Operand, Operand]:
            stride, padding = window.stride[axis], window.padding[axis]
            extent = window.x.shape[1 + axis]
            at = corner[axis] * stride - kernel.size(padding) + ahead
            last = (counts[axis] - 1) * patch[axis] * stride - padding + ahead
            is_sure = dims.never_negative(ahead - padding) and dims.is_below(last - extent, 0)
            return at, is_sure or kernel.below(at, extent)

        def reach(offset: tuple[int, ...], tap: tuple[int, ...]) -> list[int]:
            return [offset[i] * window.stride[i] + tap[i] * window.dilation[i] for i in (0, 1)]

        totals = dict.fromkeys(offsets, [initial] * patch.channels)
        # In the order of the inputs, few of those are needed at a time.
        for offset, tap in sorted(itertools.product(offsets, taps), key=lambda pair: reach(*pair)):
            at = place(*itertools.starmap(source, enumerate(reach(offset, tap))))
            totals[offset] = add(kernel, totals[offset], at, taps.index(tap))
        for offset, total in totals.items():
            pixel = [index + step for index, step in zip(corner, offset, strict=True)]
            inside = map(kernel.below, pixel, extents, patch)
            finish(kernel, place(*zip(pixel, inside, strict=True)), total)

    return each_item(target, name, images * math.prod(counts), compute)
