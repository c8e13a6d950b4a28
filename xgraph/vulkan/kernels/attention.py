"""Fused attention, which never stores the scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from xgraph.compiler.guards import typical
from xgraph.compiler.lower.primitives import Attention
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dims import Dim, ceil_divide, round_up
from xgraph.ir.dtypes import FLOAT16, FLOAT32
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.shaders.kernel import EXTREMES_BYTES, Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand

_THREADS = 128
#: Wider heads would spill the matrix form's registers.
_MOST_MATRIX_CHANNELS = 128
_FEWEST_KEYS, _MOST_PARTS = 256, 16
#: Each addition rounds, so more keys than this are summed in blocks.
_LONGEST_CHAIN, _BLOCK_KEYS = 2048, 256
#: The shared memory of both templates' flags and extremes, with padding.
_SPARE_BYTES = 16 + EXTREMES_BYTES


def attention(target: Target, primitive: Attention) -> Iterator[Dispatch]:
    batch, heads = primitive.x.shape[:2]

    def by_query_head(view: View) -> View:
        shape = batch, view.shape[1], heads // view.shape[1], *view.shape[2:]
        return view.restrided(shape, (*view.strides[:2], 0, *view.strides[2:]))

    views = [primitive.x, *map(by_query_head, (primitive.key, primitive.value)), primitive.output]
    # Few queries leave the device idle, unless workgroups share the keys out.
    busy = typical(batch * heads * ceil_divide(primitive.x.shape[2], 8))
    parts = min(
        4 * target.cores // busy, typical(primitive.key.shape[2]) // _FEWEST_KEYS, _MOST_PARTS
    )
    # Matrix units round the softmax's weights to float16, so the precision must allow that.
    if target.half and parts <= 1 and (layout := _matrix_layout(target, primitive)):
        yield _by_matrices(target, primitive, views, layout)
    else:
        yield from _staged(target, primitive, views, max(parts, 1))


class _Layout(NamedTuple):
    """The settings of attention_matrix.glsl."""

    subgroups: int
    down: int
    keys: int
    depth: int
    width: int

    def queries(self, info: DeviceInfo) -> int:
        return self.subgroups * self.down * info.matrix_shape[0]

    def staged_chunks(self, info: DeviceInfo) -> int:
        key, value, queries = self.depth // 8 | 1, self.width // 8 | 1, self.queries(info)
        one_round = self.keys * (key + value)
        return max(one_round + max(one_round, queries * key), queries * (self.width // 4 | 1))

    def registers(self, info: DeviceInfo, masked: bool) -> float:
        """About how many a lane needs: for its fragments, and for the next round's loads."""
        m, n, _ = info.matrix_shape
        per_query = self.depth / 2 + self.keys * (1 + masked) + self.width + 2 * n
        loads = self.keys * (self.depth + self.width) / 2 / self.subgroups
        return (self.down * m * per_query + loads) / info.subgroup_size

    def fits(self, info: DeviceInfo, masked: bool) -> bool:
        if self.registers(info, masked) > info.matrix_registers:
            return False
        scratch = 6 * self.subgroups * math.prod(info.matrix_shape[:2])
        shared = 16 * self.staged_chunks(info) + scratch * (info.tier == "cooperative_matrix")
        threads = self.subgroups * info.subgroup_size
        return shared + _SPARE_BYTES <= info.max_shared_bytes and threads <= info.max_threads


def _matrix_layout(target: Target, primitive: Attention) -> _Layout | None:
    info, (m, n, k) = target.info, target.info.matrix_shape
    channels = [view.shape[-1] or 1 for view in (primitive.key, primitive.value)]
    if (
        info.tier == "plain"
        or n != k
        or not dims.is_static(channels)
        or max(channels) > _MOST_MATRIX_CHANNELS
    ):
        return None
    depth, width = (round_up(count, n) for count in channels)
    if info.kind == "cpu":  # It spends longer on compiling a large layout than that could save.
        return _Layout(2, 2, 2 * n, depth, width)
    # Two fragments of queries halve the reads of shared memory, if registers and rows abound.
    rows = typical(primitive.x.shape[2])
    fills = rows >= 8 * m and typical(math.prod(primitive.x.shape[:3])) >= 16 * m * target.cores
    masked = primitive.mask is not None
    sees_all = not masked and primitive.diagonal is None
    doubled = fills and sees_all and depth + width <= _MOST_MATRIX_CHANNELS
    shapes = [(4, 2, 64)] * doubled + [(4, 1, 64), (4, 1, 32), (2, 1, 16)]
    layouts = (_Layout(*shape, depth, width) for shape in shapes)
    return next((layout for layout in layouts if layout.fits(info, masked)), None)


