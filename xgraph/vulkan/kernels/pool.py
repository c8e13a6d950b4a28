"""Windows over images, and pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator

from xgraph.compiler.lower.primitives import Conv, Pool
from xgraph.ir import dims
from xgraph.ir.dims import Shape, ceil_divide
from xgraph.ir.dtypes import FLOAT32, WIDE, integer_range
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.fold import Fold, fold
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand


def window_pixel(
    kernel: Kernel, window: Pool | Conv, size: Shape, output: Lanes, tap: Operand, slide: int = 0
) -> tuple[list[tuple[Operand, int]], Operand]:
    """The input's row and column under a tap of an output's window, and whether they exist.

    The window moves `slide` outputs to the right, which may be past the last.
    """
    pixel, inside = [], True
    for axis, (step, moved) in enumerate([(tap // size[1], 0), (tap % size[1], slide)]):
        stride, dilation, padding = window.stride[axis], window.dilation[axis], window.padding[axis]
        at = output[axis] * stride - kernel.size(padding) + (step * dilation + moved * stride)
        pixel.append((at, 1))
        extent, last = window.x.shape[1 + axis], window.output.shape[1 + axis] - 1 + moved
        if padding or not dims.is_below(last * stride + (size[axis] - 1) * dilation - extent, 0):
            inside = kernel.all(inside, kernel.below(at, extent))
    return pixel, inside


def pool(target: Target, primitive: Pool) -> Iterator[Dispatch]:
    output = primitive.output
    shape = (*output.shape[:3], ceil_divide(output.shape[3], 4))

    def accumulate(kernel: Kernel, total: Lanes, item: Operand, term: Operand) -> Lanes:
        image, row, column, chunk = kernel.split(item, shape)
        pixel, inside = window_pixel(kernel, primitive, primitive.kernel, [row, column], term)
        place = Place([(image, 1), *pixel, (chunk * 4, 1)], 4, inside)
        fill = job.identity if output.dtype == FLOAT32 else integer_range(output.dtype)[0]
        return job.combine(kernel, total, kernel.read(primitive.x, place, fill=fill))

    def finish(kernel: Kernel, item: Operand, total: Lanes) -> None:
        image, row, column, chunk = kernel.split(item, shape)
        if primitive.row_counts and primitive.column_counts:
            (height,) = kernel.read(primitive.row_counts, Place([(row, 1)]))
            (width,) = kernel.read(primitive.column_counts, Place([(column, 1)]))
            count = kernel.call("multiply_float", height, width)
            total = [kernel.call("divide_float", lane, count) for lane in total]
        kernel.write(output, Place([(image, 1), (row, 1), (column, 1), (chunk * 4, 1)], 4), total)

    kind, terms = "max" if primitive.kind == "max" else "sum", math.prod(primitive.kernel)
    job = Fold(
        f"{primitive.kind} pool",
        kind,
        WIDE[output.dtype],
        math.prod(shape),
        terms,
        accumulate,
        finish,
    )
    return fold(target, job)
