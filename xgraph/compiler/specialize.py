"""Gives dynamic dimensions their sizes, or the guards under which every op takes them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from xgraph.compiler.guards import Guards, example
from xgraph.compiler.rewrite.engine import replace_values, rewrite
from xgraph.compiler.rewrite.later_keys import LaterKeys
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.node import INPUT, MAX_ELEMENTS, Ints, check_limits, resized
from xgraph.ops.matrix import ATTENTION
from xgraph.value import Value


def sizes_of(graph: Graph, shapes: Sequence[Ints]) -> dict[str, int]:
    """The size of each dynamic dimension, given the shapes of the inputs."""
    sizes: dict[str, int] = {}
    for port, shape in zip(graph.inputs, shapes, strict=True):
        pairs = list(zip(port.value.dims, shape, strict=False))
        if len(shape) != port.value.ndim or any(
            isinstance(dim, int) and dim != size for dim, size in pairs
        ):
            raise Error(f"input {port.name!r} must have shape {port.shape}, not {tuple(shape)}")
        for dim, size in pairs:
            if not isinstance(dim, int) and sizes.setdefault(str(dim), size) != size:
                raise Error(
                    f"input {port.name!r} of shape {tuple(shape)} makes {dim!r} {size},"
                    f" but it is already {sizes[str(dim)]}. Sizes that may differ need different"
                    " names; xgraph.onnx.load(path, shapes=...) renames those of a model"
                )
    return sizes


class SizeError(Error):
    """Sizes break the rule of a node."""

    def __init__(self, sizes: str, cause: Error, node: Value) -> None:
        super().__init__(f"{sizes}: {cause}")
        self.sizes, self.cause, self.node = sizes, cause, node

    def __reduce__(self) -> tuple[Any, ...]:
        return Error, self.args


def specialize(
    graph: Graph, sizes: Mapping[str, Dim], origins: dict[Value, Value] | None = None
) -> Graph:
    """The graph with fixed shapes. Every op checks its operands again."""
    found = {name: dims.named(name) for name in graph.found_sizes}
    return _replayed(graph, dims.evaluator({**found, **sizes}), origins) if sizes else graph


def guard(
    graph: Graph,
    guards: Guards,
    origins: dict[Value, Value] | None = None,
    keeps_empty: bool = False,
) -> Graph:
    """The graph for all the sizes that pass the same checks as those that `guards` follow.

    In it no dynamic axis is empty, none whose size is a name has one element, and sizes that must
    be equal have one form.
    With `keeps_empty`, sizes may be 0 and 1 too, which only copies allow.
    """
    later_keys = LaterKeys()
    if not guards.sizes:
        graph = rewrite(graph, {ATTENTION: later_keys.shown}, origins)
        later_keys.trace(origins)
        return graph
    kept: dict[str, Dim] = {}
    # The length of a state that is only appended to is just an offset, and may be 0 or 1.
    lengths = {dim for value in graph.values for dim in value.dims}
    for name in guards.sizes:
        size = dims.named(name)
        kept[name] = size if keeps_empty or size not in lengths or size > 1 else int(size)
    checked: dict[Shape, Shape] = {}

    def settled(value: Value) -> Value:
        if value.dims not in checked:
            checked[value.dims] = value.dims if keeps_empty else _checked(value.dims)
        shape = checked[value.dims]
        return later_keys.shown(value if shape == value.dims else attrs.evolve(value, dims=shape))

    graph = _replayed(graph, dims.evaluator(kept), origins, settled)
    later_keys.trace(origins)
    renamed: dict[Value, Value] = {}
    for value in graph.values:
        if value.data is None:
            changes = {
                "inputs": tuple([renamed.get(operand, operand) for operand in value.inputs]),
                "attrs": resized(value.attrs, guards.simplest),
                "dims": tuple(map(guards.simplest, value.dims)),
            }
            renamed[value] = attrs.evolve(value, **changes)  # type: ignore[arg-type]
    return _replaced(graph, renamed, origins)


def _checked(shape: Shape) -> Shape:
    shape = tuple(dim if dim > 0 and not dims.is_below(dim, 2) else int(dim) for dim in shape)
    check_limits(shape)
    if dims.product(dim for dim in shape if dim != 0) > MAX_ELEMENTS:
        check_limits(tuple(map(example, shape)))
    return shape


def _replayed(
    graph: Graph,
    size_of: Callable[[Dim], Dim],
    origins: dict[Value, Value] | None,
    settled: Callable[[Value], Value] = lambda value: value,
) -> Graph:
    replaced: dict[Value, Value] = {}
    for value in graph.values:
        try:
            if value.op is INPUT:
                check_limits(shape := tuple(map(size_of, value.dims)))
                new = attrs.evolve(value, dims=shape)
            elif value.data is None:
                operands = [replaced.get(operand, operand) for operand in value.inputs]
                new = value.with_inputs(*operands, **resized(value.attrs, size_of))
            else:
                continue
            replaced[value] = settled(new)
        except Error as error:
            shapes = [operand.dims for operand in (value, *value.inputs)]
            shapes += [item for item in value.attrs.values() if type(item) is tuple]
            names = dims.names_in(*itertools.chain(*shapes))
            raise SizeError(_blame(graph, names, size_of), error, value) from None
    named = tuple(name.resized(size_of) for name in graph.named)
    return _replaced(attrs.evolve(graph, named=named), replaced, origins)


def _blame(graph: Graph, names: set[str], size_of: Callable[[Dim], Dim]) -> str:
    sources = {dim: f"state {s.name!r}" for s in graph.states[::-1] for dim in s.value.dims}
    sources |= {dim: f"input {p.name!r}" for p in graph.inputs[::-1] for dim in p.value.dims}
    return "with " + ", ".join(
        f"{name!r} = {size_of(dims.named(name))} (from {sources[dims.named(name)]})"
        for name in graph.dynamic_dims
        if dims.named(name) in sources and (name in names or not names)
    )


def _replaced(
    graph: Graph, replaced: dict[Value, Value], origins: dict[Value, Value] | None
) -> Graph:
    if origins is not None:
        origins.update({new: origins[old] for old, new in replaced.items() if old in origins})
    return replace_values(graph, replaced)
