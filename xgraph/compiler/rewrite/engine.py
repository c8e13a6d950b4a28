"""Applies a rule to every node of a graph, in one pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TypeAlias

import attrs

from xgraph.graph import Graph, Port, StatePort
from xgraph.ir.node import Op
from xgraph.ir.origin import inheriting
from xgraph.names import followed
from xgraph.value import Value

#: How many nodes and outputs read each value. A value made during the pass counts as read once.
Uses: TypeAlias = Callable[[Value], int]
#: Takes a node whose operands are already rewritten; returns what replaces it, or None.
Rule: TypeAlias = Callable[[Value, Uses], Value | None]


def use_counts(graph: Graph) -> Counter[Value]:
    uses = Counter(operand for value in graph.values for operand in value.inputs)
    uses.update(graph.results)
    return uses


def rewrite(
    graph: Graph, rules: Rule | Mapping[Op, Rule], origins: dict[Value, Value] | None = None
) -> Graph:
    """Applies one rule to every node, or to each node the rule for its op.

    `origins` maps values to those of an earlier graph that they equal, and is kept up to date.
    """
    counts = use_counts(graph)
    new_counts: dict[Value, int] = {}
    replaced: dict[Value, Value] = {}

    def uses(value: Value) -> int:
        return counts[value] + new_counts.get(value, 0) or 1

    rule_for = rules.get if isinstance(rules, Mapping) else lambda _: rules
    for old in graph.values[len(graph.sources) :]:
        new = old
        if replaced and not replaced.keys().isdisjoint(old.inputs):
            new = old.with_inputs(*[replaced.get(operand, operand) for operand in old.inputs])
        if (rule := rule_for(old.op)) and old.data is None:
            with inheriting(old.origin):
                result = rule(new, uses)
            new = new if result is None else result
        if new is not old:
            replaced[old] = new
            new_counts[new] = new_counts.get(new, 0) + counts[old]
            if origins is not None and old in origins:
                origins.setdefault(new, origins[old])
    return replace_values(graph, replaced)


def replace_values(graph: Graph, replaced: Mapping[Value, Value]) -> Graph:
    """The graph with the values at its ports replaced."""
    if not replaced:
        return graph
    inputs, outputs = (
        tuple(Port(p.name, replaced.get(p.value, p.value), p.external_id) for p in ports)
        for ports in (graph.inputs, graph.outputs)
    )
    states = tuple(
        StatePort(s.name, replaced.get(s.value, s.value), replaced.get(s.update, s.update))
        for s in graph.states
    )
    found = [replaced.get(size, size) for size in graph.found_sizes.values()]
    return _with_names(Graph.unchecked(inputs, outputs, states, found or None), graph, replaced)


def _with_names(graph: Graph, earlier: Graph, replaced: Mapping[Value, Value]) -> Graph:
    if not earlier.named:
        return graph
    return attrs.evolve(graph, named=tuple(followed(earlier.named, replaced, {*graph.values})))
