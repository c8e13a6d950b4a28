"""The walk over a graph that the exporters to other projects' formats share."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from xgraph.compiler.rewrite.fold import fold_constant
from xgraph.errors import Error
from xgraph.formats.foreign import Refusals
from xgraph.formats.text.labels import in_full, labels
from xgraph.graph import Graph
from xgraph.value import Value

#: What a format knows a written value by.
T = TypeVar("T")


class Exporter(abc.ABC, Generic[T]):
    """Writes each node with the rule for its op.

    A rule takes the exporter and a node. It writes the node, or returns an equal value made of
    other ops, which is then written in its place.
    """

    FORMAT: str

    def __init__(self, graph: Graph, rules: Mapping[str, Callable[[Any, Value], T | Value]]):
        if graph.states:
            raise Error(
                f"{self.FORMAT} cannot hold the states {[state.name for state in graph.states]};"
                " turn them into inputs and outputs first with graph.without_state()"
            )
        self.graph, self._rules = graph, rules
        self._written: dict[Value, T] = {}
        self._folded: dict[Value, Value] = {}

    @abc.abstractmethod
    def leaf(self, value: Value) -> T:
        """Writes an input or a constant."""

    @abc.abstractmethod
    def output(self, position: int, value: Value) -> None:
        """Marks a value as the graph's output at a position."""

    def lowered(self, node: Value) -> Value | None:
        """What to write in place of a node, whatever its op."""
        return None

    def written(self, value: Value) -> T:
        """Nodes are visited in order, so this recurses only into what a rule has just made."""
        value = self.folded(value)
        if value not in self._written:
            self._written[value] = self._write(value)
        return self._written[value]

    def folded(self, value: Value) -> Value:
        """The value as a constant, if constants alone decide it."""
        if value.owner is not None or value.data is not None:
            return value
        if value not in self._folded:
            node = value.with_inputs(*map(self.folded, value.inputs))
            constant = fold_constant(node)
            self._folded[value] = value if constant is None else constant
        return self._folded[value]

    def _write(self, value: Value) -> T:
        if value.op.name in ("input", "constant"):
            return self.leaf(value)
        if value.op.name not in self._rules:
            raise Error("the format has no such op")
        node = value.with_inputs(*map(self.folded, value.inputs))
        result: T | Value | None = self.lowered(node)
        if result is None:
            result = self._rules[node.op.name](self, node)
        return self.written(result) if isinstance(result, Value) else result

    def write_graph(self, placeholder: T) -> None:
        """`placeholder` stands for each refused value, so that the rest can still be checked."""
        if names := self.graph.dynamic_dims:
            raise Error(
                f"{self.FORMAT} stores fixed shapes, but the inputs have the dynamic dimensions"
                f" {sorted(names)}; give each a size first with graph.specialize()"
            )
        refusals, known = Refusals(), labels(self.graph)
        for value in self.graph.values:
            with refusals.of(
                value.op.name, f"{in_full(known.get(value, value.op.name))} {value.signature}"
            ):
                try:
                    # Constants are written where they are used.
                    if self.folded(value).data is None:
                        self.written(value)
                except Error:
                    self._written[value], self._folded[value] = placeholder, value
                    raise
        for position, port in enumerate(self.graph.outputs):
            if self._written.get(port.value) is not placeholder:
                with refusals.of("output", repr(port.name)):
                    self.output(position, self.folded(port.value))
        refusals.check(f"{self.FORMAT} cannot express this graph")
