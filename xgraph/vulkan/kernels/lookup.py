"""Kernels that read their input at places that another tensor names."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from xgraph.compiler.lower.primitives import Gather, Resample
from xgraph.compiler.lower.view import View, at_least_rank, coalesce
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.vulkan.dispatch import STATUS, Dispatch, Target
from xgraph.vulkan.kernels.elementwise import as_bits
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import KINDS


def checked_index(
    kernel: Kernel, indices: View, place: Place, limit: Dim, notes: bool = True
) -> Operand:
    """The index, from 0 on. One out of range counts as 0, and with `notes` it fails the run."""
    index = kernel.read(indices, place)[0]
    position = kernel.call(f"wrapped_{KINDS[indices.dtype]}", index, kernel.size(limit))
    inside = kernel.below(position, limit)
    if notes:
        kernel.write(STATUS, Place([(0, 1)], 1, kernel.call("fails", inside)), [1])
    return kernel.select(inside, position, 0)


def gather(target: Target, primitive: Gather) -> Iterator[Dispatch]:
    data = as_bits(target, [primitive.output, primitive.x])
    output, x, indices = (at_least_rank(v, 1) for v in coalesce([*data, primitive.indices]))
    takes_rows = indices.strides[-1] == 0 and output.shape[-1] % 4 == primitive.stride % 4 == 0
    lanes = 4 if takes_rows else 1

    def compute(kernel: Kernel, item: Operand) -> None:
        place = Place([(item * lanes, len(output.shape))], lanes)
        index = checked_index(kernel, indices, place._replace(lanes=1), primitive.limit)
        kernel.write(output, place, kernel.read(x, place, index * kernel.size(primitive.stride)))

    yield each_item(target, "gather", output.size // lanes, compute)


def resample(target: Target, primitive: Resample) -> Iterator[Dispatch]:
    *pixels, channels = primitive.output.shape
    shape = (*pixels, ceil_divide(channels, 4))

    def compute(kernel: Kernel, item: Operand) -> None:
        image, row, column, chunk = kernel.split(item, shape)

        def place(y: Operand, x: Operand) -> Place:
            return Place([(image, 1), (y, 1), (x, 1), (chunk * 4, 1)], 4)

        def blend(
            starts: View, weights: View, at: Operand, sample: Callable[[Operand], Lanes]
        ) -> Lanes:
            start, weight = (kernel.read(table, Place([(at, 1)]))[0] for table in (starts, weights))
            ends = sample(start), sample(start + kernel.call("not_equal_float", weight, 0))
            return [kernel.call("interpolate", *pair, weight) for pair in zip(*ends, strict=True)]

        def along_rows(x: Operand) -> Lanes:
            tables = primitive.rows, primitive.row_weights
            return blend(*tables, row, lambda y: kernel.read(primitive.x, place(y, x)))

        lanes = blend(primitive.columns, primitive.column_weights, column, along_rows)
        kernel.write(primitive.output, place(row, column), lanes)

    yield each_item(target, "resample", math.prod(shape), compute)
