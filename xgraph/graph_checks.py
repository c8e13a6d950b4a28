"""What a graph must meet as a whole, beyond the rules of its nodes."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING, Any

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.node import INPUT
from xgraph.ir.quant import DYNAMIC
from xgraph.ops import control
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph.graph import Graph, Port


def check_ports(inputs: tuple[Port, ...], outputs: tuple[Port, ...]) -> None:
    if not outputs:
        raise Error("a graph needs an output; mark one with output(name, value)")
    for kind, keys in (
        ("input name", [port.name for port in inputs]),
        ("output name", [port.name for port in outputs]),
        ("external id", [port.external_id for port in inputs + outputs]),
    ):
        seen: set[object] = set()
        for key in keys:
            if key in seen:
                raise Error(f"{kind} {key!r} is used twice")
            seen.add(key)
    if len({port.value for port in inputs if port.value.op is INPUT}) != len(inputs):
        raise Error("each input must be a value of its own that no op computes")
    for port in outputs:
        if port.quant is DYNAMIC or port.dtype.name == "int4":
            raise Error(
                f"output {port.name!r} cannot be int4 or quantize_dynamic(); dequantize() it"
            )


def check_states(graph: Graph) -> None:
    taken = {port.name for port in graph.inputs}
    for state in graph.states:
        try:
            if state.name in taken:
                raise Error("the name is taken; choose another")
            taken.add(state.name)
            check_update(state.value, state.update, graph.state_dims)
        except Error as error:
            raise Error(f"state {state.name!r}: {error}") from None


def check_update(state: Value, update: Value, changing: Container[str]) -> None:
    """Only the sizes that are `changing` may differ."""
    pairs = zip(state.dims, update.dims, strict=False)
    if (state.ndim, state.dtype, state.quant) != (update.ndim, update.dtype, update.quant) or any(
        dims.name_of(old) not in changing and dims.differ(old, new) for old, new in pairs
    ):
        raise Error(
            f"{update.signature} cannot update {state.signature}; only a named size that no input"
            " has may change"
        )


def unknown_sizes(graph: Graph) -> set[str]:
    """The names that nodes use and no input has."""
    used: set[Any] = set()
    for value in graph.values[len(graph.sources) :]:
        if value.op is INPUT:
            raise Error("an output depends on an input of another builder")
        if value.attrs:
            used.update(dim for item in value.attrs.values() if type(item) is tuple for dim in item)
    return dims.names_in(*used) - {*graph.dynamic_dims}


def check_size_order(sizes: list[Value]) -> None:
    """For the `size` nodes of a file, in its order. Their names could otherwise form a cycle."""
    later: dict[str, Value] = {}
    for size in sizes:
        if later.setdefault(name := control.size_name(size), size) is not size:
            raise Error(f"two nodes find the size {name!r:.60}")
    seen: set[Value] = set()
    for size in sizes:
        stack = [size]
        while stack:
            if (value := stack.pop()) not in seen:
                seen.add(value)
                stack += value.inputs
                if early := control.sizes_used(value, later):
                    name = control.size_name(early[0])
                    raise Error(f"the size {name!r:.60} is used before it is found")
        del later[control.size_name(size)]


def check_control(graph: Graph) -> None:
    free = control.free_parameters(graph.values, graph.found_sizes)
    if any(free[result] for result in graph.results):
        raise Error("an output uses a value from inside a loop's body; return it from the body")
    bound = [x for v in graph.values if v.op is control.LOOP for x in control.loop_of(v).parameters]
    if len(bound) != len(set(bound)):
        raise Error("a parameter belongs to two loops")
    if any(x.op in (control.COND, control.LOOP) for x in _read_as_tensors(graph)):
        raise Error("only `result` can read a cond or a loop")
    if clash := graph.found_sizes.keys() & {*graph.dynamic_dims}:
        raise Error(f"an input has the size {min(clash)!r}, which a node finds too")


def _read_as_tensors(graph: Graph) -> list[Value]:
    readers = (value for value in graph.values if value.op is not control.RESULT)
    return graph.results + [operand for value in readers for operand in value.inputs]
