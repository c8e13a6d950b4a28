"""Running sums, products and extremes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from xgraph.compiler.guards import typical
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.ir.dtypes import FLOAT32, INT64, DType
from xgraph.ops.reduction import RUNNING
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.fold import COMBINE, identity_of
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import KINDS

_THREADS = 128
#: The most terms that one thread sums, along a row and down columns.
_ROW_RUN, _COLUMN_RUN = 9, 8
_EXTENDED_ONE = 0x3F800000


class _Numbers(NamedTuple):
    """What a scan computes in. Part of a product of floats may leave their range where the whole
    does not, so such products are kept as extended floats, which an int64 holds.
    """

    name: str
    dtype: DType
    combine: str
    identity: Operand

    def read(self, kernel: Kernel, view: View, place: Place) -> Lanes:
        lanes = kernel.read(view, place)
        return lanes if view.dtype == self.dtype else [kernel.call("extended", x, 0) for x in lanes]

    def write(self, kernel: Kernel, view: View, place: Place, lanes: Lanes) -> None:
        is_stored = view.dtype == self.dtype
        kernel.write(view, place, lanes if is_stored else kernel.lanewise("unextended", lanes))


def running(target: Target, x: View, output: View, name: str) -> Iterator[Dispatch]:
    kind = RUNNING[name]
    numbers = _Numbers(
        name, x.dtype, f"{COMBINE[kind]}_{KINDS[x.dtype]}", identity_of(kind, x.dtype)
    )
    if kind == "prod" and x.dtype == FLOAT32:
        numbers = _Numbers(name, INT64, "multiply_extended", _EXTENDED_ONE)
    return _running(target, numbers, x, output)


def _running(target: Target, numbers: _Numbers, x: View, output: View) -> Iterator[Dispatch]:
    """Along the middle axis. Each part of a long run starts from a scan of the parts' totals."""
    outer, length, inner = x.shape
    parts = _part_count(length, _THREADS * _ROW_RUN if inner == 1 else _COLUMN_RUN)
    scan = _along_rows if inner == 1 else _down_columns
    totals, carried = (View.temporary(numbers.dtype, (outer, parts, inner)) for _ in range(2))
    if parts != 1:
        yield scan(target, numbers, x, totals, None)
        yield from _running(target, numbers, totals, carried)
    yield scan(target, numbers, x, output, carried)


def _part_count(length: Dim, longest: int) -> Dim:
    """A guard makes sure that a dynamic count is above 1."""
    return ceil_divide(length, longest) if length > longest else 1


def _along_rows(
    target: Target, numbers: _Numbers, x: View, output: View, carried: View | None
) -> Dispatch:
    """A tile holds whole rows or a part of one. Without `carried`, the output is their totals."""
    rows, length, _ = x.shape
    parts = _part_count(length, _THREADS * _ROW_RUN)
    share = ceil_divide(length, parts)
    # Rows too few to fill the device get smaller tiles.
    run = _ROW_RUN
    if isinstance(share, int):
        slots = max(share, typical(x.size) // (8 * target.cores))
        run = min(ceil_divide(slots, _THREADS) | 1, run)
    rows_each = dims.maximum(_THREADS * run // length, 1)
    grid = ceil_divide(rows, rows_each), parts
    kernel = Kernel(target, f"scan_{KINDS[numbers.dtype]}", _THREADS, RUN=run)

    def place(group: Operand, slot: Operand) -> Place:
        band, part = kernel.split(group, grid)
        column = part * kernel.size(share) + slot
        index = band * kernel.size(rows_each * length) + column
        inside = kernel.below(slot, rows_each * share, _THREADS * run)
        within = kernel.below(column, length) if parts != 1 else kernel.below(index, x.size)
        return Place([(index, 3)], 1, kernel.all(inside, within))

    def before(group: Operand) -> Operand:
        if carried is None or parts == 1:
            return numbers.identity
        later = kernel.call("holds", kernel.split(group, grid)[1])
        return kernel.read(carried, Place([(group - 1, 3)], 1, later), fill=numbers.identity)[0]

    @kernel.hook
    def store(group: Operand, slot: Operand, total: Operand) -> None:
        if carried is None:
            last = kernel.call("matches_int", slot, kernel.size(share - 1))
            kernel.write(output, Place([(group, 3)], 1, last), [total])
        else:
            numbers.write(kernel, output, place(group, slot), [total])

    kernel.define("group_count", lambda: kernel.size(math.prod(grid)))
    kernel.define("row_length", lambda: kernel.size(share))
    kernel.define("carried", before)
    kernel.define("load", lambda *at: numbers.read(kernel, x, place(*at))[0])
    kernel.define("identity", lambda: numbers.identity)
    kernel.define("combine", lambda *pair: kernel.call(numbers.combine, *pair))
    return kernel.dispatch(numbers.name, math.prod(grid))


def _down_columns(
    target: Target, numbers: _Numbers, x: View, output: View, carried: View | None
) -> Dispatch:
    """A thread takes a part of four columns. Without `carried`, the output is their totals."""
    outer, length, inner = x.shape
    shape = outer, _part_count(length, _COLUMN_RUN), ceil_divide(inner, 4)

    def compute(kernel: Kernel, item: Operand) -> None:
        first, part, chunk = kernel.split(item, shape)

        def place(view: View, row: Operand, multiple: int = 0) -> Place:
            inside = kernel.below(row, view.shape[1], multiple)
            return Place([(first, 1), (row, 1), (chunk * 4, 1)], 4, inside)

        places = [place(x, part * _COLUMN_RUN + i, _COLUMN_RUN) for i in range(_COLUMN_RUN)]
        start = [numbers.identity] * 4
        if carried is not None:
            start = kernel.read(carried, place(carried, part - 1), fill=numbers.identity)
        terms = [numbers.read(kernel, x, at) for at in places]
        combine = functools.partial(kernel.lanewise, numbers.combine)
        _, *sums = itertools.accumulate(terms, combine, initial=start)
        if carried is None:
            kernel.write(output, place(output, part, 1), sums[-1])
        else:
            for at, lanes in zip(places, sums, strict=True):
                numbers.write(kernel, output, at, lanes)

    return each_item(target, numbers.name, math.prod(shape), compute)
