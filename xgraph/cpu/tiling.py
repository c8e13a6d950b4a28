"""Cuts a chain into tiles that balance the threads and keep its windows in cache."""

from __future__ import annotations

import math
from typing import NamedTuple

from xgraph.cpu.machine import l2_size
from xgraph.cpu.task import Task, nbytes

#: Less work than this is not worth a thread.
_CYCLES_PER_THREAD = 2500
#: What it costs to bring a byte from memory or from another core.
_CYCLES_PER_BYTE = 0.2
#: Enough tiles that a thread that runs late can be helped.
_TILES_PER_THREAD = 4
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
    stage, narrow = chain[0], _channelwise(chain)
    rows, channels = stage.items * stage.shape[-3], stage.shape[-1]
    shared = sum(task.cycles for task in chain[len(narrow) :])
    own = sum(task.cycles for task in narrow)
    weights = sum(task.weight_bytes for task in narrow)
    head = narrow[-1]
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
        size = sum(nbytes(task.output) for task in (stage, *stage.siblings)) // items
        share = -(-size * items // threads)
        band = -(-share // -(-share // _SIBLING_BYTES))
        return Tiling(max(band // size, 1), min(-(-size // band), rows), channels, False)
    if threads == 1 and len(chain) == 1:
        return Tiling(items, 1, channels, False)
    narrow = _channelwise(chain)
    unit = math.lcm(*(task.channel_unit for task in narrow)) or channels
    if narrow[-1].kernel == "gemm" and narrow[-1].arithmetic != "int8":
        unit = narrow[-1].channel_unit if all(task.channel_unit for task in narrow) else channels
    units = -(-channels // unit)
    ways = _ways(chain, threads, units, unit) if threads > 1 else 1
    row_ways = threads // ways
    weights = sum(task.weight_bytes for task in chain)

    channel_tile = -(-units // ways) * unit
    wanted = max(min(_TILES_PER_THREAD, int(cycles / threads / _CYCLES_PER_THREAD / 8)), 1)
    if stage.kernel == "copy" and stage.input.strides[-1] > 2 and items == 1:
        wanted = 1  # A band of a transpose reads short pieces of its input.
    if row_ways == 1 and (len(narrow) > 1 or ways > 1):
        # Narrow tiles keep a panel of weights, and its window, in the nearest cache.
        finest = len(narrow) > 1 and any(task.kernel == "gemm" for task in narrow)
        if finest and len(narrow) == len(chain):
            channel_tile = unit
        elif ways > 1 and units % (ways * wanted) == 0:
            channel_tile //= wanted

    budget = (
        max(l2_size() - weights, l2_size() * 9 // 16) // 2
        if weights < l2_size()
        else l2_size() * 5 // 8
    )
    one, two = (sum(w.size for w in windows(chain, n, channel_tile)) for n in (1, 2))
    band = max((budget - one) // (two - one) + 1, 1) if two > one else rows
    band = min(band, stage.most_rows)
    # Each thread's share of the rows is a whole number of bands.
    step = row_ways // math.gcd(row_ways, items) if items < 4 * row_ways else 1
    parts = -(-rows // (band * step)) * step
    if row_ways > 1 and ways == 1 and rows * width * items >= 96 * threads * wanted:
        parts = max(parts, -(-row_ways * wanted // (items * step)) * step)
    item_tile = max(items // (row_ways * wanted * 4), 1) if parts == 1 else 1
    slides = len(narrow) == len(chain) and row_ways == 1
    return Tiling(
        item_tile, min(parts, rows), channel_tile, slides or (ways > 1 and len(chain) == 1)
    )
