"""Products that stage nothing: a few rows, or groups of a few channels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xgraph.compiler.lower.primitives import Conv
from xgraph.ir.dims import ceil_divide
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.fold import Fold
from xgraph.vulkan.kernels.operands import Operands
from xgraph.vulkan.kernels.patches import choose_patch, each_patch
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand


def direct(operands: Operands) -> Fold:
    """Four columns of one row are an item."""
    shape = operands.batch, operands.rows, ceil_divide(operands.columns, 4)

    def accumulate(kernel: Kernel, total: Sequence[Operand], item: Operand, term: Operand) -> Lanes:
        batch, row, chunk = kernel.split(item, shape)
        return _add_terms(
            kernel, operands, total, operands.place(batch, row, chunk * 4, 4, True), term
        )

    def finish(kernel: Kernel, item: Operand, total: Sequence[Operand]) -> None:
        batch, row, chunk = kernel.split(item, shape)
        operands.finish(kernel, operands.place(batch, row, chunk * 4, 4, True), total)

    name, dtype = "depthwise" if operands.merged else "gemv", INT32 if operands.integer else FLOAT32
    return Fold(name, "sum", dtype, math.prod(shape), operands.b_rows, accumulate, finish)


def sliding(target: Target, operands: Operands) -> Dispatch | None:
    """A grouped convolution whose threads reuse what their windows share."""
    conv = operands.product
    assert isinstance(conv, Conv)
    _, *size, depth = conv.weights.shape
    if not isinstance(depth, int) or not (patch := choose_patch(target, conv, tuple(size), depth)):
        return None
    name = "multiply_add_int" if operands.integer else "multiply_add_float"

    def add(kernel: Kernel, total: Lanes, place: Place, tap: int) -> Lanes:
        *pixel, (column, _) = place.coordinates
        zero = operands.a_zero(kernel, 0, 0, True) if operands.integer else 0
        for k in range(depth):
            at = place._replace(coordinates=[(0, 1), *pixel, (k, 1), (column, 2)])
            a = [x - zero for x in kernel.read(operands.a, at, fill=zero)]
            term = divmod(tap * depth + k, operands.depth)
            b = operands.b_terms(kernel, 0, *term, column, place.lanes, True)
            total = kernel.lanewise(name, a, b, total)
        return total

    def finish(kernel: Kernel, place: Place, total: Lanes) -> None:
        image, y, x, column = (index for index, _ in place.coordinates)
        height, width = map(kernel.size, conv.output.shape[1:3])
        row = (image * height + y) * width + x
        operands.finish(kernel, operands.place(0, row, column, place.lanes, place.valid), total)

    return each_patch(target, "depthwise sliding", conv, tuple(size), patch, 0, add, finish)


def _add_terms(
    kernel: Kernel,
    operands: Operands,
    total: Sequence[Operand],
    output: Place,
    term: Operand,
) -> Lanes:
    """Adds the products with one row of B, for the output at that place."""
    batch, row, column = (index for index, _ in output.coordinates)
    name = "multiply_add_int" if operands.integer else "multiply_add_float"
    for index in range(operands.depth):
        k = term * operands.depth + index
        inside = kernel.below(k, operands.terms, operands.depth)
        if inside is False:
            break
        place = operands.a_place(kernel, batch, row, k, 1, inside)
        if operands.merged:
            place = Place([*place.coordinates, (column, 2)], 4, place.valid)
        zero = operands.a_zero(kernel, batch, row, True) if operands.integer else 0
        a = [x - zero for x in kernel.read(operands.a, place, fill=zero)] * (4 // place.lanes)
        b = operands.b_terms(kernel, batch, term, index, column, 4, True)
        total = kernel.lanewise(name, a, b, total)
    return list(total)
