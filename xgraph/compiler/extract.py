"""Cuts a part out of a graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.graph import Graph, Port, StatePort, in_order
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Expression, Shape, Symbolic
from xgraph.ir.naming import unused
from xgraph.ir.node import INPUT, resized
from xgraph.ir.origin import NOWHERE, inheriting
from xgraph.names import Name, untied
from xgraph.ops.control import needs
from xgraph.value import Value


def extract(graph: Graph, inputs: Iterable[str] | None, outputs: Iterable[str] | None) -> Graph:
    if inputs is None and outputs is None:
        return graph
    ends = {port.name: [Name(port.name, port.value)] for port in graph.outputs}
    if outputs is not None:
        ends = {text: ends.get(text) or graph.lookup(text) for text in _listed(outputs, "outputs")}
    texts = [port.name for port in graph.inputs] if inputs is None else _listed(inputs, "inputs")
    starts = {text: graph.lookup(text, to_replace=True) for text in texts}
    part = _Part(graph, starts, [names[0].value for names in ends.values()])
    if inputs is None:
        starts = {text: starts[text] for text in part.used_inputs()}
    with inheriting(NOWHERE):
        ins = [Port(text, part.input(names), id) for id, (text, names) in enumerate(starts.items())]
        states = part.copy()
        outs = [
            Port(text, part.moved(names[0]).meaning(), id)
            for id, (text, names) in enumerate(ends.items(), len(ins))
        ]
    cuts = {name.value: name.view for names in starts.values() for name in names}
    inner = [x for x in graph.named if x.text not in starts and cuts.get(x.value, x.view) == x.view]
    return Graph.of(ins, outs, states, part.found(), lambda values: part.names(inner, values))


def _listed(names: Iterable[str], kind: str) -> list[str]:
    texts = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(text, str) for text in texts) or len({*texts}) < len(texts):
        raise Error(f"extract: {kind} must be a list of different names, not {names!r:.200}")
    return texts


class _Part:
    """What some values need, back to the cuts, and its copy."""

    def __init__(self, graph: Graph, starts: dict[str, list[Name]], ends: list[Value]) -> None:
        self.graph, self.sizes = graph, _Sizes(graph)
        self._builder = Builder()
        self._made: dict[Value, Value] = {}
        cuts = {name.value for names in starts.values() for name in names}
        given = {dims.name_of(dim) for value in cuts for dim in value.dims}
        found = {name: size for name, size in graph.found_sizes.items() if name not in given}
        self.states: list[StatePort] = []
        while True:
            roots = ends + [state.update for state in self.states]
            self.values = in_order([], roots, lambda x: () if x in cuts else needs(x, found))
            self._used = {*self.values}
            self._used_sizes = _sizes_in(x for x in self.values if x not in cuts)
            lacking = self._used_sizes & {*graph.state_dims} - given
            states = [
                state
                for state in graph.states
                if state.value not in cuts
                and (state.value in self._used or lacking & dims.names_in(*state.value.dims))
            ]
            if states == self.states:
                break
            self.states = states

    def used_inputs(self) -> list[str]:
        """Those whose contents the part reads, and those that alone can give it a size."""
        used = {port for port in self.graph.inputs if port.value in self._used}
        wanted = self._used_sizes | {n for s in self.states for n in dims.names_in(*s.value.dims)}
        for port in self.graph.inputs:
            known = dims.names_in(*(dim for other in used for dim in other.value.dims))
            used.update([port] * bool(dims.names_in(*port.value.dims) & wanted - known))
        return [port.name for port in self.graph.inputs if port in used]

    def input(self, names: list[Name]) -> Value:
        text, old = names[0].text, names[0].meaning()
        shape = tuple(self.sizes.declared(dim, f"{text}_{i}") for i, dim in enumerate(old.dims))
        new = self._builder.input(text, shape, old.dtype, quant=old.quant)
        for name in names:
            if name.value in self._made:
                raise Error(f"extract: {text!r:.200} is the same value as another of the inputs")
            sized = attrs.evolve(name.value, dims=tuple(map(self.sizes.of, name.value.dims)))
            self._made[name.value] = attrs.evolve(name.resized(self.sizes.of), value=sized).stored(
                new
            )
        return new

    def copy(self) -> list[StatePort]:
        made = self._made
        for state in self.states:
            shape = tuple(map(self.sizes.of, state.value.dims))
            made[state.value] = self._builder.state(
                state.name, shape, state.dtype, quant=state.quant
            )
        missing = [
            p.name for p in self.graph.inputs if p.value in self._used and p.value not in made
        ]
        if missing:
            raise Error(f"extract: the outputs also depend on the inputs {missing}")
        for old in self.values:
            if old.op is INPUT or old.data is not None:
                made.setdefault(old, old)
            elif old not in made:
                operands = [made[operand] for operand in old.inputs]
                made[old] = old.with_inputs(*operands, **resized(old.attrs, self.sizes.of))
                self.sizes.learn(old.dims, made[old].dims)
        known = self._builder.dynamic_dims()
        if lost := _sizes_in(made.values()) - known - self.graph.found_sizes.keys():
            raise Error(
                f"extract: the part uses the size {min(lost)!r}, which its inputs do not give;"
                " add an input that has it, or fix it first with specialize()"
            )
        return [
            StatePort(state.name, made[state.value], made[state.update]) for state in self.states
        ]

    def moved(self, name: Name) -> Name:
        return attrs.evolve(name.resized(self.sizes.of), value=self._made[name.value])

    def found(self) -> list[Value]:
        return [self._made[x] for x in self.graph.found_sizes.values() if x in self._made]

    def names(self, names: list[Name], values: tuple[Value, ...]) -> list[Name]:
        live, known = {*values}, dims.names_in(*(dim for value in values for dim in value.dims))
        moved = untied(self.moved(name) for name in names if self._made.get(name.value) in live)
        return [x for x in moved if dims.names_in(*(n for _, s in x.view for n in s)) <= known]


def _sizes_in(values: Iterable[Value]) -> set[str]:
    """The dynamic sizes that these nodes' attributes name."""
    spans = (item for value in values for item in value.attrs.values() if type(item) is tuple)
    return dims.names_in(*(dim for span in spans for dim in span))


class _Sizes:
    """An input's size must be a name, so a size such as (height + 1)//2 becomes one at a cut.

    Later nodes may use sizes that came from it, so each of those is noted as it comes up.
    """

    def __init__(self, graph: Graph) -> None:
        self._names = {name: dims.named(name) for name in (*graph.dynamic_dims, *graph.found_sizes)}
        self._known: dict[Expression, Any] = {}
        self._evaluate = dims.evaluator(self._names)

    def of(self, dim: Dim) -> Dim:
        return self._evaluate(dim)

    def declared(self, dim: Dim, name: str) -> Dim:
        if isinstance(dim, Symbolic) and not dims.name_of(dim) and dim not in self._known:
            name = unused(name, self._names)
            self._names[name] = dims.named(name)
            self.learn((dim,), (self._names[name],))
        return self._known.get(dim, dim) if isinstance(dim, Symbolic) else dim

    def learn(self, olds: Shape, news: Shape) -> None:
        for old, new in zip(olds, news, strict=True):
            if isinstance(old, Symbolic) and old != new and old not in self._known:
                self._known[old] = new
                offset = old.terms.get((), 0)
                if (factor := dims.only_factor(old - offset)) and factor.function != "name":
                    self._known.setdefault(factor, new - offset)
                self._evaluate = dims.evaluator(self._names, known=self._known)
