"""Calls a graph on values, by recording its nodes again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from xgraph.builder import Builder
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.naming import Tag
from xgraph.ir.node import resized
from xgraph.ir.origin import inheriting
from xgraph.numpy_api.tracing import accepts_traced
from xgraph.ops.control import SIZE, found_size, size_name
from xgraph.value import Value


@accepts_traced
def call(graph: Graph, operands: Sequence[Any], named: dict[str, Any]) -> list[Value]:
    """The graph's outputs, computed from these operands in their builder."""
    names = [port.name for port in graph.inputs]
    if named:
        if set(named) != set(rest := names[len(operands) :]):
            raise Error(f"the inputs that are left to name are {rest}, not {list(named)}")
        operands = [*operands, *(named[name] for name in rest)]
    if len(operands) != len(names):
        raise Error(f"the graph takes {len(names)} inputs, {names}, not {len(operands)}")
    if operands and not any(isinstance(operand, Value) for operand in operands):
        raise Error("calling a graph records it on a builder's values; to run it, use a Session")
    sizes: dict[str, Dim] = {}
    made: dict[Value, Value] = {}
    for port, operand in zip(graph.inputs, operands, strict=True):
        try:
            made[port.value] = _bound(port.value, Value.lift(operand, port.dtype), sizes)
        except Error as error:
            raise Error(f"input {port.name!r}: {error}") from None
    builder = Builder.of(*made.values())
    if builder is None:
        if graph.states:
            raise Error("a graph with state needs a value that depends on an input of a builder")
        builder = Builder()
    sizes |= {name: builder.unused_size(name) for name in graph.state_dims}
    size_of = dims.evaluator(sizes)
    for state in graph.states:
        shape = tuple(map(size_of, state.value.dims))
        made[state.value] = builder.state(state.name, shape, state.dtype, quant=state.quant)
    for value in graph.values[len(graph.sources) :]:
        if value.op is SIZE:
            sizes[size_name(value)] = found_size(made[value.inputs[0]])
        elif value.data is not None:
            made[value] = attrs.evolve(value, tags=())
        else:
            operands = [made[operand] for operand in value.inputs]
            with inheriting(value.origin._replace(scope=builder.scoped(value.origin.scope))):
                settings = resized(value.attrs, size_of)
                made[value] = Value.apply(value.op, *operands, quant=value.quant, **settings)
    for state in graph.states:
        builder.update(made[state.value], made[state.update])
    _copy_names(graph, made, size_of, builder)
    return [made[port.value] for port in graph.outputs]


def _copy_names(
    graph: Graph, made: dict[Value, Value], size_of: Callable[[Dim], Dim], builder: Builder
) -> None:
    """Calls of one graph in one scope share its weights, so each of those keeps one name."""
    this_call, ports = object(), {port.name for port in graph.outputs}
    for name in graph.named:
        if name.value in made and name.text not in ports:
            text = builder.claim(name.text, this_call if name.value.data is None else graph)
            made[name.value].draft_tag(Tag(text, name.resized(size_of).view, name.is_replaceable))


def _bound(port: Value, value: Value, sizes: dict[str, Dim]) -> Value:
    """`value` in the place of an input, whose dynamic sizes join `sizes`."""
    shape = tuple(
        dim if isinstance(dim, int) else sizes.setdefault(str(dim), size)
        for dim, size in zip(port.dims, value.dims, strict=False)
    )
    if (value.ndim, value.dtype) != (port.ndim, port.dtype) or any(
        map(dims.differ, shape, value.dims)
    ):
        pairs = zip(port.dims, shape, value.dims, strict=False)
        known = [f", with {dim} = {size}" for dim, size, own in pairs if dim != size != own]
        raise Error(f"it must be {port.signature}{''.join(known)}, not {value.signature}")
    if value.quant != port.quant:
        raise Error(f"its quantization must be {port.quant}, not {value.quant}")
    # A reshape that changes one size checks it, on each run.
    for axis in range(value.ndim):
        value = value.reshape(shape[: axis + 1] + value.dims[axis + 1 :])
    return value
