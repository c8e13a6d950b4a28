"""Sorts, and the positions of nonzero elements.

A sort works on int64 *keys*. For narrower elements, those hold a position in their low word.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Iterator

from xgraph.compiler.lower.primitives import Nonzero, Sort
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dims import Shape
from xgraph.ir.dtypes import INT32, INT64
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.kernels.scan import running
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Operand
from xgraph.vulkan.shaders.words import KINDS

#: A pass of the sort merges this many runs.
WAYS = 8
#: More than any row has.
_ALL = 1 << 31

#: Gives the key at a position among all the rows, if that is valid.
Keys = Callable[[Kernel, Operand, Operand], Operand]


def sort_keys(
    target: Target,
    keys: Keys,
    shape: Shape,
    wanted: int = _ALL,
    longest_run: int = _ALL,
    has_ties: bool = False,
) -> Generator[Dispatch, None, Keys]:
    """Sorts the first `wanted` keys, a power of two, of each row or each run of `longest_run`."""
    run = 1
    while run < longest_run and shape[1] > run:
        merged = View.temporary(INT64, shape)
        yield _merge_runs(target, keys, run, wanted, merged, has_ties)
        keys, run = functools.partial(_stored_key, merged), run * WAYS
    return keys


def _stored_key(keys: View, kernel: Kernel, position: Operand, valid: Operand) -> Operand:
    return kernel.read(keys, Place([(position, 2)], 1, valid))[0]


def _merge_runs(
    target: Target, keys: Keys, run: int, wanted: int, merged: View, has_ties: bool
) -> Dispatch:
    """A key's new position is the count of smaller ones, found by bisecting each sorted run."""
    (rows, length), depth = merged.shape, min(run, wanted)
    shape = rows, length if depth == run else dims.ceil_divide(length, run) * depth

    def compute(kernel: Kernel, item: Operand) -> None:
        row, column = kernel.split(item, shape)
        column = column if depth == run else column // depth * run + column % depth
        left = column - column % (run * WAYS) if run * WAYS < _ALL else 0
        origin, exists = row * kernel.size(length), depth == run or kernel.below(column, length)
        own, rank = keys(kernel, origin + column, exists), 0
        for start in range(0, min(run * WAYS, _ALL), run):
            if dims.never_negative(start - length):
                break
            smaller = 0
            for step in (depth >> shift for shift in range(depth.bit_length())):
                probe = left + (smaller + (start + step - 1))
                valid = kernel.all(kernel.below(smaller, depth), kernel.below(probe, length))
                other = keys(kernel, origin + probe, valid)
                is_less = kernel.call("less_long", other, own)
                if has_ties:
                    is_before = kernel.call("less_equal_long", other, own)
                    is_less = kernel.select(kernel.call("below", probe, column), is_before, is_less)
                smaller = smaller + kernel.select(valid, is_less, 0) * step
            rank = rank + smaller
        stays = kernel.all(exists, wanted == _ALL or kernel.below(rank, wanted))
        kernel.write(merged, Place([(origin + left + rank, 2)], 1, stays), [own])

    return each_item(target, "sort", math.prod(shape), compute)


def sort(target: Target, primitive: Sort) -> Iterator[Dispatch]:
    x, output = primitive.x, primitive.output
    is_wide = x.dtype == INT64

    def ordered(key: Operand) -> Operand:
        return -1 - key if primitive.descending else key

    def unsorted(kernel: Kernel, position: Operand, valid: Operand) -> Operand:
        element = kernel.read(x, Place([(position, 2)], 1, valid))[0]
        if is_wide:
            return ordered(element)
        column = kernel.split(position, x.shape)[1]
        # The greatest rank is the first greatest element, and holds its position's complement.
        if primitive.descending:
            return -1 - kernel.call(f"ranked_{KINDS[x.dtype]}", element, 1, column)
        return kernel.call(f"ranked_{KINDS[x.dtype]}", element, 1, -1 - column)

    wanted = _ALL if output.shape == x.shape else 1
    while wanted < _ALL and output.shape[1] > wanted:
        wanted = min(wanted * WAYS, _ALL)
    keys = yield from sort_keys(target, unsorted, x.shape, wanted, has_ties=is_wide)

    def compute(kernel: Kernel, item: Operand) -> None:
        row, column = kernel.split(item, output.shape)
        key = keys(kernel, row * kernel.size(x.shape[1]) + column, True)
        source = kernel.call("cast_long_int", key)
        if is_wide:
            lanes = [ordered(key)]
        elif output.dtype == INT64:
            lanes = [kernel.call("cast_int_long", source)]
        else:
            lanes = kernel.read(x, Place([(row, 1), (source, 1)]))
        kernel.write(output, Place([(item, 2)]), lanes)

    yield each_item(target, "sort", output.size, compute)


def nonzero(target: Target, primitive: Nonzero) -> Iterator[Dispatch]:
    """A running count says where each position goes."""
    mask, output = primitive.x, primitive.output
    ones, counts = (View.temporary(INT32, (1, mask.size, 1)) for _ in range(2))

    def widen(kernel: Kernel, item: Operand) -> None:
        kernel.write(ones, Place([(item, 3)]), kernel.read(mask, Place([(item, 1)])))

    def place(kernel: Kernel, item: Operand) -> None:
        own = Place([(item, 3)], 1, kernel.below(item, mask.size))
        holds, rank = kernel.call("holds", *kernel.read(ones, own)), kernel.read(counts, own)[0] - 1
        fits = kernel.all(holds, kernel.below(rank, output.size))
        kernel.write(output, Place([(rank, 1)], 1, fits), [kernel.call("cast_int_long", item)])
        total = kernel.read(counts, Place([(kernel.size(mask.size - 1), 3)]))[0]
        is_past = kernel.call("fails", kernel.call("below", item, total))
        is_padding = kernel.all(is_past, kernel.below(item, output.size))
        kernel.write(output, Place([(item, 1)], 1, is_padding), [kernel.call("cast_int_long", 0)])

    yield each_item(target, "nonzero", mask.size, widen)
    yield from running(target, ones, counts, "cumsum")
    yield each_item(target, "nonzero", dims.maximum(mask.size, output.size), place)