def _by_matrices(
    target: Target, primitive: Attention, views: list[View], layout: _Layout
) -> Dispatch:
    info, block = target.info, layout.queries(target.info)
    kernel = Kernel(
        target,
        "attention_matrix" + "2" * (info.tier == "cooperative_matrix2"),
        layout.subgroups * info.subgroup_size,
        M=info.matrix_shape[0],
        N=info.matrix_shape[1],
        MASKED=primitive.mask is not None,
        SHARED_CHUNKS=layout.staged_chunks(info),
        **{name.upper(): value for name, value in layout._asdict().items()},
    )

    def load(view: View, tile: tuple[int, int], *at: Operand) -> Lanes:
        return kernel.read_words(view, _place(kernel, view, tile, *at)._replace(lanes=8), FLOAT16)

    @kernel.hook
    def store(head: Operand, row: Operand, channel: Operand, lanes: Lanes) -> None:
        at = _place(kernel, views[3], (block, layout.width), head, row, channel)
        kernel.write(views[3], at, lanes)

    kernel.define("load_query", functools.partial(load, views[0], (block, layout.depth)))
    kernel.define("load_key", functools.partial(load, views[1], (layout.keys, layout.depth)))
    kernel.define("load_value", functools.partial(load, views[2], (layout.keys, layout.width)))
    groups = _define_grid(kernel, primitive, block, layout.keys, layout.width)
    return kernel.dispatch("attention float16", groups, "float16")


def _shared_bytes(across: int, rows_each: int) -> int:
    """The size of the arrays that attention.glsl declares."""
    queries, keys = _THREADS // across * rows_each, 4 * across
    chunks = 9 * (queries + keys) + keys * across
    return 16 * chunks + 20 * queries * (across + 1) + _SPARE_BYTES


def _staged(
    target: Target, primitive: Attention, views: list[View], parts: int
) -> Iterator[Dispatch]:
    query, key, value, output = views
    layouts = (16, 4), (16, 2), (16, 1), (8, 1)
    fits = [layout for layout in layouts if _shared_bytes(*layout) <= target.info.max_shared_bytes]
    rows_per_core = typical(math.prod(query.shape[:3])) // target.cores
    # The most queries to a workgroup that still fill the device, or else nearly the fewest.
    filling = [
        (across, each) for across, each in fits if _THREADS // across * each <= rows_per_core
    ]
    across, each = (filling or fits[-2:])[0]
    block, span = _THREADS // across * each, 4 * across
    is_long = typical(key.shape[-2]) > parts * _LONGEST_CHAIN
    settings = {"ACROSS": across, "ROWS_EACH": each, "BLOCK_ROUNDS": _BLOCK_KEYS // span * is_long}
    kernel = Kernel(target, "attention", _THREADS, **settings)

    def load(view: View, tile: tuple[int, int], *at: Operand) -> Lanes:
        return kernel.read(view, _place(kernel, view, tile, *at))

    kernel.define("channel_count", lambda: kernel.size(query.shape[3] or 1))
    kernel.define("load_query", functools.partial(load, query, (block, 32)))
    kernel.define("load_key", functools.partial(load, key, (span, 32)))
    kernel.define("load_value", functools.partial(load, value, (span, span)))

    share = round_up(ceil_divide(key.shape[-2], parts), span)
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
        "attention", _define_grid(kernel, primitive, block, span, span, parts, share)
    )
    if parts > 1:
        yield merged(target, means, totals, output, primitive.softmax == "plain")


def merged(target: Target, means: View, totals: View, output: View, blind_is_nan: bool) -> Dispatch:
    """Averages the results for each part of the keys, by their weight in the whole softmax."""
    shape = math.prod(output.shape[:3]), ceil_divide(output.shape[3], 4)

    def compute(kernel: Kernel, item: Operand) -> None:
        row, chunk = kernel.split(item, shape)
        parts = [[(part, 1), (row, 3)] for part in range(means.shape[0])]
        pairs = [kernel.read(totals, Place([*at, (0, 1)], 2)) for at in parts]
        top = functools.reduce(functools.partial(kernel.op, "maximum"), [pair[0] for pair in pairs])
        weights = [kernel.call("part_weight", *pair, top) for pair in pairs]
        total, sums = sum(weights), [0] * 4
        for at, weight in zip(parts, weights, strict=True):
            lanes = kernel.read(means, Place([*at, (chunk * 4, 1)], 4))
            sums = kernel.lanewise("multiply_add_float", [weight] * 4, lanes, sums)
        divisor = kernel.select(
            kernel.op("matches", total, 0), math.nan if blind_is_nan else 1.0, total
        )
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


