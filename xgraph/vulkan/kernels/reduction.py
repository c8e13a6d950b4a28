"""Reductions along one axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from xgraph.compiler.lower.primitives import Reduce
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dims import ceil_divide
from xgraph.ir.dtypes import INT64
from xgraph.ops.reduction import RUNNING
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.fold import Fold, fold
from xgraph.vulkan.kernels.scan import running
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import KINDS

#: (kernel, the lanes of x, their positions, the place of their results) -> the terms to fold.
_Terms = Callable[[Kernel, Lanes, Lanes, Place], Lanes]


def reduce(target: Target, primitive: Reduce) -> Iterator[Dispatch]:
    x, output, kind = primitive.x, primitive.output, primitive.kind
    if kind in RUNNING:
        return running(target, x, output, kind)
    if kind in ("argmax", "argmin"):
        return _position(target, x, output, kind.removeprefix("arg"))

    def divide(kernel: Kernel, total: Operand) -> Operand:
        count = kernel.call("cast_int_float", kernel.size(primitive.divisor))
        return kernel.call("divide_by_count", total, count)

    return _along_axis(target, x, output, kind, finish=divide if primitive.divisor != 1 else None)


def _position(target: Target, x: View, output: View, extreme: str) -> Iterator[Dispatch]:
    """Folds keys that hold a value and its position. An int64 has no room, so it is read twice."""
    best = View.temporary(x.dtype, output.shape)
    if x.dtype == INT64:
        yield from _along_axis(target, x, best, extreme)

    def keys(kernel: Kernel, lanes: Lanes, positions: Lanes, result: Place) -> Lanes:
        if x.dtype != INT64:
            signs = [1 if extreme == "max" else -1] * 4
            return kernel.lanewise(f"ranked_{KINDS[x.dtype]}", lanes, signs, positions)
        goals = kernel.read(best, result) * (4 // result.lanes)
        found = kernel.lanewise("equal_long", lanes, goals)
        return kernel.lanewise("ranked_int", found, [1] * 4, positions)

    yield from _along_axis(
        target, x, output, "max", keys, lambda kernel, key: kernel.call("ranked_position", key)
    )


def _along_axis(
    target: Target,
    x: View,
    output: View,
    kind: str,
    terms: _Terms | None = None,
    finish: Callable[[Kernel, Operand], Operand] | None = None,
) -> Iterator[Dispatch]:
    """Folds the middle axis of x, in the output's dtype."""
    outer, length, inner = x.shape
    along = inner == 1 and not dims.is_below(length, 4)
    rows = x.transpose((0, 2, 1)) if along else x
    results = outer, ceil_divide(inner, 4)

    def result_place(kernel: Kernel, item: Operand) -> Place:
        first, chunk = kernel.split(item, results)
        return Place([(first, 1), (0, 1), (chunk * 4, 1)], 1 if along else 4)

    def accumulate(kernel: Kernel, total: Lanes, item: Operand, term: Operand) -> Lanes:
        place = result_place(kernel, item)
        first, _, last = place.coordinates
        positions = [term * 4 + i for i in range(4)] if along else [term] * 4
        at = [first, last, (positions[0], 1)] if along else [first, (term, 1), last]
        lanes = kernel.read(rows, Place(at, 4))
        if terms:
            lanes = terms(kernel, lanes, positions, place)
        if along and length % 4:
            inside = [kernel.below(position, length) for position in positions]
            lanes = [kernel.select(*pair, job.identity) for pair in zip(inside, lanes, strict=True)]
        return job.combine(kernel, total, lanes)

    def store(kernel: Kernel, item: Operand, total: Lanes) -> None:
        while along and len(total) > 1:
            total = job.combine(kernel, total[::2], total[1::2])
        lanes = [finish(kernel, lane) for lane in total] if finish else total
        kernel.write(output, result_place(kernel, item), lanes)

    items, count = math.prod(results), ceil_divide(length, 4) if along else length
    job = Fold(f"reduce {kind}", kind, output.dtype, items, count, accumulate, store, along)
    return fold(target, job)
