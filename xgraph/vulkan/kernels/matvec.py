"""Products of a few rows with narrow weights, together with what comes before and after them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs

from xgraph.compiler.guards import typical
from xgraph.compiler.lower.primitives import Map, MatMul, Normalize, Primitive
from xgraph.compiler.lower.view import View, at_least_rank
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.ir.dtypes import FLOATS, INT4, UINT8, DType
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.elementwise import evaluate
from xgraph.vulkan.kernels.lookup import checked_index
from xgraph.vulkan.kernels.weights import Packing, scale_packing, weight_packing, zero_packing
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import decode

MOST_ROWS, MOST_TERMS = 8, 1 << 15
_THREADS, _MOST_ACROSS = 512, 64
#: The terms of its rows that a thread holds in registers while it prepares them.
_MOST_HELD = 64


class Columns(NamedTuple):
    """Some of a product's sums, with its bias added."""

    product: MatMul
    #: How formulas name them. The rows' axes come first, and columns come in aligned fours.
    view: View


class Job(NamedTuple):
    """Maps of one shape, whose formulas read one or two sets of columns from registers."""

    columns: tuple[Columns, ...]
    maps: tuple[Map, ...]
    row_axes: int

    @property
    def fours(self) -> int:
        return int(math.prod(self.columns[0].view.shape[self.row_axes :])) // 4

    def reads(self) -> list[View]:
        sums = {columns.view.buffer for columns in self.columns}
        views = [view for step in self.maps for view in step.reads() if view.buffer not in sums]
        for product in dict.fromkeys(columns.product for columns in self.columns):
            views += [product.weights, *filter(None, [product.bias])]
        return views


