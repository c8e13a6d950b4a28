"""Lets buffers share memory when their lifetimes do not overlap."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from xgraph.compiler.guards import example
from xgraph.compiler.lower.view import Buffer
from xgraph.ir import dims
from xgraph.ir.dims import Dim

#: Bounds the search for a gap, which keeps planning linear.
_CANDIDATES = 64


def plan_arena(levels: Iterable[Iterable[Buffer]], alignment: int) -> tuple[dict[Buffer, Dim], Dim]:
    """Offsets for the temporaries that each level reads or writes, and the arena's size."""
    used = [[b for b in dict.fromkeys(level) if b.kind == "temporary"] for level in levels]
    last_level = {buffer: number for number, level in enumerate(used) for buffer in level}
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []
    size = 0

    def length(buffer: Buffer) -> int:
        return dims.round_up(max(example(buffer.size), 1), alignment)

    for number, level in enumerate(used):
        for buffer in level:
            if buffer not in offsets:
                offsets[buffer] = _take(gaps, length(buffer), size)
                size = max(size, offsets[buffer] + length(buffer))
        for buffer in level:
            if last_level[buffer] == number:
                _release(gaps, offsets[buffer], offsets[buffer] + length(buffer))
    spans = {(start, start + length(buffer), buffer.size) for buffer, start in offsets.items()}
    moved = _stretched(spans, size, alignment)
    return {buffer: moved[start] for buffer, start in offsets.items()}, moved[size]


def _stretched(spans: set[tuple[int, int, Dim]], size: int, alignment: int) -> dict[int, Dim]:
    """Where each offset of the example's layout lies for any sizes: past all that ended before."""
    waiting = sorted(spans, key=lambda span: (-span[1], span[0], dims.text_of(span[2])))
    moved: dict[int, Dim] = {}
    reached: Dim = 0
    for offset in sorted({size, *(start for start, _, _ in spans)}):
        while waiting and waiting[-1][1] <= offset:
            start, _, length = waiting.pop()
            reached = dims.larger(reached, moved[start] + dims.round_up(length, alignment))
        moved[offset] = reached
    return moved


def _take(gaps: list[tuple[int, int]], length: int, size: int) -> int:
    """The start of the tightest gap, or else of the free space at the end."""
    skipped = max(len(gaps) - _CANDIDATES, 0)
    fits = [(end - start, i) for i, (start, end) in enumerate(gaps[skipped:], skipped)]
    best = min((fit for fit in fits if fit[0] >= length), default=None)
    if best is None:
        return gaps.pop()[0] if gaps and gaps[-1][1] == size else size
    start, end = gaps[best[1]]
    gaps[best[1] : best[1] + 1] = [(start + length, end)] if best[0] > length else []
    return start


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    first = last = bisect.bisect(gaps, (start, end))
    if first and gaps[first - 1][1] == start:
        first -= 1
        start = gaps[first][0]
    if last < len(gaps) and gaps[last][0] == end:
        end = gaps[last][1]
        last += 1
    gaps[first:last] = [(start, end)]
