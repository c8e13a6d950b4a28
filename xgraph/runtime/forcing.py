"""Reads the argument `force=`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from xgraph.compiler.choices import KINDS, Forced
from xgraph.errors import Error
from xgraph.formats.text.labels import labels
from xgraph.graph import Graph


def parse_forced(graph: Graph, force: Any) -> list[Forced]:
    """Reads keys such as "tile" and "tile@conv2d:12". Those that name a node come first."""
    if not isinstance(force, Mapping):
        raise Error(f"force must be a dict such as {{'algorithm': 'gemm'}}, not {force!r:.60}")
    nodes = {text: x for x, label in labels(graph).items() for text in (*label.names, label)}
    forced = []
    for key, name in force.items():
        kind, at, node = str(key).partition("@")
        if kind not in KINDS:
            raise Error(f"force: a key starts with one of {', '.join(KINDS)}, unlike {key!r:.60}")
        if at and node not in nodes:
            raise Error(f"force: the graph has no node {node!r:.60}; a plan lists the keys")
        forced.append(Forced(key, str(name), kind, nodes[node] if at else None))
    return sorted(forced, key=lambda entry: entry.node is None)
