"""Scatters. Sorting brings the updates to one place together, so one thread applies them in order.

An update's *key* holds its place above its number, so no two keys are equal.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from xgraph.compiler.lower.primitives import Scatter
from xgraph.compiler.lower.view import at_least_rank, coalesce
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.ir.dtypes import INT64, WIDE
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.elementwise import as_bits
from xgraph.vulkan.kernels.items import in_batches
from xgraph.vulkan.kernels.lookup import checked_index
from xgraph.vulkan.kernels.sort import WAYS, Keys, sort_keys
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import KINDS, decode, encode

#: The updates that are sorted together and applied by one dispatch. It bounds a thread's loop.
_BATCH = WAYS**5
_THREADS = 128


def scatter(target: Target, primitive: Scatter) -> Iterator[Dispatch]:
    count, unsorted = primitive.count, functools.partial(_unsorted_key, primitive)
    keys = yield from sort_keys(target, unsorted, (1, count), longest_run=_BATCH)
    for own, start, size in in_batches(target, count, _BATCH):
        yield _apply_batch(own, primitive, keys, start, size)


def _unsorted_key(primitive: Scatter, kernel: Kernel, number: Operand, valid: Operand) -> Operand:
    place = 0
    for axis in primitive.axes:
        index = checked_index(kernel, axis.indices, Place([(number, 1)], 1, valid), axis.limit)
        place = place * kernel.size(axis.limit) + index
    return kernel.call("join_words", number, place)


def _apply_batch(target: Target, primitive: Scatter, keys: Keys, start: Dim, size: Dim) -> Dispatch:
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
