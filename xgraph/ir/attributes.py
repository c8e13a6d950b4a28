"""A node's attributes, in the one form in which they are written and compared."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable
from typing import Any

from xgraph.ir import dims
from xgraph.ir.node import Node

_CANONICAL: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "float": float,
    "bool": bool,
    "str": str,
    "Ints": lambda items: tuple(map(int, items)),
    "Floats": lambda items: tuple(map(float, items)),
    "Shape": lambda items: tuple(map(dims.as_dim, items)),
}


def settings(node: Node) -> list[tuple[str, str, Any]]:
    """Each attribute's name, kind and setting, in the order in which the op declares them."""
    kinds = node.op.attributes
    return [(name, kind, _CANONICAL[kind](node.attrs[name])) for name, kind in kinds.items()]


def exact_key(kind: str, setting: Any) -> Hashable:
    """Tells apart what `==` does not: 0.0 and -0.0, and NaNs."""
    if kind == "float":
        return struct.pack("d", setting)
    if kind == "Floats":
        return struct.pack(f"{len(setting)}d", *setting)
    return setting
