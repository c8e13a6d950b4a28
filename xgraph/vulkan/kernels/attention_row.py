"""Attention for a single query, as in decoding, where reading the cache takes the time."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from xgraph.compiler.guards import typical
from xgraph.compiler.lower.primitives import Attention
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dims import ceil_divide
from xgraph.ir.dtypes import FLOAT32
from xgraph.vulkan.dispatch import Dispatch, Target, power_of_two
from xgraph.vulkan.kernels.attention import Sharing, define_scores, merged, splits_on_matrix_units
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import decode

#: The heads of one workgroup, and the bytes of a key that one thread takes.
_HEADS, _CHUNK = 4, 16
_THREADS, _KEYS_EACH, _MOST_ACROSS = 256, 4, 32
#: Nine chunks for each eight of results, and the scores.
_SHARED_BYTES_EACH = 176
#: Up to this many rounds over the keys cost less than a second dispatch, which merges parts.
_FEW_ROUNDS = 4
_MOST_PARTS = 32
#: Each addition rounds, so a part takes about this many rounds at most.
_LONGEST_CHAIN = 64


def _across(primitive: Attention, size: int) -> int:
    """How many threads share a key whose channels take this many bytes each."""
    widest = max(int(primitive.key.shape[3]), int(primitive.value.shape[3]), 1)
    return power_of_two(2 * ceil_divide(widest * size, _CHUNK) - 1)


def takes_one_row(target: Target, primitive: Attention) -> bool:
    key, value = map(target.stored, (primitive.key, primitive.value))
    return (
        primitive.x.shape[2] == 1
        and primitive.diagonal is None
        and dims.is_static((primitive.x.shape[1], key.shape[1], key.shape[3], value.shape[3]))
        and key.shape[1] == value.shape[1]
        and key.dtype.itemsize == value.dtype.itemsize
        and _across(primitive, key.dtype.itemsize) <= _MOST_ACROSS
        and not splits_on_matrix_units(target, primitive)
    )


def attention_row(target: Target, primitive: Attention) -> Iterator[Dispatch]:
    query, key, value, output = primitive.x, primitive.key, primitive.value, primitive.output
    (batch, shared_heads, keys, _), size = key.shape, target.stored(key).dtype.itemsize
    sharing, across = int(query.shape[1]) // int(shared_heads), _across(primitive, size)
    lanes = next(n for n in range(_HEADS, 0, -1) if sharing % n == 0)
    room = power_of_two(target.info.max_shared_bytes // _SHARED_BYTES_EACH)
    threads = min(target.threads(_THREADS), room)
    across = max(across, 8)
    span, teams = threads // across * _KEYS_EACH, batch * query.shape[1] // lanes
    parts = 1
    if keys > _FEW_ROUNDS * span:
        filling = target.cores // typical(teams)
        parts = max(min(filling, _MOST_PARTS), 1)
        if keys > parts * span * _LONGEST_CHAIN:
            parts = max(parts, ceil_divide(typical(keys), span * _LONGEST_CHAIN))
    share = ceil_divide(keys, parts)
    settings = {"ACROSS": across, "FOURS": _CHUNK // size // 4, "KEYS_EACH": _KEYS_EACH}
    kernel = Kernel(target, "attention_row", threads, **settings)
    define_scores(kernel, primitive, 1, span, Sharing(parts=parts))
    kernel.define("group_count", lambda: kernel.size(teams * parts))
    kernel.define("head_count", lambda: lanes)

    @kernel.hook
    def locate(group: Operand) -> Lanes:
        first = group % kernel.size(parts) * kernel.size(share)
        end = kernel.call("minimum_int", first + kernel.size(share), kernel.size(keys))
        return [group // kernel.size(parts) * lanes, first, end]

    @kernel.hook
    def load_query(head: Operand, lane: Operand, channel: Operand) -> Lanes:
        valid = kernel.all(kernel.below(lane, lanes), kernel.below(channel, query.shape[3]))
        return kernel.read(query, Place([(head + lane, 3), (channel, 1)], 4, valid))

    def load(view: View, head: Operand, row: Operand, channel: Operand, valid: Operand) -> Lanes:
        valid = kernel.all(valid, kernel.below(channel, view.shape[3], across * _CHUNK // size))
        place = Place([(head // sharing, 2), (row, 1), (channel, 1)], _CHUNK // size, valid)
        return kernel.read_words(view, place, target.stored(view).dtype)

    def decoded(view: View, chunk: Lanes, four: Operand) -> Lanes:
        if size == 2:
            chunk = [kernel.select(kernel.below(four, 1), chunk[i], chunk[i + 2]) for i in (0, 1)]
        return decode(kernel, target.stored(view).dtype, chunk, 4)

    for name, view in ("key", key), ("value", value):
        kernel.define(f"load_{name}", functools.partial(load, view))
        kernel.define(f"decode_{name}", functools.partial(decoded, view))
    means, totals = (
        View.temporary(FLOAT32, (parts, *output.shape[:3], n)) for n in (output.shape[3], 2)
    )

    @kernel.hook
    def store(group: Operand, lane: Operand, channel: Operand, mean: Operand, total: Lanes) -> None:
        team, part = kernel.split(group, (teams, parts))
        at, inside = (
            [(team * lanes + lane, 3), (channel, 1)],
            kernel.below(channel, output.shape[3]),
        )
        if parts == 1:
            kernel.write(output, Place(at, 1, inside), [mean])
            return
        kernel.write(means, Place([(part, 1), *at], 1, inside), [mean])
        kernel.write(totals, Place([(part, 1), at[0], (0, 1)], 2, kernel.below(channel, 1)), total)

    yield kernel.dispatch("attention row", teams * parts)
    if parts > 1:
        yield merged(target, means, totals, output, primitive.softmax == "plain")
