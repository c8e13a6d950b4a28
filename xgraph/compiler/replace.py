"""Replaces named values of a graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from xgraph.compiler.specialize import sizes_of
from xgraph.errors import Error
from xgraph.graph import Graph, StatePort
from xgraph.ir import dims
from xgraph.ir.origin import inheriting
from xgraph.names import Name, collected, untied
from xgraph.value import Value


def replace(graph: Graph, changes: Mapping[str, Any]) -> Graph:
    if not isinstance(changes, Mapping):
        raise Error(f"replace takes a dict from name to array or function, not {changes!r:.60}")
    graph = _sized_for(graph, changes)
    targets: dict[Value, Name] = {}
    for text in changes:
        for name in graph.lookup(text, to_replace=True):
            if (other := targets.setdefault(name.value, name)) is not name:
                raise Error(f"replace: {other.text!r:.200} and {text!r:.200} are the same value")
    made: dict[Value, Value] = {}
    meanings: dict[str, Value] = {}
    for old in graph.values:
        new = old
        if not made.keys().isdisjoint(old.inputs):
            new = old.with_inputs(*(made.get(operand, operand) for operand in old.inputs))
        if old in targets:
            name = attrs.evolve(targets[old], value=new)
            try:
                if name.text not in meanings:
                    meanings[name.text] = _changed(name, changes[name.text])
                with inheriting(old.origin):
                    new = name.stored(meanings[name.text])
            except Error as error:
                raise Error(f"replace: {name.text!r:.200}: {error}") from None
        if new is not old:
            made[old] = new

    def names(values: tuple[Value, ...]) -> list[Name]:
        live, olds, kept = {*values}, {*graph.values}, []
        for name in graph.named:
            new = made.get(name.value, name.value)
            if new in live and name.view == targets.get(name.value, name).view and _fits(name, new):
                kept.append(attrs.evolve(name, value=new))
        return untied(kept) + collected((value for value in values if value not in olds), None)

    outputs = [attrs.evolve(p, value=made.get(p.value, p.value)) for p in graph.outputs]
    states = [StatePort(s.name, s.value, made.get(s.update, s.update)) for s in graph.states]
    found = [made.get(size, size) for size in graph.found_sizes.values()]
    inputs = [p for p in graph.inputs if p.name not in changes or callable(changes[p.name])]
    return Graph.of(inputs, outputs, states, found, names)


def _sized_for(graph: Graph, changes: Mapping[str, Any]) -> Graph:
    """An array in the place of an input fixes that input's dynamic sizes."""
    fixed = [p for p in graph.inputs if p.name in changes and not callable(changes[p.name])]
    shapes = [np.shape(changes[port.name]) for port in fixed]
    sizes = sizes_of(attrs.evolve(graph, inputs=tuple(fixed)), shapes)
    return graph.specialize(sizes) if sizes else graph


def _changed(name: Name, change: Any) -> Value:
    """What the name is to stand for."""
    with inheriting(name.value.origin):
        old = name.meaning()
    if callable(change):
        return Value.lift(change(old), old.dtype)
    new = Value.lift(change, old.dtype)
    if (new.dtype, new.ndim) != (old.dtype, old.ndim) or any(map(dims.differ, new.dims, old.dims)):
        raise Error(
            f"the array must be {old.signature}, not {new.signature};"
            " only a function may give another shape or dtype"
        )
    return new


def _fits(name: Name, new: Value) -> bool:
    """Whether the name's view is one that `new` can take."""
    if "reshape" in dict(name.view):
        return new.dims == name.value.dims
    return not name.view or new.ndim == name.value.ndim
