"""Cuts a chain into tiles that balance the threads and keep its windows in cache."""

from __future__ import annotations

import math
from typing import NamedTuple

from xgraph.cpu.machine import l2_size
from xgraph.cpu.task import BYTES_PER_CYCLE, Task, nbytes

#: Less work than this is not worth a thread.
_CYCLES_PER_THREAD = 2500
#: Memory and other cores are slower to read than the shared cache.
_CYCLES_PER_BYTE = 4 / BYTES_PER_CYCLE
#: Enough tiles that a thread that runs late can be helped.
_TILES_PER_THREAD = 4
#: Tiles are not made smaller than this only to have more of them.
_TILE_PIXELS = 96
#: What siblings write in a tile, which stays in cache with their inputs.
_SIBLING_BYTES = 128 << 10


class Tiling(NamedTuple):
    item_tile: int
    row_parts: int
    channel_tile: int
    rows_innermost: bool


class Window(NamedTuple):
    rows: int
    width: int
    channels: int
    #: The elements from one pixel to the next.
    pixel: int
    size: int


def windows(chain: list[Task], rows: int, channels: int) -> list[Window]:
    """The window of each task that has one, for a tile of this size."""
    found = []
    for task in chain[:-1]:
        reach, source = task.reach, task.source
        assert reach is not None and source is not None
        rows = (rows - 1) * reach.step + reach.rows
        channels = min(channels, source.shape[-1]) if reach.channelwise else source.shape[-1]
        width = max(reach.width, reach.left + source.shape[-2])
        pixel = -(-channels // reach.alignment) * reach.alignment + reach.gap
        found.append(
            Window(rows, width, channels, pixel, rows * width * pixel * task.input.dtype.itemsize)
        )
    return found


def _channelwise(chain: list[Task]) -> list[Task]:
    """The tasks that compute only a tile's channels."""
    count = 1
    while count < len(chain) and chain[count - 1].reach.channelwise:  # type: ignore[union-attr]
        count += 1
    return chain[:count]


def _ways(chain: list[Task], threads: int, units: int, unit: int) -> int:
    """Among how many threads to split the channels; each part's rows go to the rest."""
    stage, sliced = chain[0], _channelwise(chain)
    rows, channels = stage.items * stage.shape[-3], stage.shape[-1]
    shared = sum(task.cycles for task in chain[len(sliced) :])
    own = sum(task.cycles for task in sliced)
    weights = sum(task.weight_bytes for task in sliced)
    head = sliced[-1]
    read = 0 if head.reach is None or head.reach.channelwise else nbytes(chain[-1].input)
    halo = sum(task.reach.rows - task.reach.step for task in chain[:-1] if task.reach) / 2

    def cycles(ways: int) -> float:
        row_share = min((-(-rows // (threads // ways)) + halo) / rows, 1)
        channel_share = min(-(-units // ways) * unit / channels, 1)
        compute = (own * channel_share + shared) * row_share
        streaming = weights * channel_share * _CYCLES_PER_BYTE
        foreign = (read + nbytes(stage.output) / ways) * row_share * (1 - 1 / ways)
        foreign *= rows >= threads  # Otherwise only the channels can be split.
        # Weights are mostly read ahead, while the core computes. Other cores' results are not.
        return max(compute, streaming) + streaming / 10 + foreign * _CYCLES_PER_BYTE

    most = min(threads, units)
    return min((n for n in range(1, most + 1) if threads % n == 0 or n == most), key=cycles)


def choose_tiling(stage: Task, threads: int) -> Tiling:
    chain, (rows, width, channels), items = stage.chain(), stage.shape[-3:], stage.items
    cycles = sum(task.cycles for task in chain)
    threads = max(min(threads, int(cycles / _CYCLES_PER_THREAD)), 1)
    if stage.siblings:
        return _sibling_tiling(stage, threads)
    if threads == 1 and len(chain) == 1:
        return Tiling(items, 1, channels, False)
    per_thread = _tiles_per_thread(stage, cycles / threads)
    ways, channel_tile = _split_channels(chain, threads, per_thread)
    row_ways = threads // ways
    # Each thread's share of the rows is a whole number of bands.
    step = row_ways // math.gcd(row_ways, items) if items < 4 * row_ways else 1
    parts = -(-rows // (_tallest_band(chain, channel_tile) * step)) * step
    if row_ways > 1 and ways == 1 and rows * width * items >= _TILE_PIXELS * threads * per_thread:
        parts = max(parts, -(-row_ways * per_thread // (items * step)) * step)
    item_tile = max(items // (row_ways * per_thread * 4), 1) if parts == 1 else 1
    slides = _channelwise(chain) == chain and row_ways == 1
    return Tiling(
        item_tile, min(parts, rows), channel_tile, slides or (ways > 1 and len(chain) == 1)
    )


def _sibling_tiling(stage: Task, threads: int) -> Tiling:
    (rows, _, channels), items = stage.shape[-3:], stage.items
    size = sum(nbytes(task.output) for task in (stage, *stage.siblings)) // items
    share = -(-size * items // threads)
    band = -(-share // -(-share // _SIBLING_BYTES))
    return Tiling(max(band // size, 1), min(-(-size // band), rows), channels, False)


def _tiles_per_thread(stage: Task, cycles: float) -> int:
    if stage.kernel == "copy" and stage.input.strides[-1] > 2 and stage.items == 1:
        return 1  # A band of a transpose reads short pieces of its input.
    return max(min(_TILES_PER_THREAD, int(cycles / _CYCLES_PER_THREAD / 8)), 1)


def _split_channels(chain: list[Task], threads: int, per_thread: int) -> tuple[int, int]:
    """The threads that share out the channels, and the channels in a tile."""
    sliced, channels = _channelwise(chain), chain[0].shape[-1]
    unit = math.lcm(*(task.channel_unit for task in sliced)) or channels
    if sliced[-1].has_panels and all(task.channel_unit for task in sliced):
        unit = math.lcm(*(task.channel_unit for task in sliced if task.has_panels))
    units = -(-channels // unit)
    ways = _ways(chain, threads, units, unit) if threads > 1 else 1
    tile = -(-units // ways) * unit
    if threads // ways > 1:
        return ways, tile
    if len(sliced) == len(chain) > 1 and any(task.kernel == "gemm" for task in sliced):
        # Narrow tiles keep a panel of weights, and its window, in the nearest cache.
        return ways, unit
    return ways, tile // per_thread if ways > 1 and units % (ways * per_thread) == 0 else tile


def _tallest_band(chain: list[Task], channels: int) -> int:
    """The most rows whose windows stay in L2 beside the weights, if those can stay at all."""
    weights, cache = sum(task.weight_bytes for task in chain), l2_size()
    budget = max(cache - weights, cache * 9 // 16) // 2 if weights < cache else cache * 5 // 8
    one, two = (sum(window.size for window in windows(chain, rows, channels)) for rows in (1, 2))
    band = max((budget - one) // (two - one) + 1, 1) if two > one else chain[0].shape[-3]
    return min(band, chain[0].most_rows)
