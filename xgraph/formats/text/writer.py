"""Writes the text form.

Variables are reused, as in `x0 = relu(x0)`. Were each node numbered, inserting one would rename
all that follow it; this way, an edit changes only the lines that it concerns.
"""

from __future__ import annotations

import heapq
import itertools
import keyword
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xgraph.compiler.rewrite.engine import use_counts
from xgraph.formats.text.digests import Digest
from xgraph.formats.text.literals import Brief, array_text, number_text
from xgraph.graph import Graph
from xgraph.ir import dim_text
from xgraph.ir.array_pool import SHARE_FROM_SIZE, ArrayPool
from xgraph.ir.attributes import settings
from xgraph.ir.dtypes import Array
from xgraph.ir.node import Node
from xgraph.ir.quant import DYNAMIC, Quant
from xgraph.names import Name, by_value
from xgraph.value import Value

HEADER = "xgraph 2"
#: The last line, by which a reader knows that none is lost.
END = "end"


def to_text(graph: Graph, brief: Brief = False) -> str:
    return "".join(f"{line}\n" for line in _lines(graph, brief))


def chunks(graph: Graph) -> Iterator[bytes]:
    return (f"{line}\n".encode() for line in _lines(graph, brief=False))


def digest_chunks(graph: Graph) -> Iterator[bytes]:
    return (f"{line}\n".encode() for line in _lines(graph, brief=Digest.of))


def listed(graph: Graph) -> list[Value]:
    """The values in the order of their lines. A constant stands right above its first user."""
    order = graph.sources
    for node in graph.nodes:
        order += [*node.inputs, node]
    return list(dict.fromkeys(order + graph.results))


def line_names(graph: Graph) -> dict[Value, str]:
    """How messages name each value: by its op and its line in the text, as in "conv2d:12"."""
    kinds = {state.value: "state" for state in graph.states}
    lines = enumerate(listed(graph), 2)
    return {value: f"{kinds.get(value, value.op.name)}:{line}" for line, value in lines}


def call_text(node: Value, names: Mapping[Value, str]) -> str:
    arguments = [names[operand] for operand in node.inputs]
    arguments += [f"{name}={setting_text(*rest)}" for name, *rest in settings(node)]
    return f"{node.op.name}({', '.join(arguments)})"


def type_text(node: Node, brief: Brief = True) -> str:
    return shape_text(node) + (f" @ {quant_text(node.quant, brief)}" if node.quant else "")


def shape_text(node: Node) -> str:
    sizes = ", ".join(map(dim_text.expression, node.dims))
    return f"{node.dtype.name}[{sizes}]" if node.dims else node.dtype.name


def quant_text(quant: Quant, brief: Brief) -> str:
    if quant is DYNAMIC:
        return "dynamic"
    parts = [array_text(quant.scale, brief)]
    if quant.zero_point.any():
        parts.append(array_text(quant.zero_point, brief))
    if not quant.per_tensor:
        parts.append(f"axis={quant.axis}" if quant.block is None else f"block={quant.block}")
    return f"quant({', '.join(parts)})"


def setting_text(kind: str, setting: Any) -> str:
    if kind == "float":
        return number_text(np.float64(setting))
    if kind == "Floats":
        return f"[{', '.join(setting_text('float', item) for item in setting)}]"
    if kind in ("Ints", "Shape"):
        return f"[{', '.join(map(dim_text.expression, setting))}]"
    return repr(setting)


class _Variables:
    """Hands out the lowest variable that is free."""

    def __init__(self, prefix: str, taken: set[str]) -> None:
        self.prefix = prefix
        self.fresh = (n for n in itertools.count() if f"{prefix}{n}" not in taken)
        self.free: list[int] = []

    def take(self) -> str:
        return f"{self.prefix}{heapq.heappop(self.free) if self.free else next(self.fresh)}"

    def release(self, name: str) -> None:
        heapq.heappush(self.free, int(name.removeprefix(self.prefix)))


def origin_text(node: Node) -> str:
    fields = ", ".join(f"{key}={text!r}" for key, text in node.origin.saved.items())
    return fields and f"origin({fields})"


def name_text(name: Name, variable: str) -> str:
    view = "".join(f".{kind}({setting_text('Shape', items)})" for kind, items in name.view)
    flag = ", replaceable=False" * (not name.is_replaceable)
    return f"name({name.text!r}, {variable}{view}{flag})"


def _lines(graph: Graph, brief: Brief) -> Iterator[str]:
    declared = {
        port.value: (port.name, f"input({{!r}}, id={port.external_id})") for port in graph.inputs
    }
    declared |= {state.value: (state.name, "state({!r})") for state in graph.states}
    taken = {name for name, _ in declared.values()}
    inputs, constants, results = (_Variables(prefix, taken) for prefix in ("in", "c", "x"))
    names: dict[Value, str] = {}
    uses = use_counts(graph)
    uses.update(graph.sources)

    def result_name(node: Value) -> str:
        uses.subtract(node.inputs)
        ended = [operand for operand in dict.fromkeys(node.inputs) if not uses[operand]]
        for operand in ended:
            if operand.data is not None:
                constants.release(names[operand])
        # The result takes over an operand's variable, so a chain keeps one name throughout.
        freed = sorted((names[v] for v in ended if v.data is None), key=lambda n: (len(n), n))
        for name in freed[1:]:
            results.release(name)
        return freed[0] if freed else results.take()

    pool, written = ArrayPool(), set()

    def constant_text(array: Array) -> str:
        """An array that an earlier line holds is named by its digest."""
        key = id(pool.shared(array))
        is_repeat = key in written and array.nbytes >= SHARE_FROM_SIZE
        written.add(key)
        return f"constant({array_text(array, brief or is_repeat)})"

    given = by_value(graph.named)

    def line(value: Value, call: str) -> str:
        """Names share their value's line, so that they do not change the numbers of lines."""
        statements = [f"{names[value]}: {type_text(value, brief)} = {call}"]
        if origin := origin_text(value):
            statements[0] += f" @ {origin}"
        statements += [name_text(name, names[value]) for name in given.get(value, ())]
        return "; ".join(statements)

    yield HEADER
    for value, (name, call) in declared.items():
        plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        names[value] = name if plain else inputs.take()
        yield line(value, call.format(str(name)))
    for value in listed(graph)[len(graph.sources) :]:
        if value.data is None:
            call, names[value] = call_text(value, names), result_name(value)
        else:
            call, names[value] = constant_text(value.data), constants.take()
        yield line(value, call)
    for state in graph.states:
        if state.update is not state.value:
            yield f"update({names[state.value]}, {names[state.update]})"
    for port in graph.outputs:
        yield f"output({str(port.name)!r}, {names[port.value]}, id={port.external_id})"
    yield END
