"""Weighted sums of neighbouring rows or columns, with any count of taps."""

from __future__ import annotations

import math
from collections.abc import Iterator

from xgraph.compiler.lower.primitives import Interpolate
from xgraph.ir.dims import ceil_divide
from xgraph.ir.dtypes import FLOAT32
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.fold import Fold, fold
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand


def interpolate(target: Target, primitive: Interpolate) -> Iterator[Dispatch]:
    x, axis, sizes = primitive.x, primitive.axis, primitive.output.shape
    shape = math.prod(sizes[:axis]), sizes[axis], ceil_divide(math.prod(sizes[axis + 1 :]), 4)

    def place(outer: Operand, position: Operand, chunk: Operand, valid: Operand = True) -> Place:
        return Place([(outer, axis), (position, 1), (chunk * 4, 3 - axis)], 4, valid)

    def accumulate(kernel: Kernel, total: Lanes, item: Operand, tap: Operand) -> Lanes:
        outer, result, chunk = kernel.split(item, shape)
        (start,) = kernel.read(primitive.starts, Place([(result, 1)]))
        (weight,) = kernel.read(primitive.weights, Place([(result, 1), (tap, 1)]))
        last = kernel.size(x.shape[axis] - 1)
        position = kernel.call("minimum_int", kernel.call("minimum_int", start, last) + tap, last)
        counts = kernel.call("holds", kernel.call("not_equal_float", weight, 0))
        lanes = kernel.read(x, place(outer, kernel.call("maximum_int", position, 0), chunk, counts))
        if x.dtype != FLOAT32:
            lanes = kernel.lanewise("cast_int_float", lanes)
        return kernel.lanewise("multiply_add_float", lanes, [weight] * 4, total)

    def finish(kernel: Kernel, item: Operand, total: Lanes) -> None:
        kernel.write(primitive.output, place(*kernel.split(item, shape)), total)

    taps = primitive.weights.shape[1]
    job = Fold("interpolate", "sum", FLOAT32, math.prod(shape), taps, accumulate, finish)
    return fold(target, job)
