"""Compares a graph with its golden file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from xgraph.formats.binary.container import has_earlier_version
from xgraph.formats.upgrade import without_square_checks
from xgraph.graph import Graph
from xgraph.tools.difference import Difference, diff

#: The formats that hold a graph as it is.
SUFFIXES = {"xgraph": ".xg", "text": ".xgt", "digest": ".xgd"}


def is_of_first_version(recorded: bytes) -> bool:
    return has_earlier_version(recorded) or bool(re.search(rb"(?m)^\W*xgraph 1\b", recorded[:4096]))


def changes(path: Path, graph: Graph, format: str) -> Iterator[str]:
    recorded, written = path.read_bytes(), graph.to_bytes(format)
    if recorded == written:
        return
    if format in SUFFIXES and (has_earlier_version(recorded) or b"causal=True" in recorded):
        graph = without_square_checks(graph)
    found: tuple[Difference, ...] = diff(path, graph if format in SUFFIXES else written)
    if is_of_first_version(recorded):
        found = tuple(x for x in found if x.kind != "value name")  # It could hold none.
    yield from map(str, found)
    # Editors and git change line ends, and people add comments.
    if not found and format not in ("text", "digest") and not has_earlier_version(recorded):
        yield "the graphs are equal, but the bytes that encode them differ"
