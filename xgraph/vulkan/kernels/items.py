"""Dispatches of map.glsl, in which each thread works on its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import attrs

from xgraph.compiler.guards import example
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape, ceil_divide
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.shaders.kernel import Kernel
from xgraph.vulkan.shaders.linker import Operand

#: Threads that go down a column before they move along a row, when a kernel transposes.
BAND_ROWS = 8


def each_item(
    target: Target, name: str, count: Dim, compute: Callable[[Kernel, Operand], None]
) -> Dispatch:
    threads = target.threads(256 if example(count) > 512 * target.cores else 128)
    kernel = Kernel(target, "map", threads)
    kernel.define("item_count", lambda: kernel.size(count))
    kernel.define("compute", lambda item: compute(kernel, item))
    return kernel.dispatch(name, ceil_divide(count, threads))


def in_batches(target: Target, count: Dim, most: Dim) -> Iterator[tuple[Target, Dim, Dim]]:
    """The target, start and size of each dispatch of a loop that is too long for one.

    Drivers end a shader that runs for long, and lavapipe ends its loops after 65,535 turns in all.
    """
    # Doubling lets one program serve a wide range of counts. The last batches may be empty.
    needed = ceil_divide(count, most)
    batches = needed if isinstance(needed, int) else 1
    while needed > batches:
        batches *= 2
    if batches == 1:
        yield target, 0, count
        return
    for start in (batch * most for batch in range(batches)):
        size = dims.minimum(dims.maximum(count - start, 0), most)
        yield attrs.evolve(target, shares_shaders=True), start, size


def each_crosswise(
    target: Target,
    name: str,
    sizes: Shape,
    compute: Callable[[Kernel, Operand, Operand, Operand, Operand], None],
) -> Dispatch:
    """Calls `compute(kernel, outer, row, column, valid)` in an order that suits a transposition."""
    outer, rows, columns = sizes
    shape = outer, ceil_divide(rows, BAND_ROWS), columns

    def locate(kernel: Kernel, item: Operand) -> None:
        first, band, column = kernel.split(item // BAND_ROWS, shape)
        row = band * BAND_ROWS + item % BAND_ROWS
        compute(kernel, first, row, column, kernel.below(row, rows, BAND_ROWS))

    return each_item(target, name, math.prod(shape) * BAND_ROWS, locate)
