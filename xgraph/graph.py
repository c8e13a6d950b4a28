"""`Graph`: an immutable set of nodes with named inputs and outputs."""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from xgraph import graph_checks
from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.dynamic_size import DynamicSize, UserDim
from xgraph.ir.node import CONSTANT, INPUT, check_count
from xgraph.ir.quant import Quant
from xgraph.names import Name, checked, unknown_name
from xgraph.ops import control
from xgraph.ops.method import Operand, integer
from xgraph.value import Value


@attrs.frozen(eq=False)
class NamedValue:
    name: str
    value: Value

    @property
    def shape(self) -> tuple[UserDim, ...]:
        return DynamicSize.shape(self.value.dims)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def quant(self) -> Quant | None:
        return self.value.quant


@attrs.frozen(eq=False)
class Port(NamedValue):
    """An input or output of a graph."""

    external_id: int


@attrs.frozen(eq=False)
class StatePort(NamedValue):
    """A value that lasts between runs, and what it becomes after each."""

    update: Value


@attrs.frozen(eq=False)
class Tensor:
    """A value as XNNPACK describes it. A value with several ports has the id of the first."""

    id: int
    dims: tuple[UserDim, ...]
    dtype: DType
    quant: Quant | None
    external_id: int | None
    is_input: bool
    is_output: bool
    data: Array | None


