"""The names that an exported program has for its weights, its nodes and its modules' results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch.fx import Node

from xgraph.formats.source_names import SourceNames
from xgraph.ir.origin import Origin


def _calls(node: Node) -> dict[str, str]:
    """The calls of modules that the node is inside, outermost first, with each module's path."""
    return {call: path for call, (path, _) in node.meta.get("nn_module_stack", {}).items()}


def origin_of(node: Node) -> Origin:
    path = next(reversed(_calls(node).values()), "")
    return Origin(path.replace(".", "/"), node.name, str(node.target))


def _module_results(nodes: Iterable[Node]) -> dict[str, Node]:
    """By its path, the result of each module's first call, if that gives just one tensor."""
    leaving: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in nodes:
        if node.op == "call_function" and hasattr(node.meta.get("val"), "shape"):
            for call, path in _calls(node).items():
                if any(user.op == "output" or call not in _calls(user) for user in node.users):
                    leaving[call, path].append(node)
    results = {path: found for (_, path), found in reversed(leaving.items())}
    return {path: found[0] for path, found in results.items() if path and len(found) == 1}


def source_names(
    values: Mapping[Node, Any], ports: Mapping[str, Node], weights: Mapping[str, Node]
) -> SourceNames:
    """Where names clash, as a module `relu` does with a node, the user's own come first."""
    names = SourceNames(ports)
    for node, value in values.items():
        names.define(node, value, node.all_input_nodes, "")
    own = {node.name: node for node in values if node.op == "call_function"}
    for group in ports, weights, _module_results(values), own:
        for name, node in group.items():
            names.alias(name, node)
    return names
