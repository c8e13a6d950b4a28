"""Gives a node from an older file the attributes that its op takes today, with the same meaning."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from xgraph.compiler.rewrite.engine import Uses, rewrite
from xgraph.graph import Graph
from xgraph.ops.matrix import ATTENTION
from xgraph.value import Value


def upgraded_attributes(op: str, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Every node of a graph file or a text passes through here, before it is checked.

    An older form is told by its attributes' names and kinds, so a change of meaning must change
    one of those.
    """
    if op == "attention":
        if isinstance(causal := attributes.get("causal"), bool):
            attributes = {
                "softmax": "hiding",
                **attributes,
                "causal": "start" if causal else "none",
            }
        return {"window": 0, **attributes}
    if op == "resize" and "arithmetic" not in attributes:
        return {**attributes, "arithmetic": "float64"}
    if op == "quantize_dynamic":
        return {**attributes, "block": attributes.get("block", 0)}
    return attributes


def without_square_checks(graph: Graph) -> Graph:
    """The graph as version 1 recorded it, where `causal=True` did not check the token counts."""

    def rule(node: Value, uses: Uses) -> Value | None:
        square = node.attrs["causal"] == "square"
        return node.with_inputs(*node.inputs, causal="start") if square else None

    return rewrite(graph, {ATTENTION: rule})
