"""Fused attention, which never stores the scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from xgraph.lower.primitives import Attention
from xgraph.lower.view import View
from xgraph.vulkan.kernel import Dispatch, Kernel, Place, Target
from xgraph.vulkan.spirv import Operand


def _shared_bytes(across: int, queries: int) -> int:
    """The size of the arrays that attention.glsl declares."""
    keys = 4 * across
    return 16 * (9 * (queries + keys) + keys * across) + 20 * queries * (across + 1)


def attention(target: Target, primitive: Attention) -> Iterator[Dispatch]:
    query, output = primitive.x, primitive.output
    batch, heads, rows, channels = query.shape
    shared_heads, keys, width = primitive.value.shape[1:]
    fits = [
        (across, threads, each)
        for across, threads, each in ((16, 128, 4), (16, 128, 2), (16, 128, 1), (8, 128, 1))
        if _shared_bytes(across, threads // across * each) <= target.info.max_shared_bytes
    ]
    across, threads, each = next(
        (fit for fit in fits if batch * heads * rows >= target.cores * fit[1] // fit[0] * fit[2]),
        fits[-2:][0],
    )
    block, span = threads // across * each, 4 * across
    grid = batch * heads, -(-rows // block), -(-width // span)
    kernel = Kernel(target, "attention", threads, ACROSS=across, ROWS_EACH=each)

    def by_query_head(view: View) -> View:
        shape = batch, shared_heads, heads // shared_heads, *view.shape[2:]
        return view.restrided(shape, (*view.strides[:2], 0, *view.strides[2:]))

    def place(view: View, tile: tuple[int, int], head: Operand, y: Operand, x: Operand) -> Place:
        inside = map(kernel.below, (y, x), view.shape[-2:], tile)
        return Place([(head, len(view.shape) - 2), (y, 1), (x, 1)], 4, kernel.all(*inside))

    def load(view: View, tile: tuple[int, int], *at: Operand) -> list[Operand]:
        return kernel.read(view, place(view, tile, *at))

    kernel.define("group_count", lambda: kernel.size(math.prod(grid)))
    kernel.define("channel_count", lambda: kernel.size(max(channels, 1)))
    kernel.define("load_query", functools.partial(load, query, (block, 32)))
    kernel.define("load_key", functools.partial(load, by_query_head(primitive.key), (span, 32)))
    kernel.define(
        "load_value", functools.partial(load, by_query_head(primitive.value), (span, span))
    )

    @kernel.hook
    def locate(group: Operand) -> list[Operand]:
        head, row, column = kernel.split(group, grid)
        seen = kernel.size(keys)
        if primitive.causal:
            seen = kernel.call("minimum_int", seen, (row + 1) * block)
        return [head, row * block, column * span, seen]

    @kernel.hook
    def score(head: Operand, row: Operand, key: Operand, product: Operand) -> Operand:
        value, visible = product * primitive.scale, kernel.below(key, keys, span)
        if primitive.mask is not None:
            at = place(primitive.mask, (block, span), head, row, key)
            value = value + kernel.read(primitive.mask, at._replace(lanes=1))[0]
        if primitive.causal:
            visible = kernel.all(visible, kernel.call("below", key, row + 1))
        return kernel.select(visible, value, -math.inf)

    @kernel.hook
    def store(head: Operand, row: Operand, channel: Operand, lanes: list[Operand]) -> None:
        kernel.write(output, place(output, (block, span), head, row, channel), lanes)

    yield kernel.dispatch("attention", math.prod(grid))
