"""Fused attention, which never stores the scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from xgraph.ir.dtypes import FLOAT16, FLOAT32
from xgraph.lower.primitives import Attention
from xgraph.lower.view import View
from xgraph.vulkan.device import aligned
from xgraph.vulkan.kernel import EXTREMES_BYTES, Dispatch, Kernel, Place, Target
from xgraph.vulkan.kernels.elementwise import each_item
from xgraph.vulkan.kernels.workgroup import addressable, define_matrices
from xgraph.vulkan.spirv import Lanes, Operand

_THREADS = 128
#: Wider heads would spill the matrix form's registers.
_MOST_MATRIX_CHANNELS = 128
_FEWEST_KEYS, _MOST_PARTS = 256, 16


def attention(target: Target, primitive: Attention) -> Iterator[Dispatch]:
    batch, heads = primitive.x.shape[:2]

    def by_query_head(view: View) -> View:
        shape = batch, view.shape[1], heads // view.shape[1], *view.shape[2:]
        return view.restrided(shape, (*view.strides[:2], 0, *view.strides[2:]))

    views = [primitive.x, *map(by_query_head, (primitive.key, primitive.value)), primitive.output]
    narrow = max(view.shape[-1] for view in views) <= _MOST_MATRIX_CHANNELS
    # Matrix units round the softmax's weights to float16, so the precision must allow that.
    matrices = addressable(target, views) if narrow and target.half else None
    # Few queries leave the device idle, unless workgroups share the keys out.
    busy = batch * heads * -(-primitive.x.shape[2] // 8)
    parts = min(4 * target.cores // busy, primitive.key.shape[2] // _FEWEST_KEYS, _MOST_PARTS)
    if matrices and parts <= 1:
        yield _by_matrices(target, primitive, matrices)
    else:
        yield from _staged(target, primitive, views, max(parts, 1))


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
    chunks = 9 * (queries + keys) + keys * across
    return 16 * chunks + 20 * queries * (across + 1) + EXTREMES_BYTES


def _staged(
    target: Target, primitive: Attention, views: list[View], parts: int
) -> Iterator[Dispatch]:
    query, key, value, output = views
    layouts = (16, 4), (16, 2), (16, 1), (8, 1)
    fits = [layout for layout in layouts if _shared_bytes(*layout) <= target.info.max_shared_bytes]
    rows_per_core = math.prod(query.shape[:3]) // target.cores
    across, each = next((f for f in fits if _THREADS // f[0] * f[1] <= rows_per_core), fits[-2:][0])
    block, span = _THREADS // across * each, 4 * across
    kernel = Kernel(target, "attention", _THREADS, ACROSS=across, ROWS_EACH=each)

    def load(view: View, tile: tuple[int, int], *at: Operand) -> Lanes:
        return kernel.read(view, _place(kernel, view, tile, *at))

    kernel.define("channel_count", lambda: kernel.size(max(query.shape[3], 1)))
    kernel.define("load_query", functools.partial(load, query, (block, 32)))
    kernel.define("load_key", functools.partial(load, key, (span, 32)))
    kernel.define("load_value", functools.partial(load, value, (span, span)))

    share = aligned(-(-key.shape[-2] // parts), span)
    means, totals = (
        View.temporary(FLOAT32, (parts, *output.shape[:3], n)) for n in (output.shape[3], 2)
    )
    kernel.define("first_key", lambda group: group % kernel.size(parts) * kernel.size(share))

    @kernel.hook
    def store(
        head: Operand, row: Operand, channel: Operand, lanes: Lanes, first: Operand, total: Lanes
    ) -> None:
        at = _place(kernel, output, (block, span), head, row, channel)
        if parts == 1:
            kernel.write(output, at, lanes)
            return
        where = [(first // kernel.size(share), 1), *at.coordinates]
        kernel.write(means, at._replace(coordinates=where), lanes)
        once = kernel.all(at.valid, kernel.below(channel, 1))
        kernel.write(totals, Place([*where[:3], (0, 1)], 2, once), total)

    yield kernel.dispatch(
        "attention", _define_scores(kernel, primitive, block, span, span, parts, share)
    )
    if parts > 1:
        yield _merged(target, means, totals, output)


def _merged(target: Target, means: View, totals: View, output: View) -> Dispatch:
    """Averages the results for each part of the keys, by their weight in the whole softmax."""
    shape = math.prod(output.shape[:3]), -(-output.shape[3] // 4)

    def compute(kernel: Kernel, item: Operand) -> None:
        row, chunk = kernel.split(item, shape)
        parts = [[(part, 1), (row, 3)] for part in range(means.shape[0])]
        pairs = [kernel.read(totals, Place([*at, (0, 1)], 2)) for at in parts]
        top = functools.reduce(functools.partial(kernel.op, "maximum"), [pair[0] for pair in pairs])
        weights = [kernel.call("part_weight", *pair, top) for pair in pairs]
        total, sums = sum(weights), [0] * 4
        for at, weight in zip(parts, weights, strict=True):
            lanes = kernel.read(means, Place([*at, (chunk * 4, 1)], 4))
            sums = [
                kernel.op("multiply_add", weight, *two) for two in zip(lanes, sums, strict=True)
            ]
        divisor = kernel.select(kernel.op("matches", total, 0), 1.0, total)
        kernel.write(
            output,
            Place([(row, 3), (chunk * 4, 1)], 4),
            [kernel.op("divide", x, divisor) for x in sums],
        )

    return each_item(target, "merge", math.prod(shape), compute)


def _place(
    kernel: Kernel, view: View, tile: tuple[int, int], head: Operand, y: Operand, x: Operand
) -> Place:
    inside = map(kernel.below, (y, x), view.shape[-2:], tile)
    return Place([(head, len(view.shape) - 2), (y, 1), (x, 1)], 4, kernel.all(*inside))


def _define_scores(
    kernel: Kernel,
    primitive: Attention,
    block: int,
    span: int,
    width: int,
    parts: int = 1,
    share: int = 0,
) -> int:
    """Gives each workgroup `block` queries, `width` outputs and one of the `parts` of the keys.

    A part has `share` keys, and is taken `span` at a time. Returns the number of workgroups.
    """
    batch, heads, rows, channels = primitive.output.shape
    keys = primitive.key.shape[2]
    grid = batch * heads, -(-rows // block), -(-channels // width), parts
    kernel.define("group_count", lambda: kernel.size(math.prod(grid)))

    @kernel.hook
    def locate(group: Operand) -> Lanes:
        head, row, column, part = kernel.split(group, grid)
        seen = kernel.size(keys)
        if parts > 1:
            seen = kernel.call("minimum_int", seen, (part + 1) * kernel.size(share))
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
