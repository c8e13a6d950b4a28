"""`Graph`: an immutable set of nodes with named inputs and outputs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import attrs

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.dynamic_size import DynamicSize, UserDim
from xgraph.ir.node import CONSTANT, INPUT, check_count
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.ops.method import integer
from xgraph.value import Value


@attrs.frozen(eq=False)
class Port:
    """An input or output of a graph."""

    name: str
    value: Value
    external_id: int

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
    #: The inputs, then everything that the outputs need, each after its operands.
    values: tuple[Value, ...]

    @classmethod
    def of(cls, inputs: Iterable[Port], outputs: Iterable[Port]) -> Graph:
        """The graph between these ports, checked."""
        ins, outs = (
            tuple(sorted(ports, key=lambda p: p.external_id)) for ports in (inputs, outputs)
        )
        _check_ports(ins, outs)
        graph = cls(ins, outs, in_order([p.value for p in ins], [p.value for p in outs]))
        check_count(len(graph.values), "values")
        _check_sources(graph)
        return graph

    @property
    def nodes(self) -> tuple[Value, ...]:
        """The values that ops compute, in an order that can run."""
        return tuple(v for v in self.values if v.op is not INPUT and v.op is not CONSTANT)

    @property
    def dynamic_dims(self) -> tuple[str, ...]:
        """The names of the dimensions that may change between runs."""
        names = (str(dim) for port in self.inputs for dim in port.shape if isinstance(dim, str))
        return tuple(dict.fromkeys(names))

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
                v.op is INPUT,
                v in outputs,
                v.data,
            )
            for i, v in enumerate(self.values)
        )

    # Rewrites, formats and tools are built on graphs, so they load on first use.

    def specialize(self, sizes: Mapping[str, int] | None = None, /, **named: int) -> Graph:
        """The graph with a size for each dynamic dimension, as in `graph.specialize(batch=1)`."""
        from xgraph.compiler.specialize import specialize

        given = {name: integer(size, name) for name, size in {**(sizes or {}), **named}.items()}
        if sorted(map(str, given)) != (names := sorted(self.dynamic_dims)):
            raise Error(f"specialize takes a size for each of {names}, not {list(given)}")
        return specialize(self, given)

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Writes the graph to a file. A save that fails leaves the old file whole.

        `format` is as for `to_bytes`. By default the suffix picks it, as .xgt picks the text form.
        """
        from xgraph.formats import encode, format_of, storage

        file = storage.user_path(path)
        storage.write_file(file, encode(self, format or format_of(file) or "xgraph"))

    def to_bytes(self, format: str = "xgraph") -> bytes:
        """The graph as a file's contents, in one of these formats: "xgraph", "text", "dot",
        "executorch-xnnpack", "executorch-vulkan" or "torch-jit-xnnpack".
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
        return f"<Graph ({ins}) -> ({outs}), {len(self.nodes)} nodes>"


def in_order(inputs: list[Value], outputs: list[Value]) -> tuple[Value, ...]:
    """A depth-first order, which does not depend on the order in which nodes were made."""
    done = dict.fromkeys(inputs)
    stack = outputs[::-1]
    while stack:
        value = stack[-1]
        depth = len(stack)
        for operand in reversed(value.inputs):
            if operand not in done:
                stack.append(operand)
        if len(stack) == depth:
            done[stack.pop()] = None
    return tuple(done)


def _check_ports(inputs: tuple[Port, ...], outputs: tuple[Port, ...]) -> None:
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


def _check_sources(graph: Graph) -> None:
    known = set(graph.dynamic_dims)
    used: set[Any] = set()
    for value in graph.values[len(graph.inputs) :]:
        if value.op is INPUT:
            raise Error("an output depends on an input of another builder")
        if value.attrs:
            used.update(dim for item in value.attrs.values() if type(item) is tuple for dim in item)
    for dim in used:
        if isinstance(dim, dims.Symbolic) and (unknown := dims.names_in(dim) - known):
            raise Error(f"no input has the dynamic dimension {min(unknown)!r}")
