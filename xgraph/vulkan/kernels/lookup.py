"""Kernels that read their input at places that another tensor names."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from xgraph.compiler.lower.primitives import Gather, Resample
from xgraph.compiler.lower.view import Buffer, View, at_least_rank, coalesce
from xgraph.ir.dtypes import INT32
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.encoding import KINDS
from xgraph.vulkan.kernel import Kernel, Place
from xgraph.vulkan.kernels.elementwise import as_bits
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.linker import Lanes, Operand

#: One int32 in host memory, which a kernel sets when an index is out of range.
STATUS = View.dense(Buffer("output", 4, -1), INT32, (1,))


def gather(target: Target, primitive: Gather) -> Iterator[Dispatch]:
    data = as_bits(target, [primitive.output, primitive.x])
    output, x, indices = (at_least_rank(v, 1) for v in coalesce([*data, primitive.indices]))
    takes_rows = indices.strides[-1] == 0 and output.shape[-1] % 4 == primitive.stride % 4 == 0
    lanes = 4 if takes_rows else 1

    def compute(kernel: Kernel, item: Operand) -> None:
        place = Place([(item * lanes, len(output.shape))], lanes)
        index = kernel.read(indices, place._replace(lanes=1))[0]
        position = kernel.call(
            f"wrapped_{KINDS[indices.dtype]}", index, kernel.size(primitive.limit)
        )
        inside = kernel.below(position, primitive.limit)
        shift = kernel.select(inside, position, 0) * kernel.size(primitive.stride)
        kernel.write(output, place, kernel.read(x, place, shift))
        kernel.write(STATUS, Place([(0, 1)], 1, kernel.call("fails", inside)), [1])

    yield each_item(target, "gather", output.size // lanes, compute)


def resample(target: Target, primitive: Resample) -> Iterator[Dispatch]:
    *pixels, channels = primitive.output.shape
    shape = (*pixels, -(-channels // 4))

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
