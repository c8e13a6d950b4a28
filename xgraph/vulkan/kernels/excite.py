"""Squeeze-and-excite: an image's mean goes through two small layers, and then gates the image.

The first layer is linear until its epilogue. So a workgroup can multiply the mean of its own part
of the image, and leave the sum of those products to the second dispatch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import attrs

from xgraph.compiler.guards import typical
from xgraph.compiler.lower.formula import Formula
from xgraph.compiler.lower.primitives import Primitive, Product
from xgraph.compiler.lower.view import View
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.ir.dtypes import FLOAT32
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.elementwise import evaluate
from xgraph.vulkan.kernels.fold import LONGEST_CHAIN
from xgraph.vulkan.kernels.weights import Packing, weight_packing
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand

#: The widest first layer. Every workgroup holds a slice of its weights in registers.
MOST_HIDDEN = 512
_THREADS, _MOST_SHARERS, _MOST_EACH = 512, 64, 8
_GROUPS_PER_CORE = 2


@attrs.define(eq=False)
class Excite(Primitive):
    """x, the output and the formula's operands are all [images, pixels, channels]."""

    x: View
    divisor: Dim
    layers: tuple[Product, Product]
    formula: Formula
    #: The operand that stands for the second layer's result, which is never stored.
    gate: View

    def reads(self) -> list[View]:
        parameters = [view for layer in self.layers for view in layer.reads()[1:]]
        return [self.x, *parameters, *(view for view in self.formula.operands if view != self.gate)]

    @property
    def flops(self) -> Dim:
        return 2 * self.x.size + sum(layer.flops for layer in self.layers)


def excite(target: Target, step: Excite, pack: Callable[[Packing], View]) -> Iterator[Dispatch]:
    (images, pixels, channels), (first, second) = step.x.shape, step.layers
    hidden, threads = int(first.output.shape[-1]), target.threads(_THREADS)
    slices = ceil_divide(int(channels), threads // 8)
    fours = ceil_divide(int(channels), 4 * slices)
    filling = max(_GROUPS_PER_CORE * target.cores // (typical(images) * slices), 1)
    run = ceil_divide(typical(pixels), min(threads // fours, _MOST_SHARERS))
    parts = max(min(ceil_divide(run, _MOST_EACH), filling), ceil_divide(run, LONGEST_CHAIN))
    grid, share = (images, parts, slices), ceil_divide(pixels, parts)
    partials = View.temporary(FLOAT32, (images, parts * slices, 4 * ceil_divide(hidden, 4)))
    weights = [pack(weight_packing(target, layer).once()) for layer in step.layers]

    def channel(kernel: Kernel, group: Operand, within: Operand) -> Operand:
        return kernel.split(group, grid)[2] * (4 * fours) + within

    def pixel(kernel: Kernel, group: Operand, row: Operand, four: Operand) -> Place:
        image, part, _ = kernel.split(group, grid)
        at = image, part * kernel.size(share) + row, channel(kernel, group, four * 4)
        valid = map(kernel.below, (row, *at[1:]), (share, pixels, channels))
        return Place([(index, 1) for index in at], 4, kernel.all(*valid))

    def entry(kernel: Kernel, matrix: View, row: Operand, column: Operand) -> Lanes:
        valid = map(kernel.below, (row, column), matrix.shape)
        return kernel.read(matrix, Place([(row, 1), (column, 1)], 4, kernel.all(*valid)))

    squeeze = _two_sums(target, math.prod(grid), share, 4 * fours, hidden, 1)
    squeeze.define("load_vector", lambda *at: squeeze.read(step.x, pixel(squeeze, *at)))

    @squeeze.hook
    def first_result(sums: Lanes) -> Lanes:
        count = squeeze.call("cast_int_float", squeeze.size(step.divisor))
        return squeeze.lanewise("divide_by_count", sums, [count] * 4)

    @squeeze.hook
    def load_weights(group: Operand, term: Operand, four: Operand) -> Lanes:
        return entry(squeeze, weights[0], channel(squeeze, group, term), four * 4)

    @squeeze.hook
    def apply(group: Operand, row: Operand, four: Operand, sums: Lanes) -> None:
        squeeze.write(partials, Place([(group, 2), (four * 4, 1)], 4), sums)

    yield squeeze.dispatch("squeeze", math.prod(grid))

    kernel = _two_sums(target, math.prod(grid), parts * slices, hidden, 4 * fours, share)

    @kernel.hook
    def load_vector(group: Operand, part: Operand, four: Operand) -> Lanes:
        at = [(kernel.split(group, grid)[0], 1), (part, 1), (four * 4, 1)]
        return kernel.read(partials, Place(at, 4, kernel.below(part, parts * slices)))

    def bias(layer: Product, column: Operand) -> Lanes:
        if layer.bias is None:
            return [0] * 4
        return entry(kernel, layer.bias.broadcast((1, layer.output.shape[-1])), 0, column)

    def gate(group: Operand, row: Operand, four: Operand, lanes: Lanes) -> None:
        place = pixel(kernel, group, row, four)
        values = evaluate(kernel, step.formula, place, known={step.gate: lanes})
        kernel.write(step.output, place, values)

    kernel.define("first_bias", lambda group, four: bias(first, four * 4))
    kernel.define("first_result", lambda x: evaluate(kernel, first.epilogue, Place([], 4), x))
    kernel.define(
        "load_weights",
        lambda group, term, four: entry(kernel, weights[1], term, channel(kernel, group, four * 4)),
    )
    kernel.define("second_bias", lambda group, four: bias(second, channel(kernel, group, four * 4)))
    kernel.define("second_result", lambda x: evaluate(kernel, second.epilogue, Place([], 4), x))
    kernel.define("apply", gate)
    yield kernel.dispatch("excite", math.prod(grid))


def _two_sums(
    target: Target, groups: Dim, vectors: Dim, terms: int, columns: int, rows: Dim
) -> Kernel:
    """Sums `vectors` of `terms` each, and multiplies that by [terms, columns]."""
    threads, first, second = (
        target.threads(_THREADS),
        ceil_divide(terms, 4),
        ceil_divide(columns, 4),
    )
    sharers = min(threads // first, typical(vectors), _MOST_SHARERS)
    kernel = Kernel(
        target,
        "two_sums",
        threads,
        FIRST_FOURS=first,
        FIRST_SHARERS=sharers,
        SECOND_FOURS=second,
        SECOND_SHARERS=min(threads // second, first),
        SECOND_TERMS=terms,
        VECTORS_EACH=min(ceil_divide(typical(vectors), sharers), _MOST_EACH),
        ROWS_EACH=min(ceil_divide(typical(rows), threads // second), _MOST_EACH),
    )
    kernel.define("group_count", lambda: kernel.size(groups))
    kernel.define("vector_count", lambda: kernel.size(vectors))
    kernel.define("row_count", lambda: kernel.size(rows))
    return kernel