class Rows(NamedTuple):
    """What products multiply: x [..., terms], after a norm and a rounding if it has those."""

    x: View
    #: [..., 1], with as many rows as x: the expert of each.
    picks: View | None = None
    #: The terms that are rounded together, or 0.
    block: int = 0
    norm: Normalize | None = None

    @property
    def total(self) -> Dim:
        return math.prod(self.x.shape[:-1])

    @property
    def share_weights(self) -> bool:
        return self.picks is None or self.picks.without_repeats(len(self.picks.shape)).size == 1

    @property
    def wanted_together(self) -> int:
        return min(typical(self.total), MOST_ROWS) if self.share_weights else 1

    def most_together(self, info: DeviceInfo) -> int:
        """How many a workgroup has room for."""
        terms, threads = int(self.x.shape[-1]), Target(info).threads(_THREADS)
        if not (self.block or self.norm):
            return MOST_ROWS
        # Each array that the shader does not use still has an element.
        size = (terms + terms // self.block * 8 if self.block else 4 * terms) + 32
        in_registers = max(_MOST_HELD // (8 * ceil_divide(terms, 8 * threads)), 1)
        return min((info.max_shared_bytes - 16 * threads) // size, in_registers)

    def reads(self) -> list[View]:
        return list(filter(None, [self.x, self.picks, self.norm.weight if self.norm else None]))


@attrs.define(eq=False)
class MatVec(Primitive):
    """Jobs whose products read the same rows, and whose weights are all stored alike."""

    rows: Rows
    jobs: tuple[Job, ...]

    def reads(self) -> list[View]:
        return [*self.rows.reads(), *(view for job in self.jobs for view in job.reads())]

    def writes(self) -> list[View]:
        return [step.output for job in self.jobs for step in job.maps]

    @property
    def flops(self) -> Dim:
        return 8 * self.rows.x.size * sum(job.fours * len(job.columns) for job in self.jobs)


def span_of(weights: DType) -> int:
    """The terms that a thread takes in one step. They must share their scale."""
    return 32 if weights == INT4 else 16 // weights.itemsize


def _first_groups(jobs: Sequence[Job], across: int) -> list[int]:
    """The first group of columns of each job, and then the number of all."""
    counts = (ceil_divide(job.fours * len(job.columns), across) for job in jobs)
    return [0, *itertools.accumulate(counts)]


def matvec(
    target: Target, primitive: MatVec, pack: Callable[[Packing], View]
) -> Iterator[Dispatch]:
    yield _Hooks(target, primitive, pack).dispatch()


class _Hooks:
    """Those of matvec.glsl. A workgroup takes a group of columns for a team of rows."""

    def __init__(self, target: Target, primitive: MatVec, pack: Callable[[Packing], View]) -> None:
        self.rows, self.jobs, self.pack = rows, jobs, _ = primitive.rows, primitive.jobs, pack
        self.products = [columns.product for job in jobs for columns in job.columns]
        self.dtype, self.terms = self.products[0].weights.dtype, int(rows.x.shape[-1])
        wanted, most_threads = rows.wanted_together, target.threads(_THREADS)
        self.together = ceil_divide(wanted, ceil_divide(wanted, rows.most_together(target.info)))
        self.teams = ceil_divide(rows.total, self.together)

        # Every workgroup prepares its rows, so a core takes two only if that is little work.
        room = target.cores * (2 if self.terms * self.together <= 8 * most_threads else 1)
        room //= ceil_divide(wanted, self.together) if rows.share_weights else typical(self.teams)
        widths = range(4, min(_MOST_ACROSS, most_threads // self.together) + 1, 4)
        self.across = next((n for n in widths if _first_groups(jobs, n)[-1] <= room), widths[-1])
        self.firsts = _first_groups(jobs, self.across)
        spans = self.terms // span_of(self.dtype)
        steps = ceil_divide(spans, most_threads // self.across)
        self.kernel = Kernel(
            attrs.evolve(target, shares_shaders=False),
            "matvec" + "_dot" * target.info.integer_dot,
            self.across * max(ceil_divide(spans, steps), self.together),
            ACROSS=self.across,
            ROWS=self.together,
            TERMS=self.terms,
            NORMALIZES=rows.norm is not None,
            BLOCK=rows.block,
            BITS=128 // span_of(self.dtype),
            IS_UNSIGNED=self.dtype == UINT8,
        )

    def dispatch(self) -> Dispatch:
        kernel, norm, groups = self.kernel, self.rows.norm, self.firsts[-1] * self.teams
        kernel.define("group_count", lambda: kernel.size(groups))
        for hook in self.locate, self.load_row, self.finish:
            kernel.hook(hook)
        if norm:
            kernel.define("epsilon", lambda: norm.eps)
        if norm and (gains := norm.weight):
            kernel.define("load_gains", lambda term: kernel.read(gains, Place([(term, 1)], 4)))
        self._define_weights()
        if self.products[0].weight_quant:
            self._define_parameters()
        arithmetic = "int8" if self.rows.block else "float32"
        return kernel.dispatch(f"matvec {self.dtype}", groups, arithmetic)

    def locate(self, group: Operand) -> Lanes:
        # The teams that read the same columns run side by side, and find them in the caches.
        columns, team = self.kernel.split(group, (self.firsts[-1], self.teams))
        row, expert = team * self.together, 0
        if picks := self.rows.picks:
            experts = self.products[0].weights.shape[0]
            expert = checked_index(self.kernel, picks, Place([(row, len(picks.shape))]), experts)
        return [columns, row, expert]

    def load_row(self, row: Operand, term: Operand) -> Lanes:
        kernel, x = self.kernel, self.rows.x
        if self.rows.total % self.together:
            row = kernel.call("minimum_int", row, kernel.size(self.rows.total - 1))
        return kernel.read(x, Place([(row, len(x.shape) - 1), (term, 1)], 4))

    def _define_weights(self) -> None:
        kernel = self.kernel
        tables = [self.pack(weight_packing(kernel.target, p).once()) for p in self.products]
        load = functools.partial(self._load, tables)
        if self.dtype not in FLOATS:
            kernel.define("load_weights", load)
            return
        kernel.define("decode_halves", lambda words: decode(kernel, tables[0].dtype, words, 4))

        @kernel.hook
        def load_weights(tile: Lanes, thread: Operand, word: Operand, valid: Operand) -> Lanes:
            return [x for i in range(2) for x in load(tile, thread, 2 * word + i, valid)[:2]]

    def _define_parameters(self) -> None:
        kernel, quant = self.kernel, self.products[0].weight_quant
        spans = ((quant and quant.block) or self.terms) // span_of(self.dtype)

        def define(name: str, packings: list[Packing]) -> DType:
            tables = list(map(self.pack, packings))
            kernel.define(
                name,
                lambda tile, at, span, valid: self._load(tables, tile, at, span // spans, valid),
            )
            return tables[0].dtype

        scales = define("load_scales", list(map(scale_packing, self.products)))
        kernel.define("decode_scales", lambda w: decode(kernel, scales, w[: scales.itemsize], 4))
        zeros = list(map(zero_packing, self.products))
        if packings := [packing for packing in zeros if isinstance(packing, Packing)]:
            dtype = define("load_zeros", packings)
            kernel.define("decode_zeros", lambda word: decode(kernel, dtype, [word], 4))
        else:
            kernel.define("decode_zeros", lambda word: zeros[:1] * 4)

    def _four(self, index: int, group: Operand, thread: Operand) -> Operand:
        width = self.across // len(self.jobs[index].columns)
        return (group - self.firsts[index]) * width + thread % width

    def _load(
        self, tables: list[View], tile: Lanes, thread: Operand, row: Operand, valid: Operand
    ) -> Lanes:
        """The words of this thread's four columns, from the table of the product that has them."""
        kernel, (group, _, expert), middle = self.kernel, tile, self.across // 2
        start: Operand = None
        remaining = (at_least_rank(table, 3) for table in tables)
        for index, job in enumerate(self.jobs):
            # Spare threads repeat the last columns.
            four = kernel.call("minimum_int", self._four(index, group, thread), job.fours - 1)
            for half, (_, view) in enumerate(job.columns):
                table = next(remaining)
                column = kernel.offset(view, _coordinates(job, 0, four))
                own = kernel.address(table, expert * table.strides[0] + column)
                if start is None:
                    start, stride = own, table.strides[1]
                    continue
                is_here = kernel.call("fails", kernel.below(group, self.firsts[index]))
                if half:
                    is_here = kernel.all(is_here, kernel.below(thread - middle, middle))
                start = kernel.select(is_here, own, start)
                stride = kernel.select(is_here, table.strides[1], stride)
        size = table.dtype.itemsize
        address = kernel.call("advance", start, row * stride, size)
        words = kernel.call(f"load{4 * size}", address, valid)
        return [*(words if size > 1 else [words]), 0, 0, 0][:4]

    def finish(self, group: Operand, thread: Operand, row: Operand, *halves: Lanes) -> None:
        kernel = self.kernel
        for index, job in enumerate(self.jobs):
            four, known = self._four(index, group, thread), {}
            valid = kernel.all(
                kernel.below(thread, self.across // len(job.columns)),
                kernel.below(four, job.fours),
                kernel.below(row, self.rows.total, self.together),
            )
            place = Place(_coordinates(job, row, four), 4, valid)
            for (product, view), sums in zip(job.columns, halves, strict=False):
                if bias := product.bias:
                    strides = (0,) * job.row_axes + view.strides[job.row_axes :]
                    own = bias._replace(offset=bias.offset + view.offset)
                    added = kernel.read(own.restrided(view.shape, strides), place)
                    sums = kernel.lanewise("add_float", sums, added)
                known[view] = sums
            for step in job.maps:
                kernel.write(step.output, place, evaluate(kernel, step.formula, place, known=known))


def _coordinates(job: Job, row: Operand, four: Operand) -> list[tuple[Operand, int]]:
    return [(row, job.row_axes), (four * 4, len(job.maps[0].output.shape) - job.row_axes)]