@attrs.frozen(eq=False, repr=False)
class Graph:
    """What `Builder.build` and `load` return. Graphs are equal if they serialize alike."""

    #: Both in the order of their external ids.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    #: The `sources`, then everything that the `results` need, each after its operands.
    values: tuple[Value, ...]
    states: tuple[StatePort, ...] = ()
    #: In alphabetical order.
    named: tuple[Name, ...] = ()

    @classmethod
    def of(
        cls,
        inputs: Iterable[Port],
        outputs: Iterable[Port],
        states: Iterable[StatePort] = (),
        found: Iterable[Value] = (),
        names: Callable[[tuple[Value, ...]], Iterable[Name]] = lambda values: (),
    ) -> Graph:
        """The graph between these ports, checked. `found` is as for `unchecked`, and
        `names` gives the names of the values that it turns out to have.
        """
        ins, outs = (
            tuple(sorted(ports, key=lambda p: p.external_id)) for ports in (inputs, outputs)
        )
        graph_checks.check_ports(ins, outs)
        graph = cls.unchecked(ins, outs, tuple(states))
        if unknown := graph_checks.unknown_sizes(graph):
            graph = cls.unchecked(ins, outs, graph.states, found)
            unknown = graph_checks.unknown_sizes(graph) - graph.found_sizes.keys()
        if unknown:
            raise Error(f"no input has the dynamic dimension {min(unknown)!r}")
        graph_checks.check_states(graph)
        check_count(len(graph.values), "values")
        if named := checked(names(graph.values), graph.ports):
            graph = attrs.evolve(graph, named=named)
        if graph.has_control:
            graph_checks.check_control(graph)
            graph = graph._with_numbered_sizes()
        return graph

    @classmethod
    def unchecked(
        cls,
        inputs: tuple[Port, ...],
        outputs: tuple[Port, ...],
        states: tuple[StatePort, ...] = (),
        found: Iterable[Value] | None = None,
    ) -> Graph:
        """No operand leads to a `size` node, so those of an earlier graph must be among `found`."""
        ends = cls(inputs, outputs, (), states)
        if found is None:
            return cls(inputs, outputs, in_order(ends.sources, ends.results), states)
        sizes = {control.size_name(size): size for size in found}
        values = in_order(ends.sources, ends.results, lambda value: control.needs(value, sizes))
        return cls(inputs, outputs, values, states)

    @property
    def sources(self) -> list[Value]:
        """The values of the inputs, then of the states."""
        return [port.value for port in self.inputs] + [state.value for state in self.states]

    @property
    def results(self) -> list[Value]:
        """The values of the outputs, then the states' updates."""
        return [port.value for port in self.outputs] + [state.update for state in self.states]

    @property
    def nodes(self) -> tuple[Value, ...]:
        """The values that ops compute, in an order that can run."""
        return tuple(v for v in self.values if v.op is not INPUT and v.op is not CONSTANT)

    @property
    def dynamic_dims(self) -> tuple[str, ...]:
        """The names of the dimensions that may change between runs."""
        return _names(self.sources)

    @cached_property
    def found_sizes(self) -> dict[str, Value]:
        """The names of the sizes that a run computes, and the node that finds each."""
        return {control.size_name(v): v for v in self.values if v.op is control.SIZE}

    def is_open(self, value: Value) -> bool:
        """Whether only a run finds the size of this value."""
        return not self.found_sizes.keys().isdisjoint(dims.names_in(*value.dims))

    @cached_property
    def has_control(self) -> bool:
        """Whether it has a branch, a loop or a size that a run computes."""
        return not control.CONTROL_OPS.isdisjoint(map(operator.attrgetter("op"), self.values))

    @cached_property
    def state_dims(self) -> tuple[str, ...]:
        """The dynamic dimensions that only states have, which an update may change."""
        return self.dynamic_dims[len(_names([port.value for port in self.inputs])) :]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """A description of each of `values`."""
        ids = {port.value: port.external_id for port in reversed(self.inputs + self.outputs)}
        outputs = {port.value for port in self.outputs}
        return tuple(
            Tensor(
                i,
                DynamicSize.shape(v.dims),
                v.dtype,
                v.quant,
                ids.get(v),
                v.op is INPUT and v in ids,
                v in outputs,
                None if v.data is None else np.asarray(v.data),
            )
            for i, v in enumerate(self.values)
        )

    @property
    def names(self) -> tuple[str, ...]:
        """What `graph[name]` finds: the inputs, states and outputs, and then the other names."""
        return tuple(self._by_name)

    def __getitem__(self, name: str) -> Value:
        """The value with this name. That of an imported model is in the model's own layout."""
        return self.lookup(name)[0].meaning()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._by_name

    def lookup(self, name: str, *, to_replace: bool = False) -> list[Name]:
        if name not in self:
            raise unknown_name(name, self.names, any(v.origin.operator for v in self.values))
        if to_replace and not all(found.is_replaceable for found in self._by_name[name]):
            raise Error(
                f"{name!r:.200} can only be read: the graph was rewritten, which merged this value"
                " with another or into a node that uses it; choose a value before or after it"
            )
        return self._by_name[name]

    @property
    def ports(self) -> dict[str, Value]:
        """The inputs, states and outputs by name. An output gives way to an input."""
        ports: dict[str, Value] = {}
        for port in *self.inputs, *self.states, *self.outputs:
            ports.setdefault(port.name, port.value)
        return ports

    @cached_property
    def _by_name(self) -> dict[str, list[Name]]:
        groups = itertools.groupby(self.named, operator.attrgetter("text"))
        ports = {text: [Name(text, value)] for text, value in self.ports.items()}
        return ports | {text: list(names) for text, names in groups}

    def with_state(self, pairs: Mapping[str, str]) -> Graph:
        """Turns each input name and output name into a state, which takes the input's name."""
        if not isinstance(pairs, Mapping):
            raise Error(
                f"with_state takes a dict from input name to output name, not {pairs!r:.60}"
            )
        ins, outs = ({port.name: port for port in ports} for ports in (self.inputs, self.outputs))
        for kind, ports, names in ("input", ins, pairs), ("output", outs, pairs.values()):
            for name in names:
                if name not in ports:
                    raise Error(f"there is no {kind} {name!r:.60}, only {list(ports)}")
        states = [StatePort(name, ins[name].value, outs[pairs[name]].value) for name in pairs]
        return Graph.of(
            [port for port in self.inputs if port.name not in pairs],
            [port for port in self.outputs if port.name not in pairs.values()],
            [*self.states, *states],
            self.found_sizes.values(),
            lambda values: self.named,
        )

    def without_state(self) -> Graph:
        """Turns each state into a last input with its name, and a last output "next <name>"."""
        if not self.states:
            return self
        ids = itertools.count(max(port.external_id for port in self.inputs + self.outputs) + 1)
        inputs = [Port(state.name, state.value, next(ids)) for state in self.states]
        outputs, taken = [], {port.name for port in self.outputs}
        for state in self.states:
            name = f"next {state.name}"
            while name in taken:
                name = f"next {name}"
            taken.add(name)
            outputs.append(Port(name, state.update, next(ids)))
        return Graph(
            (*self.inputs, *inputs), (*self.outputs, *outputs), self.values, (), self.named
        )

    # Rewrites, formats and tools are built on graphs, so they load on first use.

    def __call__(self, /, *values: Operand, **named: Operand) -> Any:
        """Records the graph's nodes in the builder of `values`, which stand for its inputs.

        Returns the output, or a tuple of them. The graph's states become states of that builder.
        """
        from xgraph.compiler.compose import call

        outputs = call(self, values, named)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def extract(
        self, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None
    ) -> Graph:
        """The part that computes the values named in `outputs` from those named in `inputs`.

        By default they are the graph's outputs, and those of its inputs that the part needs.
        """
        from xgraph.compiler.extract import extract

        return extract(self, inputs, outputs)

    def replace(self, changes: Mapping[str, Operand | Callable[[Value], Operand]]) -> Graph:
        """The graph with each named value replaced by an array, or by a function of it."""
        from xgraph.compiler.replace import replace

        return replace(self, changes)

    def _with_numbered_sizes(self) -> Graph:
        """Found sizes are numbered in order, whatever they were called while it was built."""
        from xgraph.compiler.specialize import specialize

        unused = (f"found{n}" for n in itertools.count() if f"found{n}" not in self.dynamic_dims)
        names = dict(zip(self.found_sizes, unused, strict=False))
        if all(old == new for old, new in names.items()):
            return self
        names |= {name: name for name in self.dynamic_dims}
        graph = specialize(self, {old: dims.named(new) for old, new in names.items()})
        dims.forget()
        return graph

    def specialize(self, sizes: Mapping[str, int] | None = None, /, **named: int) -> Graph:
        """The graph with these dynamic dimensions fixed, as in `graph.specialize(batch=1)`."""
        from xgraph.compiler.specialize import specialize

        given = {name: integer(size, name) for name, size in {**(sizes or {}), **named}.items()}
        if not given.keys() <= (names := {*self.dynamic_dims} - {*self.state_dims}):
            raise Error(f"specialize takes sizes for {sorted(names)}, not {list(given)}")
        return specialize(self, {name: dims.named(name) for name in self.dynamic_dims} | given)

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Writes the graph to a file. A save that fails leaves the old file whole.

        `format` is as for `to_bytes`. By default the suffix picks it, as .xgt picks the text form.
        """
        from xgraph.formats import format_of, save, storage

        file = storage.user_path(path)
        save(self, file, format or format_of(file) or "xgraph")

    def to_bytes(self, format: str = "xgraph") -> bytes:
        """The graph as a file's contents, in one of these formats: "xgraph", "text", "digest",
        "dot", "onnx", "executorch-xnnpack", "executorch-vulkan" or "torch-jit-xnnpack".
        """
        from xgraph.formats import encode

        return b"".join(encode(self, format))

    def to_text(self, *, brief: bool = False) -> str:
        """One node a line. It loads back, unless `brief` has put digests for large constants."""
        from xgraph.formats import text

        return text.to_text(self, brief)

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        from xgraph.tools import drawing

        return drawing.to_dot(self)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        from xgraph.tools import drawing

        return drawing.mimebundle(self)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `to_bytes()`, in hex."""
        from xgraph.formats import arrays, encode

        return arrays.sha256(encode(self, "xgraph"))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            return NotImplemented
        return self is other or (hash(self) == hash(other) and self.digest == other.digest)

    def __hash__(self) -> int:
        # Leaves the constants out, which may be gigabytes.
        return hash((len(self.values), *(port.name for port in self.inputs + self.outputs)))

    def __reduce__(self) -> tuple[Any, ...]:
        from xgraph.formats import load

        return load, (self.to_bytes(),)

    def __repr__(self) -> str:
        ins, outs = (
            ", ".join(f"{p.name!r}: {p.value.signature}" for p in ports)
            for ports in (self.inputs, self.outputs)
        )
        states = f", {len(self.states)} states" * bool(self.states)
        return f"<Graph ({ins}) -> ({outs}){states}, {len(self.nodes)} nodes>"


def in_order(
    inputs: Iterable[Value],
    outputs: list[Value],
    needs: Callable[[Value], Sequence[Value]] = operator.attrgetter("inputs"),
) -> tuple[Value, ...]:
    """A depth-first order, which does not depend on the order in which nodes were made."""
    done = dict.fromkeys(inputs)
    stack, seen = outputs[::-1], set()
    while stack:
        value = stack[-1]
        if value not in seen:
            seen.add(value)
            for operand in needs(value)[::-1]:
                if operand not in done:
                    stack.append(operand)
        if stack[-1] is value:
            done[stack.pop()] = None
    return tuple(done)


def missing_values(
    wanted: Iterable[Value], known: Container[Value], needs: Callable[[Value], Sequence[Value]]
) -> tuple[Value, ...]:
    """`in_order`, without the values that are known, and what only those need."""

    def missing(values: Iterable[Value]) -> list[Value]:
        return [value for value in values if value not in known]

    return in_order([], missing(wanted), lambda value: missing(needs(value)))


def _names(values: list[Value]) -> tuple[str, ...]:
    return tuple(
        {str(dim): 0 for value in values for dim in value.dims if not isinstance(dim, int)}
    )
