"""Products of one row with 4-bit weights, together with what comes before and after them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs

from xgraph.compiler.lower.primitives import Map, MatMul, Normalize, Primitive
from xgraph.compiler.lower.view import View
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.ir.dtypes import FLOAT32, INT4
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.elementwise import evaluate
from xgraph.vulkan.kernels.weights import Packing, scale_packing
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import decode

#: The terms that share a scale of the row.
BLOCK = 32
#: Each thread holds its share of the row in registers.
_MOST_TERMS = 1 << 15
_THREADS, _MOST_ACROSS = 512, 64


class Columns(NamedTuple):
    """Some of a product's sums, with its bias added."""

    product: MatMul
    #: How formulas name them. Its offsets count columns, which come in aligned fours.
    view: View


class Job(NamedTuple):
    """Maps of one shape, whose formulas read one or two sets of columns from registers."""

    columns: tuple[Columns, ...]
    maps: tuple[Map, ...]

    @property
    def fours(self) -> int:
        return int(self.columns[0].view.size) // 4

    def reads(self) -> list[View]:
        sums = {columns.view.buffer for columns in self.columns}
        views = [view for step in self.maps for view in step.reads() if view.buffer not in sums]
        for product in dict.fromkeys(columns.product for columns in self.columns):
            views += [product.weights, *filter(None, [product.bias])]
        return views


@attrs.define(eq=False)
class MatVec(Primitive):
    """Jobs whose products all read x [terms], after `norm` if there is one, rounded in blocks."""

    x: View
    norm: Normalize | None
    jobs: tuple[Job, ...]

    def reads(self) -> list[View]:
        gains = [self.norm.weight] if self.norm and self.norm.weight else []
        return [self.x, *gains, *(view for job in self.jobs for view in job.reads())]

    def writes(self) -> list[View]:
        return [step.output for job in self.jobs for step in job.maps]

    @property
    def flops(self) -> Dim:
        return 8 * self.x.size * sum(job.fours * len(job.columns) for job in self.jobs)


def has_room(info: DeviceInfo, terms: int) -> bool:
    """Whether a row of this length fits in a workgroup."""
    threads = Target(info).threads(_THREADS)
    return terms <= _MOST_TERMS and terms // BLOCK * 40 + 16 * threads <= info.max_shared_bytes


def _first_groups(jobs: Sequence[Job], across: int) -> list[int]:
    """The first workgroup of each job, and then the number of all."""
    counts = (ceil_divide(job.fours * len(job.columns), across) for job in jobs)
    return [0, *itertools.accumulate(counts)]


def matvec(
    target: Target, primitive: MatVec, pack: Callable[[Packing], View]
) -> Iterator[Dispatch]:
    jobs, norm, blocks = primitive.jobs, primitive.norm, int(primitive.x.size) // BLOCK
    # Every workgroup rounds the row, so a core takes two only if each thread has one word of it.
    most_threads = target.threads(_THREADS)
    widths = range(4, min(_MOST_ACROSS, most_threads) + 1, 4)
    room = target.cores * (2 if 4 * blocks <= most_threads else 1)
    across = next((n for n in widths if _first_groups(jobs, n)[-1] <= room), widths[-1])
    down = ceil_divide(blocks, ceil_divide(blocks, most_threads // across))
    firsts = _first_groups(jobs, across)
    kernel = Kernel(
        attrs.evolve(target, shares_shaders=False),
        "matvec" + "_dot" * target.info.integer_dot,
        across * down,
        ACROSS=across,
        BLOCKS=blocks,
        NORMALIZES=norm is not None,
    )
    kernel.define("group_count", lambda: firsts[-1])
    kernel.define("load_row", lambda term: kernel.read(primitive.x, Place([(term, 1)], 4)))
    if norm:
        kernel.define("epsilon", lambda: norm.eps)
    if norm and (gains := norm.weight):
        kernel.define("load_gains", lambda term: kernel.read(gains, Place([(term, 1)], 4)))

    def four_of(index: int, group: Operand, thread: Operand) -> Operand:
        width = across // len(jobs[index].columns)
        return (group - firsts[index]) * width + thread % width

    def load(
        tables: dict[MatMul, View], group: Operand, thread: Operand, row: Operand, valid: Operand
    ) -> Lanes:
        """The words of this thread's four columns, from whichever product those belong to."""
        start: Operand = None
        for index, job in enumerate(jobs):
            # Spare threads repeat the last columns.
            four = kernel.call("minimum_int", four_of(index, group, thread), job.fours - 1)
            for half, (product, view) in enumerate(job.columns):
                table = tables[product]
                own = kernel.address(table, kernel.offset(view, [(four * 4, len(view.shape))]))
                if start is None:
                    start, stride = own, table.strides[0]
                    continue
                is_here = kernel.call("fails", kernel.below(group, firsts[index]))
                if half:
                    is_here = kernel.all(is_here, kernel.below(thread - across // 2, across // 2))
                start = kernel.select(is_here, own, start)
                stride = kernel.select(is_here, table.strides[0], stride)
        size = table.dtype.itemsize
        words = kernel.call(
            f"load{4 * size}", kernel.call("advance", start, row * stride, size), valid
        )
        return [*words, 0, 0][:4]

    products = [columns.product for job in jobs for columns in job.columns]
    quants = {product: product.weight_quant for product in products if product.weight_quant}
    weights = {p: pack(Packing(p.weights.transpose((1, 0)), 1, INT4)) for p in products}
    scales = {product: pack(scale_packing(quant)) for product, quant in quants.items()}
    span = (quants[products[0]].block or BLOCK) // BLOCK
    kernel.define("load_weights", lambda *at: load(weights, *at))
    kernel.define("decode_scales", lambda words: _decoded(kernel, scales[products[0]], words))

    @kernel.hook
    def load_scales(group: Operand, thread: Operand, block: Operand, valid: Operand) -> Lanes:
        return load(scales, group, thread, block // span, valid)

    @kernel.hook
    def finish(group: Operand, thread: Operand, *halves: Lanes) -> None:
        for index, job in enumerate(jobs):
            four = four_of(index, group, thread)
            leads = kernel.below(thread, across // len(job.columns))
            valid = kernel.all(leads, kernel.below(four, job.fours))
            _finish(
                kernel, job, Place([(four * 4, len(job.maps[0].output.shape))], 4, valid), halves
            )

    yield kernel.dispatch("matvec int4", firsts[-1], "int8")


def _decoded(kernel: Kernel, table: View, words: Lanes) -> Lanes:
    return decode(kernel, table.dtype, words if table.dtype == FLOAT32 else words[:2], 4)


def _finish(kernel: Kernel, job: Job, place: Place, halves: Sequence[Lanes]) -> None:
    known = {}
    for (product, view), sums in zip(job.columns, halves, strict=False):
        if bias := product.bias:
            own = View(bias.buffer, bias.dtype, bias.offset + view.offset, view.shape, view.strides)
            sums = kernel.lanewise("add_float", sums, kernel.read(own, place))
        known[view] = sums
    for step in job.maps:
        kernel.write(step.output, place, evaluate(kernel, step.formula, place, known=known))
