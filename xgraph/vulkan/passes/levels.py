"""Finds the dispatches that can run together."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from xgraph.compiler.lower.view import Buffer
from xgraph.vulkan.dispatch import Dispatch


def sort_into_levels(dispatches: Iterable[Dispatch]) -> list[list[Dispatch]]:
    """The dispatches of a level depend only on earlier levels."""
    levels: list[list[Dispatch]] = []
    # Several dispatches may write a buffer, but never the same elements.
    ready: dict[Buffer, int] = collections.defaultdict(int)
    for dispatch in dispatches:
        level = max((ready[buffer] for buffer in dispatch.reads), default=0)
        if level == len(levels):
            levels.append([])
        levels[level].append(dispatch)
        for buffer in dispatch.writes:
            ready[buffer] = max(ready[buffer], level + 1)
    return levels
