"""Lets buffers share memory when their lifetimes do not overlap."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from xgraph.compiler.lower.view import Buffer

#: Bounds the search for a gap, which keeps planning linear.
_CANDIDATES = 64


def plan_arena(levels: Iterable[Iterable[Buffer]], alignment: int) -> tuple[dict[Buffer, int], int]:
    """Offsets for the temporaries that each level reads or writes, and the arena's size."""
    used = [[b for b in dict.fromkeys(level) if b.kind == "temporary"] for level in levels]
    last_level = {buffer: number for number, level in enumerate(used) for buffer in level}
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []
    size = 0

    def length(buffer: Buffer) -> int:
        return -(-max(buffer.size, 1) // alignment) * alignment

    for number, level in enumerate(used):
        for buffer in level:
            if buffer not in offsets:
                offsets[buffer] = _take(gaps, length(buffer), size)
                size = max(size, offsets[buffer] + length(buffer))
        for buffer in level:
            if last_level[buffer] == number:
                _release(gaps, offsets[buffer], offsets[buffer] + length(buffer))
    return offsets, size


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
