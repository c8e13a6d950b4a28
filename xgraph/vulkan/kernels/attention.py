"""Fused attention, which never stores the scores."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xgraph.compiler.guards import typical
from xgraph.compiler.lower.primitives import Attention
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dims import Dim, ceil_divide, round_up
from xgraph.ir.dtypes import FLOAT16, FLOAT32
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.shaders.kernel import EXTREMES_BYTES, Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand

_THREADS = 128
#: The layouts of attention.glsl: the threads across, and the rows of each.
_PLAIN = (16, 4), (16, 2), (16, 1), (8, 1)
#: Wider heads would spill the matrix form's registers.
_MOST_MATRIX_CHANNELS = 128
_FEWEST_KEYS, _MOST_PARTS, _MOST_MATRIX_PARTS = 256, 16, 64
#: Up to this many would leave most of a block empty, so heads are stacked.
_FEW_QUERIES = 16
#: Each addition rounds, so more keys than this are summed in blocks.
_LONGEST_CHAIN, _BLOCK_KEYS = 2048, 256
#: A workgroup that merges parts takes this many fours of channels, with this many threads for each.
_MERGED_FOURS, _MERGING_THREADS = 8, 16
#: The shared memory of both templates' flags and extremes, with padding.
_SPARE_BYTES = 16 + EXTREMES_BYTES


class Sharing(NamedTuple):
    """How workgroups share the work, beyond taking a block of queries each."""

    #: The heads with the same keys that shaders take for one. Their queries alternate in its rows.
    stacked: int = 1
    #: Of the keys.
    parts: int = 1

    def query(self, head: Operand, row: Operand) -> tuple[Operand, Operand]:
        """The true head and row, from those of a shader."""
        return head * self.stacked + row % self.stacked, row // self.stacked


def attention(target: Target, primitive: Attention) -> Iterator[Dispatch]:
    (batch, heads, rows, _), (_, shared, keys, _) = primitive.x.shape, primitive.key.shape
    is_few = typical(rows) <= _FEW_QUERIES
    stacks = is_few and dims.is_static((heads, shared)) and shared == primitive.value.shape[1]
    stacked = int(heads // shared) if stacks else 1
    layout = _matrix_layout(target, primitive, stacked)

    def blocks(queries: int) -> int:
        return typical(batch * (heads // stacked) * ceil_divide(rows * stacked, queries))

    # Few queries leave the device idle, unless workgroups share the keys out.
    if layout and is_few:
        filling = min(
            2 * target.cores // blocks(layout.tile(target.info).queries), _MOST_MATRIX_PARTS
        )
        parts = filling if filling > 1 and keys > _FEWEST_KEYS else 1
    else:
        parts = min(4 * target.cores // blocks(8), typical(keys) // _FEWEST_KEYS, _MOST_PARTS)
    sharing = Sharing(stacked, max(parts, 1))
    if layout:
        return _by_matrices(target, primitive, sharing, layout)
    return _staged(target, primitive, sharing)


def splits_on_matrix_units(target: Target, primitive: Attention) -> bool:
    """Whether a float16 cache is long enough for the matrix units to be faster with one query."""
    is_half = target.stored(primitive.key).dtype == FLOAT16
    suits = is_half and _matrix_layout(target, primitive, 1) is not None
    return suits and primitive.key.shape[2] > _FEWEST_KEYS


class _Tile(NamedTuple):
    """What a workgroup takes at a time: queries, keys, and channels of keys and of values."""

    queries: int
    keys: int
    depth: int
    width: int


def _rows(sharing: Sharing, tile: _Tile) -> int:
    """The true rows of a tile, or 0 if the heads do not have as many each."""
    return 0 if tile.queries % sharing.stacked else tile.queries // sharing.stacked


class _Layout(NamedTuple):
    """The settings of attention_matrix.glsl."""

    subgroups: int
    teams: int
    down: int
    keys: int
    depth: int
    width: int

    def tile(self, info: DeviceInfo) -> _Tile:
        queries = self.subgroups // self.teams * self.down * info.matrix_shape[0]
        return _Tile(queries, self.teams * self.keys, self.depth, self.width)

    def staged_chunks(self, info: DeviceInfo, mask_rows: int) -> int:
        key, value, (queries, span, *_) = self.depth // 8 | 1, self.width // 8 | 1, self.tile(info)
        one_round = span * (key + value) + min(mask_rows, queries) * (span // 4 + 2)
        return max(one_round, queries * key, self.teams * queries * (self.width // 4 | 1))

    def registers(self, info: DeviceInfo, mask_rows: int) -> float:
        """About how many a lane needs: for its fragments, and for the next round's loads."""
        (m, n, _), (queries, span, *_) = info.matrix_shape, self.tile(info)
        per_query = self.depth / 2 + self.keys + self.width + 2 * n
        loads = span * ((self.depth + self.width) / 2 + min(mask_rows, queries)) / self.subgroups
        return (self.down * m * per_query + loads) / info.subgroup_size

    def fits(self, info: DeviceInfo, mask_rows: int) -> bool:
        if self.registers(info, mask_rows) > info.matrix_registers:
            return False
        scratch = 6 * self.subgroups * math.prod(info.matrix_shape[:2])
        shared = 16 * self.staged_chunks(info, mask_rows)
        shared += scratch * (info.tier == "cooperative_matrix")
        threads = self.subgroups * info.subgroup_size
        return shared + _SPARE_BYTES <= info.max_shared_bytes and threads <= info.max_threads


