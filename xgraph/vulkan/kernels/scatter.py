"""Scatters. Sorting brings the updates to one place together, so one thread applies them in order.

An update's *key* holds its place above its number, so no two keys are equal.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import attrs

from xgraph.compiler.lower.primitives import Scatter
from xgraph.compiler.lower.view import View, at_least_rank, coalesce
from xgraph.ir import dims
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.ir.dtypes import INT64, WIDE
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.elementwise import as_bits
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.kernels.lookup import checked_index
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import KINDS, decode, encode

#: A pass of the sort merges this many runs.
_WAYS = 8
#: The updates that are sorted together and applied by one dispatch. It bounds a thread's loop.
_BATCH = _WAYS**5
_THREADS = 128

#: Gives the key at a position, if that is valid.
_Keys = Callable[[Kernel, Operand, Operand], Operand]


def scatter(target: Target, primitive: Scatter) -> Iterator[Dispatch]:
    count, run = primitive.count, 1
    keys: _Keys = functools.partial(_unsorted_key, primitive)
    while run < _BATCH and count > run:
        merged = View.temporary(INT64, (count,))
        yield _merge_runs(target, keys, run, merged)
        keys, run = functools.partial(_stored_key, merged), run * _WAYS
    # Doubling lets one program serve a wide range of counts. The last batches may be empty.
    batches = ceil_divide(count, _BATCH) if isinstance(count, int) else 1
    while count > batches * _BATCH:
        batches *= 2
    if batches > 1:
        target = attrs.evolve(target, shares_shaders=True)
    for start in range(0, batches * _BATCH, _BATCH):
        size = count if batches == 1 else dims.minimum(dims.maximum(count - start, 0), _BATCH)
        yield _apply_batch(target, primitive, keys, start, size)


def _unsorted_key(primitive: Scatter, kernel: Kernel, number: Operand, valid: Operand) -> Operand:
    place = 0
    for axis in primitive.axes:
        index = checked_index(kernel, axis.indices, Place([(number, 1)], 1, valid), axis.limit)
        place = place * kernel.size(axis.limit) + index
    return kernel.call("join_words", number, place)


def _stored_key(keys: View, kernel: Kernel, position: Operand, valid: Operand) -> Operand:
    return kernel.read(keys, Place([(position, 1)], 1, valid))[0]


def _merge_runs(target: Target, keys: _Keys, run: int, merged: View) -> Dispatch:
    """A key's new position is the count of smaller ones, found by bisecting each sorted run."""

    def compute(kernel: Kernel, item: Operand) -> None:
        own, first = keys(kernel, item, True), item - item % (run * _WAYS)
        position = first
        for start in range(0, run * _WAYS, run):
            if dims.never_negative(start - merged.size):
                break
            smaller = 0
            for step in (run >> shift for shift in range(run.bit_length())):
                probe = first + (smaller + (start + step - 1))
                valid = kernel.all(kernel.below(smaller, run), kernel.below(probe, merged.size))
                is_less = kernel.call("less_long", keys(kernel, probe, valid), own)
                smaller = smaller + kernel.select(valid, is_less, 0) * step
            position = position + smaller
        kernel.write(merged, Place([(position, 1)]), [own])

    return each_item(target, "sort", merged.size, compute)


def _apply_batch(
    target: Target, primitive: Scatter, keys: _Keys, start: int, size: Dim
) -> Dispatch:
    views = [primitive.output, primitive.first_update]
    if primitive.combine == "set":
        views = as_bits(target, views)
    output, update = (at_least_rank(view, 1) for view in coalesce(views))
    rank, axes, dtype = len(output.shape), primitive.axes, output.dtype
    lanes = 1 if output.size == 1 else 2 if dtype == INT64 else 4
    shape = size, ceil_divide(output.size, lanes)
    output = output.restrided(
        (*(axis.limit for axis in axes), *output.shape),
        (*(axis.stride for axis in axes), *output.strides),
    )
    updates = update.restrided(
        (primitive.count, *update.shape), (primitive.updates.strides[0], *update.strides)
    )
    threads = target.threads(_THREADS)
    kernel = Kernel(target, "scatter", threads)

    def key(item: Operand, turn: Operand) -> tuple[Operand, Operand, Operand]:
        """Whether there is a key `turn` positions after the item's, its number and its place."""
        position = kernel.split(item, shape)[0] + turn
        valid = kernel.below(position, size)
        found = keys(kernel, position + kernel.size(start), valid)
        return valid, *kernel.call("split_words", found)

    def chunk(item: Operand, row: Operand, row_axes: int) -> Place:
        return Place([(row, row_axes), (kernel.split(item, shape)[1] * lanes, rank)], lanes)

    def words_of(values: Lanes) -> Lanes:
        return [*encode(kernel, dtype, values), 0, 0, 0][:4]

    @kernel.hook
    def has_turn(item: Operand, turn: Operand) -> Operand:
        def shares_place(turn: Operand) -> Operand:
            valid, _, place = key(item, turn)
            return kernel.all(valid, kernel.call("matches_int", place, key(item, 0)[2]))

        if primitive.combine == "set":
            return kernel.all(kernel.below(turn, 1), kernel.call("fails", shares_place(1)))
        return kernel.all(shares_place(turn), kernel.call("fails", shares_place(-1)))

    @kernel.hook
    def load(item: Operand) -> Lanes:
        if primitive.combine == "set":
            kernel.pointer(output.buffer)  # Counting as a reader orders it after earlier writers.
            return [0] * 4
        return words_of(kernel.read(output, chunk(item, key(item, 0)[2], len(axes))))

    @kernel.hook
    def updated(item: Operand, turn: Operand, words: Lanes) -> Lanes:
        values = kernel.read(updates, chunk(item, key(item, turn)[1], 1))
        if primitive.combine != "set":
            op = f"{primitive.combine}_{KINDS[WIDE[dtype]]}"
            values = kernel.lanewise(op, decode(kernel, dtype, words, lanes)[:lanes], values)
        return words_of(values)

    @kernel.hook
    def store(item: Operand, words: Lanes) -> None:
        values = decode(kernel, dtype, words, lanes)[:lanes]
        kernel.write(output, chunk(item, key(item, 0)[2], len(axes)), values)

    kernel.define("item_count", lambda: kernel.size(shape[0] * shape[1]))
    return kernel.dispatch("scatter", ceil_divide(shape[0] * shape[1], threads))
