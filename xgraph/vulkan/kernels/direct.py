"""Products that stage nothing: a few rows, or groups of a few channels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xgraph.compiler.guards import typical
from xgraph.ir.dims import ceil_divide
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.fold import Fold
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.kernels.operands import Operands
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand

#: The outputs along an image's row that one thread of `sliding` computes.
_SLIDE = 4
#: `sliding` writes out every term.
_MOST_UNROLLED = 64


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
    """A grouped convolution whose threads reuse what their windows share, if they stay many."""
    *lines, width, channels = operands.product.output.shape
    shape = math.prod(lines), ceil_divide(width, _SLIDE), ceil_divide(channels, 4)
    terms = operands.terms
    if not isinstance(terms, int) or not 1 < terms <= _MOST_UNROLLED:
        return None
    if typical(math.prod(shape)) < 1024 * target.cores:
        return None

    def compute(kernel: Kernel, item: Operand) -> None:
        line, run, chunk = kernel.split(item, shape)
        first = operands.place(0, line * kernel.size(width) + run * _SLIDE, chunk * 4, 4, True)
        totals: list[Lanes] = [[0] * 4] * _SLIDE
        for term in range(operands.b_rows):
            totals = [_add_terms(kernel, operands, t, first, term, i) for i, t in enumerate(totals)]
        for i, total in enumerate(totals):
            inside = kernel.below(run * _SLIDE + i, width, _SLIDE)
            row = first.coordinates[1][0] + i
            operands.finish(kernel, operands.place(0, row, chunk * 4, 4, inside), total)

    return each_item(target, "depthwise sliding", math.prod(shape), compute)


def _add_terms(
    kernel: Kernel,
    operands: Operands,
    total: Sequence[Operand],
    output: Place,
    term: Operand,
    slide: int = 0,
) -> Lanes:
    """Adds the products with one row of B, for the output `slide` pixels past that place."""
    batch, row, column = (index for index, _ in output.coordinates)
    name = "multiply_add_int" if operands.integer else "multiply_add_float"
    for index in range(operands.depth):
        k = term * operands.depth + index
        inside = kernel.below(k, operands.terms, operands.depth)
        if inside is False:
            break
        place = operands.a_place(kernel, batch, row, k, 1, inside, slide)
        if operands.merged:
            place = Place([*place.coordinates, (column, 2)], 4, place.valid)
        zero = operands.a_zero(kernel, batch, row, True) if operands.integer else 0
        a = [x - zero for x in kernel.read(operands.a, place, fill=zero)] * (4 // place.lanes)
        b = operands.b_terms(kernel, batch, term, index, column, 4, True)
        total = kernel.lanewise(name, a, b, total)
    return list(total)
