"""Fused attention, which never stores the scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from xgraph.ir.dtypes import FLOAT16
from xgraph.lower.primitives import Attention
from xgraph.lower.view import View
from xgraph.vulkan.device import aligned
from xgraph.vulkan.kernel import Dispatch, Kernel, Place, Target
from xgraph.vulkan.kernels.workgroup import addressable, define_matrices
from xgraph.vulkan.spirv import Operand

_THREADS = 128
#: Wider heads would spill the matrix form's registers.
_MOST_MATRIX_CHANNELS = 128


def attention(target: Target, primitive: Attention) -> Iterator[Dispatch]:
    batch, heads = primitive.x.shape[:2]

    def by_query_head(view: View) -> View:
        shape = batch, view.shape[1], heads // view.shape[1], *view.shape[2:]
        return view.restrided(shape, (*view.strides[:2], 0, *view.strides[2:]))

    views = [primitive.x, *map(by_query_head, (primitive.key, primitive.value)), primitive.output]
    narrow = max(view.shape[-1] for view in views) <= _MOST_MATRIX_CHANNELS
    # Matrix units round the softmax's weights to float16, so the precision must allow that.
    matrices = addressable(target, views) if narrow and target.half else None
    yield (
        _by_matrices(target, primitive, matrices) if matrices else _staged(target, primitive, views)
    )


def _by_matrices(target: Target, primitive: Attention, matrices: list[View]) -> Dispatch:
    batch, heads, rows, channels = primitive.x.shape
    keys, width = primitive.value.shape[2:]
    block = 64 if batch * heads * rows >= 64 * target.cores else 32
    span = 64 if block == 64 or max(channels, width) > 64 else min(aligned(keys, 64), 128)
    whole = not (rows % block or keys % span or channels % 32 or width % 32)
    kernel = Kernel(
        target,
        "attention_workgroup" + "_whole" * whole,
        _THREADS,
        QUERIES=block,
        KEYS=span,
        DEPTH=aligned(channels, 32),
        WIDTH=aligned(width, 32),
        HALF_OUTPUT=matrices[-1].dtype == FLOAT16,
    )
    define_matrices(kernel, matrices, (rows, keys, channels, width))
    groups = _define_scores(kernel, primitive, block, span, width)
    return kernel.dispatch("attention float16 workgroup", groups, "float16")


def _shared_bytes(across: int, rows_each: int) -> int:
    """The size of the arrays that attention.glsl declares."""
    queries, keys = _THREADS // across * rows_each, 4 * across
    return 16 * (9 * (queries + keys) + keys * across) + 20 * queries * (across + 1)


def _staged(target: Target, primitive: Attention, views: list[View]) -> Dispatch:
    query, key, value, output = views
    layouts = (16, 4), (16, 2), (16, 1), (8, 1)
    fits = [layout for layout in layouts if _shared_bytes(*layout) <= target.info.max_shared_bytes]
    rows_per_core = math.prod(query.shape[:3]) // target.cores
    across, each = next((f for f in fits if _THREADS // f[0] * f[1] <= rows_per_core), fits[-2:][0])
    block, span = _THREADS // across * each, 4 * across
    kernel = Kernel(target, "attention", _THREADS, ACROSS=across, ROWS_EACH=each)

    def load(view: View, tile: tuple[int, int], *at: Operand) -> list[Operand]:
        return kernel.read(view, _place(kernel, view, tile, *at))

    kernel.define("channel_count", lambda: kernel.size(max(query.shape[3], 1)))
    kernel.define("load_query", functools.partial(load, query, (block, 32)))
    kernel.define("load_key", functools.partial(load, key, (span, 32)))
    kernel.define("load_value", functools.partial(load, value, (span, span)))

    @kernel.hook
    def store(head: Operand, row: Operand, channel: Operand, lanes: list[Operand]) -> None:
        kernel.write(output, _place(kernel, output, (block, span), head, row, channel), lanes)

    return kernel.dispatch("attention", _define_scores(kernel, primitive, block, span, span))


def _place(
    kernel: Kernel, view: View, tile: tuple[int, int], head: Operand, y: Operand, x: Operand
) -> Place:
    inside = map(kernel.below, (y, x), view.shape[-2:], tile)
    return Place([(head, len(view.shape) - 2), (y, 1), (x, 1)], 4, kernel.all(*inside))


def _define_scores(kernel: Kernel, primitive: Attention, block: int, span: int, width: int) -> int:
    """For workgroups of `block` queries and `width` outputs, `span` keys at a time. Counts them."""
    batch, heads, rows, channels = primitive.output.shape
    keys, grid = primitive.key.shape[2], (batch * heads, -(-rows // block), -(-channels // width))
    kernel.define("group_count", lambda: kernel.size(math.prod(grid)))

    @kernel.hook
    def locate(group: Operand) -> list[Operand]:
        head, row, column = kernel.split(group, grid)
        seen = kernel.size(keys)
        if primitive.causal:
            seen = kernel.call("minimum_int", seen, (row + 1) * block)
        return [head, row * block, column * width, seen]

    @kernel.hook
    def score(head: Operand, row: Operand, key: Operand, product: Operand) -> Operand:
        value = kernel.call("multiply_float", product, primitive.scale)
        visible = kernel.below(key, keys, span)
        if primitive.mask is not None:
            at = _place(kernel, primitive.mask, (block, span), head, row, key)
            value = value + kernel.read(primitive.mask, at._replace(lanes=1))[0]
        if primitive.causal:
            visible = kernel.all(visible, kernel.call("below", key, row + 1))
        return kernel.select(visible, value, -math.inf)

    return math.prod(grid)
