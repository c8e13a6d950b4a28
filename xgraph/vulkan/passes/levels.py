"""Finds the dispatches that can run together."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from xgraph.compiler.lower.view import Buffer
from xgraph.vulkan.dispatch import Dispatch


def sort_into_levels(dispatches: Iterable[Dispatch]) -> list[list[Dispatch]]:
    """The dispatches of a level depend only on earlier levels."""
    levels: list[list[Dispatch]] = []
    # The first level after all that have written each buffer, and after all that have read it.
    ready: dict[Buffer, int] = collections.defaultdict(int)
    free: dict[Buffer, int] = collections.defaultdict(int)
    for dispatch in dispatches:
        # Only a dispatch that also reads a buffer may write elements that were written before.
        waits = [free[buffer] for buffer in dispatch.reads & dispatch.writes]
        level = max([*waits, *(ready[buffer] for buffer in dispatch.reads)], default=0)
        if level == len(levels):
            levels.append([])
        levels[level].append(dispatch)
        for buffer in dispatch.reads:
            free[buffer] = max(free[buffer], level + 1)
        for buffer in dispatch.writes:
            ready[buffer] = max(ready[buffer], level + 1)
    return levels
