"""Finds which nodes of two graphs correspond, in time linear in their size.

The surest evidence goes first, and each pair that it gives spreads to equal neighbours. What is
left over on either side was inserted or removed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from xgraph.formats.text.digests import Digests
from xgraph.formats.text.literals import short_digest
from xgraph.graph import Graph, Port
from xgraph.ir.attributes import exact_key, settings
from xgraph.value import Value

Pair = tuple[Value, Value]

_LOOKAHEAD = 8


def match_ports(old: Iterable[Port], new: Iterable[Port]) -> dict[Port, Port]:
    """Pairs ports by name, and the rest, which were renamed, by external id."""
    pairs: dict[Port, Port] = {}
    for key in ("name", "external_id"):
        taken = set(pairs.values())
        free = {getattr(port, key): port for port in new if port not in taken}
        pairs |= {
            p: free[getattr(p, key)] for p in old if p not in pairs and getattr(p, key) in free
        }
    return pairs


class Matching:
    """Pairs inputs, states and computed nodes. Constants go with the nodes that use them."""

    def __init__(self, old: Graph, new: Graph, digests: Digests) -> None:
        self.forward: dict[Value, Value] = {}
        self.backward: dict[Value, Value] = {}
        self.inputs = match_ports(old.inputs, new.inputs)
        self.outputs = match_ports(old.outputs, new.outputs)
        self._old, self._new = old.nodes, new.nodes
        self._computed = set(self._old), set(self._new)
        #: Equal numbers mean the same op, attributes and constants.
        self._labels = _labels(digests, old, new)
        named = {state.name: state for state in new.states}
        self.states = {state: named[state.name] for state in old.states if state.name in named}
        ends = [(a.value, b.value) for a, b in self.outputs.items()]
        ends += [(a.update, b.update) for a, b in self.states.items()]

        for a, b in *self.inputs.items(), *self.states.items():
            self._pair(a.value, b.value)
        self._pair_downward(twins=False)
        self._pair_upward(ends, self._if_equal)
        self._pair_downward(twins=True)
        self._pair_upward(self._unique_labels(), self._if_equal)
        self._depths = self._gap_depths(self._old, 0), self._gap_depths(self._new, 1)
        self._pair_upward([*ends, *self._operand_pairs(self.forward.items())], self._closest)

    def _pair(self, a: Value, b: Value) -> None:
        self.forward[a], self.backward[b] = b, a

    def _is_free(self, value: Value, side: int) -> bool:
        return value in self._computed[side] and value not in (self.forward, self.backward)[side]

    def _pair_downward(self, twins: bool) -> None:
        """Pairs equal nodes whose operands are paired. Only with `twins` does it guess."""

        def key(node: Value, source: Callable[[Value], Value | None]) -> Hashable:
            operands = [source(operand) for operand in node.inputs if operand.data is None]
            return self._labels[node], *map(id, operands)

        # Each list has the first node last, to be popped.
        candidates = _grouped(
            (a for a in reversed(self._old) if a not in self.forward), lambda a: key(a, lambda v: v)
        )
        free = [b for b in self._new if b not in self.backward]
        rivals = _grouped(free, lambda b: key(b, lambda v: v))
        for b in free:
            found = candidates.get(key(b, self.backward.get))
            if found and (twins or len(found) == len(rivals[key(b, lambda v: v)]) == 1):
                self._pair(found.pop(), b)

    def _pair_upward(
        self, starts: Iterable[Pair], choose: Callable[[Value, Value], Pair | None]
    ) -> None:
        stack = list(starts)
        while stack:
            a, b = stack.pop()
            if self._is_free(a, 0) and self._is_free(b, 1) and (pair := choose(a, b)):
                self._pair(*pair)
                stack.extend(self._operand_pairs([pair]))

    @staticmethod
    def _operand_pairs(pairs: Iterable[Pair]) -> Iterator[Pair]:
        return (two for a, b in pairs for two in zip(a.inputs, b.inputs, strict=False))

    def _if_equal(self, a: Value, b: Value) -> Pair | None:
        return (a, b) if self._labels[a] == self._labels[b] else None

    def _unique_labels(self) -> list[Pair]:
        """Nodes that their constants identify, wherever they stand."""
        old, new = (
            _grouped((node for node in nodes if self._is_free(node, side)), self._labels.get)
            for side, nodes in enumerate((self._old, self._new))
        )
        return [
            (nodes[0], new[label][0])
            for label, nodes in old.items()
            if len(nodes) == len(new.get(label, ())) == 1
            and any(operand.data is not None for operand in nodes[0].inputs)
        ]

    def _gap_depths(self, nodes: Iterable[Value], side: int) -> dict[Value, int]:
        """For each unpaired node, the length of the longest unpaired chain that ends in it."""
        depths: dict[Value, int] = {}
        for node in nodes:
            if self._is_free(node, side):
                depths[node] = 1 + max((depths.get(v, 0) for v in node.inputs), default=0)
        return depths

    def _closest(self, a: Value, b: Value) -> Pair:
        """These two, or two that line up better once some nodes of one side are stepped over."""
        surplus = self._depths[0][a] - self._depths[1][b]
        if self._if_equal(a, b) or (a.op is b.op and not surplus):
            return a, b
        old, new = self._chain(a, 0), self._chain(b, 1)

        def edits(steps: tuple[int, int]) -> float:
            i, j = steps
            window = zip(old[i : i + _LOOKAHEAD], new[j:], strict=False)
            changes = sum(
                (self._labels[x] != self._labels[y]) + (x.op is not y.op) / 2 for x, y in window
            )
            return changes + i + j + abs(surplus - i + j)

        # Only a better likeness than that of `a` and `b` is a reason to step.
        likeness = self._labels.get if a.op is b.op else lambda node: node.op
        options = [(0, 0)]
        options += [(i, 0) for i, x in enumerate(old[:_LOOKAHEAD]) if likeness(x) == likeness(b)]
        options += [(0, j) for j, y in enumerate(new[:_LOOKAHEAD]) if likeness(y) == likeness(a)]
        i, j = min(options, key=edits)
        return old[i], new[j]

    def _chain(self, node: Value, side: int) -> list[Value]:
        """`node` and the nearest of the longest unpaired chain that leads to it."""
        chain = [node]
        while len(chain) < 2 * _LOOKAHEAD:
            free = [operand for operand in chain[-1].inputs if self._is_free(operand, side)]
            if not free:
                break
            chain.append(max(free, key=self._depths[side].__getitem__))
        return chain


def _labels(digests: Digests, *graphs: Graph) -> dict[Value, int]:
    numbers: dict[Hashable, int] = {}
    labels: dict[Value, int] = {}
    for value in (value for graph in graphs for value in graph.values):
        label: Hashable
        if value.data is not None:
            digest = digests.get((value, "data"))
            label = value.dtype, value.dims, digest.sha256 if digest else short_digest(value.data)
        else:
            attributes = tuple(exact_key(kind, setting) for _, kind, setting in settings(value))
            constants = tuple(None if v.data is None else labels[v] for v in value.inputs)
            label = value.op, attributes, constants
        labels[value] = numbers.setdefault(label, len(numbers))
    return labels


def _grouped(
    nodes: Iterable[Value], key: Callable[[Value], Hashable]
) -> dict[Hashable, list[Value]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[key(node)].append(node)
    return groups
