"""Finds out which names can still be cut at, once a graph has been rewritten.

A rewrite may let a node read past its operand, or give two names one value. The graph computes
the same, but replacing such a value would no longer mean what it meant in the source. So what each
named value is computed from is compared, before and after.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import TypeVar

import attrs

from xgraph.graph import Graph
from xgraph.names import Name, is_view, on_operand, tagged
from xgraph.value import Value

K = TypeVar("K", bound=Hashable)


class Lineage:
    """A source's tensors, each under any key."""

    def __init__(self) -> None:
        #: What each is computed from, in an order that can run.
        self.reads: dict[Hashable, list[Hashable]] = {}
        #: The tensor for each name, those of the ports included.
        self.keys: dict[str, Hashable] = {}
        self._lost: set[str] = set()

    @classmethod
    def of(cls, graph: Graph) -> Lineage:
        lineage = cls()
        if graph.named:
            lineage.reads = {value: list(value.inputs) for value in graph.values}
            for name in (name for text in graph.names for name in graph.lookup(text)):
                is_first = lineage.keys.setdefault(name.text, name.value) is name.value
                if not (is_first and name.is_replaceable):
                    lineage._lost.add(name.text)
        return lineage

    def settled(self, graph: Graph) -> Graph:
        """The rewritten graph, with names that say whether they are replaceable."""
        if not self.keys:
            return graph
        ports = _ports(graph)
        texts = self.keys.keys() - {port.text for port in ports}
        found = {(name.text, name.value): name for name in graph.named if name.text in texts}
        constants = (value for value in graph.values if value.data is not None)
        for name, tag in tagged(constants, None):
            if name.text in texts and tag.scopes is None:
                found.setdefault((name.text, name.value), name)
        names = self._anchored([*ports, *found.values()])
        places: dict[Hashable, set[Value]] = defaultdict(set)
        for name in names:
            places[self.keys[name.text]].add(name.value)
        broken = self._broken(graph, places)
        lost = self._lost | {text for text, key in self.keys.items() if key in broken}
        names = [attrs.evolve(x, is_replaceable=False) if x.text in lost else x for x in names]
        inputs = {port.name for port in graph.inputs}
        kept = [x for x in names if x.text in texts or not (x.is_plain or x.text in inputs)]
        return attrs.evolve(graph, named=tuple(sorted(kept, key=lambda name: name.text)))

    def _anchored(self, names: list[Name]) -> list[Name]:
        """Moves each name off views that no earlier name lies below, as readers may skip those."""
        position = {key: index for index, key in enumerate(self.reads)}
        known = [name for name in names if name.text in self.keys]
        holders: dict[Value, Hashable] = {}
        anchored = []
        for name in sorted(known, key=lambda x: position[self.keys[x.text]]):
            key, lowest = self.keys[name.text], name
            while is_view(lowest.value) and lowest.value not in holders:
                lowest = on_operand(lowest)
            anchored.append(lowest if holders.get(lowest.value, key) is key else name)
            holders.setdefault(anchored[-1].value, key)
        return anchored

    def _broken(self, graph: Graph, places: Mapping[Hashable, set[Value]]) -> set[Hashable]:
        """`places` has the values that stand for each tensor that is left."""
        holders: dict[Value, set[Hashable]] = defaultdict(set)
        for key, values in places.items():
            for value in values:
                holders[value].add(key)
        before = _nearest(self.reads, places)
        after = _nearest({value: value.inputs for value in graph.values}, holders)
        broken: set[Hashable] = set()
        #: For each tensor: itself, and those in the same place that it is only another form of.
        forms: dict[Hashable, set[Hashable]] = {}
        sources: dict[Hashable, set[Hashable]] = {}
        for key in (key for key in self.reads if key in places):
            forms[key], sources[key] = {key}, set()
            for parent in before[key]:
                is_form = not places[parent].isdisjoint(places[key])
                forms[key] |= forms[parent] if is_form else set()
                sources[key] |= sources[parent] if is_form else {parent}
            operands = set().union(*(after[value] for value in places[key]))
            strangers = set(operands)
            for source in sources[key]:
                read = places[source] & operands
                strangers -= read
                broken |= set() if read else forms[source]
                broken.update(*(holders[value] - forms[source] for value in read))
            broken.update(*(holders[value] for value in strangers))
            if any(value.data is None for value in strangers):  # It was reached past one of them.
                broken.update(*(forms[source] for source in sources[key]))
        for port in graph.outputs:
            if (key := self.keys.get(port.name)) in forms:
                broken.update(*(holders[value] - forms[key] for value in places[key]))
        return broken


def _ports(graph: Graph) -> list[Name]:
    return [Name(text, value) for text, value in graph.ports.items()]


def _nearest(reads: Mapping[K, Iterable[K]], marked: Container[K]) -> dict[K, frozenset[K]]:
    """For each item, the marked ones that it reads, directly or through others that are not."""
    nearest: dict[K, frozenset[K]] = {}
    for item, operands in reads.items():
        parts = [frozenset([x]) if x in marked else nearest[x] for x in operands if x in nearest]
        nearest[item] = parts[0] if len(parts) == 1 else frozenset().union(*parts)
    return nearest