def _define_grid(
    kernel: Kernel,
    primitive: Attention,
    block: int,
    span: int,
    width: int,
    parts: int = 1,
    share: Dim = 0,
) -> Dim:
    """Gives each workgroup `block` queries, `width` outputs and one of the `parts` of the keys.

    A part has `share` keys, and is taken `span` at a time. Returns the number of workgroups.
    """
    batch, heads, rows, channels = primitive.output.shape
    keys = primitive.key.shape[2]
    grid = batch * heads, ceil_divide(rows, block), ceil_divide(channels, width), parts
    kernel.define("group_count", lambda: kernel.size(math.prod(grid)))
    define_scores(kernel, primitive, block, span, parts)
    diagonal, window = primitive.diagonal, primitive.window

    @kernel.hook
    def window_start(row: Operand) -> Operand:
        if not window:
            return 0
        first = _first_seen(kernel, primitive, row)
        return kernel.call("minimum_int", first, kernel.size(keys - 1)) // span * span

    @kernel.hook
    def locate(group: Operand) -> Lanes:
        head, row, column, part = kernel.split(group, grid)
        if diagonal is not None:  # The rows that see the most keys start first.
            row = kernel.size(grid[1] - 1) - row
        seen = kernel.size(keys)
        if parts > 1:
            seen = kernel.call("minimum_int", seen, (part + 1) * kernel.size(share))
        if diagonal is not None:
            seen = kernel.call("minimum_int", seen, (row + 1) * block + kernel.size(diagonal))
        return [head, row * block, column * width, seen]

    return math.prod(grid)


def _first_seen(kernel: Kernel, primitive: Attention, row: Operand) -> Operand:
    assert primitive.diagonal is not None
    window = kernel.size(primitive.window)
    return kernel.call("maximum_int", row + 1 + kernel.size(primitive.diagonal), window) - window


def define_scores(kernel: Kernel, primitive: Attention, block: int, span: int, parts: int) -> None:
    """The hooks that make weights of the products of `block` queries with `span` keys."""
    keys, diagonal, window = primitive.key.shape[2], primitive.diagonal, primitive.window
    kernel.define("hides_keys", lambda: primitive.hides_keys)
    kernel.define("clears_nan", lambda: primitive.softmax == "nan_to_zero")
    kernel.define("blind_is_nan", lambda: primitive.softmax == "plain" and parts == 1)

    def read(mask: View, head: Operand, row: Operand, key: Operand) -> Operand:
        # Where it repeats along the rows, one load then serves them all.
        at = _place(kernel, mask, (block, span), head, row if mask.strides[-2] else 0, key)
        return kernel.read(mask, at._replace(lanes=1))[0]

    @kernel.hook
    def load_mask(head: Operand, row: Operand, key: Operand) -> Operand:
        return 0 if primitive.mask is None else read(primitive.mask, head, row, key)

    @kernel.hook
    def score(
        head: Operand, row: Operand, key: Operand, product: Operand, mask: Operand
    ) -> Operand:
        value = kernel.call("multiply_float", product, primitive.scale or kernel.number(0.0))
        visible = kernel.below(key, keys, span)
        if primitive.keep is not None:
            kept = kernel.call("holds", read(primitive.keep, head, row, key))
            value = kernel.select(kept, value, 0.0)
        if primitive.mask is not None:
            value = value + mask
        if primitive.mask is not None and primitive.hides_keys:
            # Adding -inf would not hide a product that is infinite or NaN.
            hidden = kernel.call("matches_float", mask, -math.inf)
            visible = kernel.all(visible, kernel.call("fails", hidden))
        if primitive.softmax == "nan_to_zero":
            value = kernel.select(kernel.call("matches_float", value, value), value, math.inf)
        if diagonal is not None:
            end = kernel.call("maximum_int", row + 1 + kernel.size(diagonal), 0)
            visible = kernel.all(visible, kernel.call("below", key, end))
        if window:
            visible = kernel.all(
                visible, kernel.call("below", _first_seen(kernel, primitive, row), key + 1)
            )
        return kernel.select(visible, value, -math.inf)
