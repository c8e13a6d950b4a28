"""Kernels that fold a run of terms into each result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import attrs

from xgraph.ir.dtypes import FLOAT32, INT32, INT64, DType, integer_range
from xgraph.ir.node import Ints
from xgraph.lower.primitives import Conv, Pool, Reduce
from xgraph.lower.view import View
from xgraph.vulkan.kernel import Dispatch, Kernel, Place, Target, power_of_two
from xgraph.vulkan.kernels.elementwise import KINDS
from xgraph.vulkan.kernels.scan import running_sum
from xgraph.vulkan.spirv import Lanes, Operand

_COMBINE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
#: A thread with more terms than this leaves some to other workgroups, if the device has room.
_LONG_RUN = 32


@attrs.frozen
class Fold:
    """For each of `items`, combines `terms` values of four lanes."""

    name: str
    kind: str
    dtype: DType
    items: int
    terms: int
    #: (kernel, total, item, term) -> the new total.
    accumulate: Callable[[Kernel, Lanes, Operand, Operand], Lanes]
    #: (kernel, item, total).
    finish: Callable[[Kernel, Operand, Lanes], None]
    #: Whether neighbouring terms lie side by side in memory, and not neighbouring items.
    along_terms: bool = False

    def combine(self, kernel: Kernel, x: Lanes, y: Lanes) -> Lanes:
        name = f"{_COMBINE[self.kind]}_{KINDS[self.dtype]}"
        return [kernel.call(name, *pair) for pair in zip(x, y, strict=True)]

    @property
    def identity(self) -> float:
        low, high = (-math.inf, math.inf) if self.dtype == FLOAT32 else integer_range(self.dtype)
        return {"sum": 0, "prod": 1, "max": low, "min": high}[self.kind]

    def of_partials(self, partials: View) -> Fold:
        """The fold that finishes from partial results [terms, items * 4]."""

        def accumulate(kernel: Kernel, total: Lanes, item: Operand, term: Operand) -> Lanes:
            lanes = kernel.read(partials, Place([(term, 1), (item * 4, 1)], 4))
            return self.combine(kernel, total, lanes)

        terms = partials.shape[0]
        return Fold(self.kind, self.kind, self.dtype, self.items, terms, accumulate, self.finish)


def fold(target: Target, job: Fold) -> Iterator[Dispatch]:
    """Adds threads to each item until the device is full, first in a workgroup and then across."""
    room = max(target.cores * 1024 // job.items, 1)
    useful = power_of_two(job.terms // (2 if job.along_terms else 4)) if job.terms > 9 else 1
    if job.along_terms:
        sharers = min(useful, max(power_of_two(room), 32), target.threads(256))
        threads = target.threads(max(sharers, 128))
    else:
        # A few neighbouring items fill a memory sector.
        side_by_side = min(power_of_two(job.items), 2 if room > 256 else 8)
        sharers = min(useful, power_of_two(room), target.threads(512) // side_by_side)
        threads = target.threads(max(sharers * side_by_side, 128))
    run = -(-job.terms // sharers)
    parts = max(min(room // sharers, run // 8), run // 4096) if run > _LONG_RUN else 1
    if parts <= 1:
        yield _dispatch(target, job, threads, sharers)
        return

    share = -(-job.terms // parts)
    partials = View.temporary(job.dtype, (-(-job.terms // share), job.items * 4))

    def accumulate(kernel: Kernel, total: Lanes, index: Operand, term: Operand) -> Lanes:
        part, item = kernel.split(index, (partials.shape[0], job.items))
        term = part * kernel.size(share) + term
        inside = kernel.below(term, job.terms, share)
        added = job.accumulate(kernel, total, item, kernel.select(inside, term, 0))
        return [kernel.select(inside, *pair) for pair in zip(added, total, strict=True)]

    def finish(kernel: Kernel, index: Operand, total: Lanes) -> None:
        kernel.write(partials, Place([(index * 4, 2)], 4), total)

    first = attrs.evolve(
        job, items=partials.size // 4, terms=share, accumulate=accumulate, finish=finish
    )
    yield _dispatch(target, first, threads, sharers)
    yield from fold(target, job.of_partials(partials))


def _dispatch(target: Target, job: Fold, threads: int, sharers: int) -> Dispatch:
    run = max(-(-job.terms // sharers), 1)
    unroll = run if run <= 9 else next((n for n in (8, 7, 5) if run % n == 0), 4)
    kernel = Kernel(
        target,
        f"reduce_{KINDS[job.dtype]}",
        threads,
        SHARERS=sharers,
        UNROLL=unroll,
        ALONG_TERMS=job.along_terms,
        WHOLE_ROUNDS=job.terms % (sharers * unroll) == 0,
    )
    kernel.define("item_count", lambda: kernel.size(job.items))
    kernel.define("term_count", lambda: kernel.size(job.terms))
    kernel.define("initial", lambda: [job.identity] * 4)
    for name in ("accumulate", "combine", "finish"):
        kernel.define(name, functools.partial(getattr(job, name), kernel))
    return kernel.dispatch(job.name, -(-job.items // (threads // sharers)))


def reduce(target: Target, primitive: Reduce) -> Iterator[Dispatch]:
    x, output, kind = primitive.x, primitive.output, primitive.kind
    if kind == "cumsum":
        return running_sum(target, x, output)
    if kind in ("argmax", "argmin"):
        return _position(target, x, output, kind.removeprefix("arg"))
    return _along_axis(target, x, output, kind, primitive.divisor)


def _along_axis(
    target: Target, x: View, output: View, kind: str, divisor: int = 1, wanted: View | None = None
) -> Iterator[Dispatch]:
    """Folds the middle axis of x, or else the positions at which it holds the `wanted` value."""
    outer, length, inner = x.shape
    along = inner == 1 and length >= 4
    rows = x.transpose((0, 2, 1)) if along else x
    results = outer, -(-inner // 4)

    def result_place(kernel: Kernel, item: Operand) -> Place:
        first, chunk = kernel.split(item, results)
        return Place([(first, 1), (0, 1), (chunk * 4, 1)], 1 if along else 4)

    def accumulate(kernel: Kernel, total: Lanes, item: Operand, term: Operand) -> Lanes:
        place = result_place(kernel, item)
        first, _, last = place.coordinates
        steps = [term * 4 + i for i in range(4)] if along else [term] * 4
        lanes = kernel.read(
            rows, Place([first, *((last, (steps[0], 1))[:: 1 if along else -1])], 4)
        )
        if wanted is not None:
            goals = kernel.read(wanted, place) * (4 if along else 1)
            name = f"matches_{KINDS[x.dtype]}"
            matches = [kernel.call(name, *pair) for pair in zip(lanes, goals, strict=True)]
            lanes = [
                kernel.select(m, step, job.identity) for m, step in zip(matches, steps, strict=True)
            ]
        if along and length % 4:
            inside = [kernel.below(step, length) for step in steps]
            lanes = [kernel.select(*pair, job.identity) for pair in zip(inside, lanes, strict=True)]
        return job.combine(kernel, total, lanes)

    def finish(kernel: Kernel, item: Operand, total: Lanes) -> None:
        while along and len(total) > 1:
            total = job.combine(kernel, total[::2], total[1::2])
        if divisor != 1:
            count = kernel.call("cast_int_float", kernel.size(divisor))
            total = [kernel.call("divide_float", lane, count) for lane in total]
        if wanted is not None:
            total = [kernel.call("cast_int_long", lane) for lane in total]
        kernel.write(output, result_place(kernel, item), total)

    dtype, terms = x.dtype if wanted is None else INT32, -(-length // 4) if along else length
    job = Fold(f"reduce {kind}", kind, dtype, math.prod(results), terms, accumulate, finish, along)
    return fold(target, job)


def _position(target: Target, x: View, output: View, extreme: str) -> Iterator[Dispatch]:
    assert output.dtype == INT64
    best = View.temporary(x.dtype, output.shape)
    yield from _along_axis(target, x, best, extreme)
    yield from _along_axis(target, x, output, "min", wanted=best)


def window_pixel(
    kernel: Kernel, window: Pool | Conv, size: Ints, output: Lanes, tap: Operand, slide: int = 0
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
        if padding or last * stride + (size[axis] - 1) * dilation >= extent:
            inside = kernel.all(inside, kernel.below(at, extent))
    return pixel, inside


def pool(target: Target, primitive: Pool) -> Iterator[Dispatch]:
    output = primitive.output
    shape = (*output.shape[:3], -(-output.shape[3] // 4))

    def accumulate(kernel: Kernel, total: Lanes, item: Operand, term: Operand) -> Lanes:
        image, row, column, chunk = kernel.split(item, shape)
        pixel, inside = window_pixel(kernel, primitive, primitive.kernel, [row, column], term)
        place = Place([(image, 1), *pixel, (chunk * 4, 1)], 4, inside)
        return job.combine(kernel, total, kernel.read(primitive.x, place, fill=job.identity))

    def finish(kernel: Kernel, item: Operand, total: Lanes) -> None:
        image, row, column, chunk = kernel.split(item, shape)
        if primitive.row_counts and primitive.column_counts:
            (height,) = kernel.read(primitive.row_counts, Place([(row, 1)]))
            (width,) = kernel.read(primitive.column_counts, Place([(column, 1)]))
            count = kernel.call("multiply_float", height, width)
            total = [kernel.call("divide_float", lane, count) for lane in total]
        kernel.write(output, Place([(image, 1), (row, 1), (column, 1), (chunk * 4, 1)], 4), total)

    kind, terms = "max" if primitive.kind == "max" else "sum", math.prod(primitive.kernel)
    job = Fold(f"{primitive.kind} pool", kind, FLOAT32, math.prod(shape), terms, accumulate, finish)
    return fold(target, job)