def _mask_rows(primitive: Attention, stacked: int) -> int:
    """How many rows of a block can have a mask of their own: none, one or any number."""
    if (mask := primitive.mask) is None:
        return 0
    _, heads, rows, _ = mask.without_repeats(3).shape
    return 1 if rows == 1 and (stacked == 1 or heads == 1) else sys.maxsize


def _matrix_layout(target: Target, primitive: Attention, stacked: int) -> _Layout | None:
    info, (m, n, k) = target.info, target.info.matrix_shape
    channels = [view.shape[-1] or 1 for view in (primitive.key, primitive.value)]
    # Matrix units round the softmax's weights to float16, so the precision must allow that.
    if (
        not target.half
        or info.tier == "plain"
        or n != k
        or not dims.is_static(channels)
        or max(channels) > _MOST_MATRIX_CHANNELS
    ):
        return None
    depth, width = (round_up(count, n) for count in channels)
    if info.kind == "cpu":  # It spends longer on compiling a large layout than that could save.
        return _Layout(4, 2, 1, 2 * n, depth, width)
    rows, keys = typical(primitive.x.shape[2]) * stacked, typical(primitive.key.shape[2])
    blocks = typical(math.prod(primitive.x.shape[:3])) // (4 * m * target.cores)
    is_long, shapes = keys > _FEWEST_KEYS, [(4, 1, 1, 32), (2, 1, 1, 16)]
    is_light = primitive.mask is None or depth + width <= 64
    if is_long:
        shapes.insert(0, (4, 1, 1, 64))
    if not blocks and rows > _FEW_QUERIES and keys > 64:
        # Too few queries to fill the device, so two teams share the keys out.
        shapes.insert(0, (4, 2, 1, 64))
    elif blocks >= 4 and rows >= 8 * m and primitive.diagonal is None and (is_long or is_light):
        # Two fragments of queries halve the reads of shared memory, and double the registers.
        shapes.insert(0, (4, 1, 2, 64 if is_long else 32))
    layouts = (_Layout(*shape, depth, width) for shape in shapes)
    return next((x for x in layouts if x.fits(info, _mask_rows(primitive, stacked))), None)


