"""Windows over images, and pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator

from xgraph.compiler.lower.primitives import Conv, Pool
from xgraph.ir import dims
from xgraph.ir.dims import Shape, ceil_divide
from xgraph.ir.dtypes import FLOAT32, WIDE, integer_range
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.fold import COMBINE, Fold, fold, identity_of
from xgraph.vulkan.kernels.patches import choose_patch, each_patch
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import KINDS


def window_pixel(
    kernel: Kernel, window: Pool | Conv, size: Shape, output: Lanes, tap: Operand
) -> tuple[list[tuple[Operand, int]], Operand]:
    """The input's row and column under a tap of an output's window, and whether they exist."""
    pixel, inside = [], True
    for axis, step in enumerate([tap // size[1], tap % size[1]]):
        stride, dilation, padding = window.stride[axis], window.dilation[axis], window.padding[axis]
        at = output[axis] * stride - kernel.size(padding) + step * dilation
        pixel.append((at, 1))
        extent, last = window.x.shape[1 + axis], window.output.shape[1 + axis] - 1
        if padding or not dims.is_below(last * stride + (size[axis] - 1) * dilation - extent, 0):
            inside = kernel.all(inside, kernel.below(at, extent))
    return pixel, inside


def pool(target: Target, primitive: Pool) -> Iterator[Dispatch]:
    output, name = primitive.output, f"{primitive.kind} pool"
    shape = (*output.shape[:3], ceil_divide(output.shape[3], 4))
    kind, dtype = "max" if primitive.kind == "max" else "sum", WIDE[output.dtype]
    identity = identity_of(kind, dtype)

    def add(kernel: Kernel, total: Lanes, place: Place, tap: int = 0) -> Lanes:
        fill = identity if output.dtype == FLOAT32 else integer_range(output.dtype)[0]
        lanes = kernel.read(primitive.x, place, fill=fill)
        return kernel.lanewise(f"{COMBINE[kind]}_{KINDS[dtype]}", total, lanes)

    def store(kernel: Kernel, place: Place, total: Lanes) -> None:
        if primitive.row_counts and primitive.column_counts:
            (height,) = kernel.read(
                primitive.row_counts, Place([place.coordinates[1]], 1, place.valid)
            )
            (width,) = kernel.read(
                primitive.column_counts, Place([place.coordinates[2]], 1, place.valid)
            )
            count = kernel.call("multiply_float", height, width)
            total = [kernel.call("divide_float", lane, count) for lane in total]
        kernel.write(output, place, total)

    if patch := choose_patch(target, primitive, primitive.kernel):
        return iter(
            [each_patch(target, name, primitive, primitive.kernel, patch, identity, add, store)]
        )

    def accumulate(kernel: Kernel, total: Lanes, item: Operand, term: Operand) -> Lanes:
        image, row, column, chunk = kernel.split(item, shape)
        pixel, inside = window_pixel(kernel, primitive, primitive.kernel, [row, column], term)
        return add(kernel, total, Place([(image, 1), *pixel, (chunk * 4, 1)], 4, inside))

    def finish(kernel: Kernel, item: Operand, total: Lanes) -> None:
        *pixel, chunk = kernel.split(item, shape)
        store(kernel, Place([(index, 1) for index in (*pixel, chunk * 4)], 4), total)

    terms = math.prod(primitive.kernel)
    return fold(target, Fold(name, kind, dtype, math.prod(shape), terms, accumulate, finish))