def _by_matrices(
    target: Target, primitive: Attention, sharing: Sharing, layout: _Layout
) -> Iterator[Dispatch]:
    info, tile = target.info, layout.tile(target.info)
    mask_rows = min(_mask_rows(primitive, sharing.stacked), tile.queries)
    has_row_ops = info.tier == "cooperative_matrix2"
    kernel = Kernel(
        target,
        "attention_matrix" + "2" * has_row_ops,
        layout.subgroups * info.subgroup_size,
        M=info.matrix_shape[0],
        N=info.matrix_shape[1],
        MASK_ROWS=mask_rows,
        QUADS=info.subgroup_size == 32 and target.has_fragments("float16"),
        SHARED_CHUNKS=layout.staged_chunks(info, mask_rows),
        **{name.upper(): value for name, value in layout._asdict().items()},
    )
    rows = primitive.x.shape[2] * sharing.stacked
    kernel.define("has_row", lambda row: kernel.below(row, rows, tile.queries))

    def read(view: View, place: Place) -> Lanes:
        return kernel.read_words(view, place._replace(lanes=8), FLOAT16)

    @kernel.hook
    def load_masks(head: Operand, row: Operand, key: Operand) -> Lanes:
        if (mask := primitive.mask) is None:
            return [0] * 4
        sizes = _rows(sharing, tile), 0
        return kernel.read(mask, _place(kernel, mask, sizes, *sharing.query(head, row), key))

    @kernel.hook
    def sees(row: Operand, key: Operand) -> Operand:
        return _sees(kernel, primitive, row // sharing.stacked, key, tile.keys)

    @kernel.hook
    def sees_block(row: Operand, key: Operand) -> Operand:
        last_row = (row + (layout.down * info.matrix_shape[0] - 1)) // sharing.stacked
        ends = (row // sharing.stacked, key + (layout.keys - 1)), (last_row, key)
        return kernel.all(*(_sees(kernel, primitive, *end, tile.keys) for end in ends))

    _define_loads(kernel, primitive, sharing, tile, read)
    return _dispatches(kernel, primitive, sharing, tile, "float16")


def _shared_bytes(across: int, rows_each: int) -> int:
    """The size of the arrays that attention.glsl declares."""
    queries, keys = _THREADS // across * rows_each, 4 * across
    chunks = max(9 * (queries + keys), queries * (across + 1)) + keys * across
    return 16 * chunks + 4 * queries * (across + 1) + _SPARE_BYTES


def _staged(target: Target, primitive: Attention, sharing: Sharing) -> Iterator[Dispatch]:
    query, key = primitive.x, primitive.key
    fits = [layout for layout in _PLAIN if _shared_bytes(*layout) <= target.info.max_shared_bytes]
    rows_per_core = typical(math.prod(query.shape[:3])) / target.cores
    # The most queries to a workgroup that still fill most of the device, or else nearly the fewest.
    filling = [
        (across, each) for across, each in fits if _THREADS // across * each <= 1.5 * rows_per_core
    ]
    across, each = (filling or fits[-2:])[0]
    block, span = _THREADS // across * each, 4 * across
    is_long = typical(key.shape[-2]) > sharing.parts * _LONGEST_CHAIN
    settings = {"ACROSS": across, "ROWS_EACH": each, "BLOCK_ROUNDS": _BLOCK_KEYS // span * is_long}
    left = key.shape[2] % span
    ends_short = isinstance(left, int) and 0 < left <= across
    kernel = Kernel(target, "attention", _THREADS, ENDS_SHORT=ends_short, **settings)
    kernel.define("channel_count", lambda: kernel.size(query.shape[3] or 1))
    tile = _Tile(block, span, 32, span)
    _define_loads(kernel, primitive, sharing, tile, kernel.read)
    return _dispatches(kernel, primitive, sharing, tile, "float32")


def _define_loads(
    kernel: Kernel,
    primitive: Attention,
    sharing: Sharing,
    tile: _Tile,
    read: Callable[[View, Place], Lanes],
) -> None:
    batch, heads = primitive.x.shape[:2]

    @kernel.hook
    def load_query(head: Operand, row: Operand, channel: Operand) -> Lanes:
        at = *sharing.query(head, row), channel
        return read(
            primitive.x, _place(kernel, primitive.x, (_rows(sharing, tile), tile.depth), *at)
        )

    def load(view: View, width: int, head: Operand, *at: Operand) -> Lanes:
        shape = batch, view.shape[1], heads // view.shape[1], *view.shape[2:]
        view = view.restrided(shape, (*view.strides[:2], 0, *view.strides[2:]))
        return read(view, _place(kernel, view, (0, width), head * sharing.stacked, *at))

    kernel.define("load_key", functools.partial(load, primitive.key, tile.depth))
    kernel.define("load_value", functools.partial(load, primitive.value, tile.width))


def _dispatches(
    kernel: Kernel, primitive: Attention, sharing: Sharing, tile: _Tile, arithmetic: str
) -> Iterator[Dispatch]:
    """Defines where the results go, and merges them if they come in parts."""
    output, parts = primitive.output, sharing.parts
    share = round_up(ceil_divide(primitive.key.shape[2], parts), tile.keys)
    means, totals = (
        View.temporary(FLOAT32, (parts, *output.shape[:3], n)) for n in (output.shape[3], 2)
    )
    if parts > 1:
        kernel.define("first_key", lambda group: group % kernel.size(parts) * kernel.size(share))

    @kernel.hook
    def store(
        head: Operand, row: Operand, channel: Operand, lanes: Lanes, first: Operand, total: Lanes
    ) -> None:
        sizes = _rows(sharing, tile), tile.width
        at = _place(kernel, output, sizes, *sharing.query(head, row), channel)
        if parts == 1:
            kernel.write(output, at, lanes)
            return
        where = [(first // kernel.size(share), 1), *at.coordinates]
        kernel.write(means, at._replace(coordinates=where), lanes)
        once = kernel.all(at.valid, kernel.below(channel, 1))
        kernel.write(totals, Place([*where[:3], (0, 1)], 2, once), total)

    name = "attention" + " float16" * (arithmetic == "float16")
    yield kernel.dispatch(name, _define_grid(kernel, primitive, sharing, tile, share), arithmetic)
    if parts > 1:
        yield merged(kernel.target, means, totals, output, primitive.softmax == "plain")


def merged(target: Target, means: View, totals: View, output: View, blind_is_nan: bool) -> Dispatch:
    """Averages the results for each part of the keys, by their weight in the whole softmax."""
    parts, across = int(means.shape[0]), _MERGED_FOURS
    grid = math.prod(output.shape[:3]), ceil_divide(output.shape[3], 4 * across)
    threads = across * min(parts, _MERGING_THREADS)
    kernel = Kernel(target, "merge", threads, ACROSS=across, PARTS=parts)
    kernel.define("group_count", lambda: kernel.size(math.prod(grid)))

    def place(group: Operand, thread: Operand) -> Place:
        row, first = kernel.split(group, grid)
        channel = (first * across + thread) * 4
        return Place([(row, 3), (channel, 1)], 4, kernel.below(channel, output.shape[3]))

    @kernel.hook
    def load_softmax(group: Operand, part: Operand) -> Lanes:
        at = [(part, 1), (kernel.split(group, grid)[0], 3), (0, 1)]
        return kernel.read(totals, Place(at, 2, kernel.below(part, parts)))

    @kernel.hook
    def load_mean(group: Operand, part: Operand, thread: Operand) -> Lanes:
        at, lanes, valid = place(group, thread)
        valid = kernel.all(valid, kernel.below(part, parts))
        return kernel.read(means, Place([(part, 1), *at], lanes, valid))

    @kernel.hook
    def store(group: Operand, thread: Operand, sums: Lanes, total: Operand) -> None:
        is_blind = kernel.op("matches", total, 0)
        divisor = kernel.select(is_blind, math.nan if blind_is_nan else 1.0, total)
        kernel.write(output, place(group, thread), [kernel.op("divide", x, divisor) for x in sums])

    return kernel.dispatch("merge", math.prod(grid))


def _place(
    kernel: Kernel, view: View, tile: tuple[int, int], head: Operand, y: Operand, x: Operand
) -> Place:
    inside = map(kernel.below, (y, x), view.shape[-2:], tile)
    return Place([(head, len(view.shape) - 2), (y, 1), (x, 1)], 4, kernel.all(*inside))


def _define_grid(
    kernel: Kernel, primitive: Attention, sharing: Sharing, tile: _Tile, share: Dim
) -> Dim:
    """Gives each workgroup a tile and a part of `share` keys. Returns the number of workgroups."""
    batch, heads, rows, channels = primitive.output.shape
    keys, (stacked, parts), (block, span, _, width) = primitive.key.shape[2], sharing, tile
    blocks = ceil_divide(rows * stacked, block)
    grid = batch * (heads // stacked), blocks, ceil_divide(channels, width), parts
    kernel.define("group_count", lambda: kernel.size(math.prod(grid)))
    define_scores(kernel, primitive, _rows(sharing, tile), span, sharing)
    diagonal, window = primitive.diagonal, primitive.window

    @kernel.hook
    def window_start(row: Operand) -> Operand:
        if not window:
            return 0
        first = _first_seen(kernel, primitive, row // stacked)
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
            end = ((row + 1) * block + (stacked - 1)) // stacked
            seen = kernel.call("minimum_int", seen, end + kernel.size(diagonal))
        return [head, row * block, column * width, seen]

    return math.prod(grid)


def _first_seen(kernel: Kernel, primitive: Attention, row: Operand) -> Operand:
    assert primitive.diagonal is not None
    window = kernel.size(primitive.window)
    return kernel.call("maximum_int", row + 1 + kernel.size(primitive.diagonal), window) - window


def _sees(kernel: Kernel, primitive: Attention, row: Operand, key: Operand, span: int) -> Operand:
    """Whether the key exists, and lies within the diagonal and the window."""
    visible = kernel.below(key, primitive.key.shape[2], span)
    if primitive.diagonal is not None:
        end = kernel.call("maximum_int", row + 1 + kernel.size(primitive.diagonal), 0)
        visible = kernel.all(visible, kernel.call("below", key, end))
    if primitive.window:
        first = _first_seen(kernel, primitive, row)
        visible = kernel.all(visible, kernel.call("below", first, key + 1))
    return visible


def define_scores(
    kernel: Kernel, primitive: Attention, block: int, span: int, sharing: Sharing
) -> None:
    """The hooks that make weights of the products of `block` queries with `span` keys."""
    kernel.define("hides_keys", lambda: primitive.hides_keys)
    kernel.define("clears_nan", lambda: primitive.softmax == "nan_to_zero")
    kernel.define("blind_is_nan", lambda: primitive.softmax == "plain" and sharing.parts == 1)
    scales_late = kernel.has("late_scale") and primitive.mask is None and 0 < primitive.scale <= 1
    if scales_late:
        kernel.define("late_scale", lambda: primitive.scale)

    def read(mask: View, head: Operand, row: Operand, key: Operand) -> Operand:
        # Where it repeats along the rows, one load then serves them all.
        at = _place(kernel, mask, (block, span), head, row if mask.strides[-2] else 0, key)
        return kernel.read(mask, at._replace(lanes=1))[0]

    @kernel.hook
    def load_mask(head: Operand, row: Operand, key: Operand) -> Operand:
        return 0 if primitive.mask is None else read(primitive.mask, *sharing.query(head, row), key)

    @kernel.hook
    def score(
        head: Operand, row: Operand, key: Operand, product: Operand, mask: Operand
    ) -> Operand:
        head, row = sharing.query(head, row)
        value, scale = product, primitive.scale or kernel.number(0.0)
        fuses = primitive.mask is not None and primitive.keep is None and primitive.scale != 0
        if fuses:
            value = kernel.call("multiply_add_float", product, scale, mask)
        elif not scales_late:
            value = kernel.call("multiply_float", product, scale)
        visible = kernel.has("sees") or _sees(kernel, primitive, row, key, span)
        if primitive.keep is not None:
            kept = kernel.call("holds", read(primitive.keep, head, row, key))
            value = kernel.select(kept, value, 0.0)
        if primitive.mask is not None and not fuses:
            value = value + mask
        if primitive.mask is not None and primitive.hides_keys:
            # Adding -inf would not hide a product that is infinite or NaN.
            hidden = kernel.call("matches_float", mask, -math.inf)
            visible = kernel.all(visible, kernel.call("fails", hidden))
        if primitive.softmax == "nan_to_zero":
            value = kernel.select(kernel.call("matches_float", value, value), value, math.inf)
        return kernel.select(visible, value, -math.inf)
