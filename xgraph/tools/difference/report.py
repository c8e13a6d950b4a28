"""Describes the differences between matched graphs: causes, and not what follows from them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from xgraph.formats import Source, load_outline
from xgraph.formats.text.digests import Digest, Digests
from xgraph.formats.text.labels import Label, in_full, labels
from xgraph.formats.text.literals import number_text, short_digest
from xgraph.formats.text.writer import (
    call_text,
    name_text,
    origin_text,
    quant_text,
    setting_text,
    shape_text,
    type_text,
)
from xgraph.graph import Graph, NamedValue, Port
from xgraph.ir.attributes import exact_key, settings
from xgraph.ir.bits import bits
from xgraph.ir.dtypes import Array
from xgraph.ir.quant import DYNAMIC
from xgraph.names import Name, by_value
from xgraph.tools.difference.matching import Matching
from xgraph.value import Value

_Change = tuple[str, str]
_RENAMINGS_SHOWN = 4


class Difference(NamedTuple):
    """One way in which two graphs differ."""

    #: "inserted", "removed", "op", "attribute", "operand", "constant", "shape", "dtype",
    #: "quantization", "name" (of a port), "value name" (or scope) or "external id".
    kind: str
    #: A node goes by its op and its line in `to_text()`: of the new graph, unless it was removed.
    where: str
    detail: str

    def __str__(self) -> str:
        return in_full(self.where, f": {self.detail}")


class Diff(tuple[Difference, ...]):
    """The differences between two graphs. It is empty, and so falsy, if they are equal."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no differences"


def diff(a: Graph | Source, b: Graph | Source) -> Diff:
    """What changed from `a` to `b`. Each is a graph, a digest form, or what `load` takes."""
    (old, before), (new, after) = (
        (item, {}) if isinstance(item, Graph) else load_outline(item) for item in (a, b)
    )
    with np.errstate(all="ignore"):
        return Diff(_Report(old, new, before | after).differences())


def array_change(old: Array, new: Array) -> str | None:
    """How far apart two arrays of one shape and dtype are, or None if they have the same bits."""
    changed = np.flatnonzero(bits(old) != bits(new))
    if not changed.size:
        return None
    before, after = old.flat[changed], new.flat[changed]
    with np.errstate(all="ignore"):
        gaps = np.abs(after.astype(np.float64) - before.astype(np.float64))
        worst = gaps.argmax()
        numbers = f"{number_text(before[worst])} -> {number_text(after[worst])}"
    if not old.ndim:
        return f"{numbers} (by {gaps[worst]:.3g})"
    index = [int(i) for i in np.unravel_index(changed[worst], old.shape)]
    return (
        f"{changed.size} of {old.size} differ, by at most {gaps[worst]:.3g} ({numbers} at {index})"
    )


class _Report:
    def __init__(self, old: Graph, new: Graph, digests: Digests) -> None:
        self.old, self.new, self.digests = old, new, digests
        self.matching = Matching(old, new, digests)
        self.old_names, self.new_names = _names(old, digests), _names(new, digests)
        self.old_given, self.new_given = by_value(old.named), by_value(new.named)
        self.compared: set[tuple[Value, Value]] = set()

    def differences(self) -> Iterator[Difference]:
        matching = self.matching
        yield from self.ports("input", self.old.inputs, self.new.inputs, matching.inputs)
        for node in self.old.nodes:
            if node not in matching.forward:
                detail = f"removed {_call(node, self.old_names)}"
                yield Difference("removed", _old(self.old_names[node]), detail)
        for node in self.new.nodes:
            where = self.new_names[node]
            if node in matching.backward:
                yield from _at(where, self.node(matching.backward[node], node))
            else:
                yield Difference("inserted", where, f"inserted {_call(node, self.new_names)}")
        yield from self.ports("output", self.old.outputs, self.new.outputs, matching.outputs)
        yield from _unpaired("state", self.old.states, self.new.states, matching.states)
        for a, b in matching.states.items():
            yield from _at(f"state {b.name!r}", self.type_changes(a.value, b.value))
            yield from _at(f"update of {b.name!r}", self.operand(a.update, b.update))
        yield from self.renamings()

    def renamings(self) -> list[Difference]:
        """Many count as one, since an exporter numbers all nodes again when one is inserted."""
        found = []
        for a, b in self.matching.forward.items():
            before, after = _naming(a, self.old_given), _naming(b, self.new_given)
            if before != after:
                detail = f"{before or 'no name'} -> {after or 'no name'}"
                found.append(Difference("value name", self.new_names[b], detail))
        if len(found) <= _RENAMINGS_SHOWN:
            return found
        more = f", and {len(found) - 1} more values have other names"
        return [found[0]._replace(detail=found[0].detail + more)]

    def ports(
        self, role: str, old: tuple[Port, ...], new: tuple[Port, ...], pairs: dict[Port, Port]
    ) -> Iterator[Difference]:
        yield from _unpaired(role, old, new, pairs)
        for a, b in pairs.items():
            where = f"{role} {b.name!r}"
            if a.name != b.name:
                yield Difference("name", where, f"renamed from {a.name!r}")
            if a.external_id != b.external_id:
                detail = f"external id {a.external_id} -> {b.external_id}"
                yield Difference("external id", where, detail)
            compare = self.type_changes if role == "input" else self.operand
            yield from _at(where, compare(a.value, b.value))

    def node(self, a: Value, b: Value) -> Iterator[_Change]:
        if a.op is not b.op:
            yield "op", f"op {_call(a, self.old_names)} -> {_call(b, self.new_names)}"
            return
        resized = (a.dims, a.dtype) != (b.dims, b.dtype)
        result = f", giving {shape_text(b)} for {shape_text(a)}" if resized else ""
        for (name, kind, before), (*_, after) in zip(settings(a), settings(b), strict=True):
            if exact_key(kind, before) != exact_key(kind, after):
                change = f"{setting_text(kind, before)} -> {setting_text(kind, after)}"
                yield "attribute", f"{name} {change}{result}"
        if not (_inherits_quant(a) and _inherits_quant(b)):
            yield from self.quant_changes(a, b)
        for position, (before, after) in enumerate(zip(a.inputs, b.inputs, strict=False)):
            for kind, detail in self.operand(before, after):
                yield kind, f"operand {position}, {detail}"
        shared = min(len(a.inputs), len(b.inputs))
        for verb, node, names in ("removed", a, self.old_names), ("added", b, self.new_names):
            for position, operand in enumerate(node.inputs[shared:], shared):
                yield "operand", f"operand {position}, {verb} {names[operand]}"

    def operand(self, a: Value, b: Value) -> Iterator[_Change]:
        forward, backward = self.matching.forward, self.matching.backward
        if a.data is not None and b.data is not None:
            if (a, b) not in self.compared:
                self.compared.add((a, b))
                name = "".join(f"{x.text!r:.200}, " for x in self.new_given.get(b, ())[:1])
                changes = [(kind, name + detail) for kind, detail in self.constant_changes(a, b)]
                if not changes and (a in forward or b in backward):
                    changes = [("operand", "constant has the same contents, but other users")]
                forward[a], backward[b] = b, a
                yield from changes
            return
        # An insertion or a removal explains a new source.
        explained = (a.data is None and a not in forward) or (b.data is None and b not in backward)
        if forward.get(a) is not b and not explained:
            yield "operand", f"source {self.old_names[a]} -> {self.new_names[b]}"

    def type_changes(self, a: Value, b: Value) -> Iterator[_Change]:
        if (a.dims, a.dtype) != (b.dims, b.dtype):
            kind = "shape" if a.dtype == b.dtype else "dtype"
            yield kind, f"{kind} {shape_text(a)} -> {shape_text(b)}"
        yield from self.quant_changes(a, b)

    def constant_changes(self, a: Value, b: Value) -> Iterator[_Change]:
        for kind, detail in self.type_changes(a, b):
            yield kind, f"constant's {detail}"
        assert a.data is not None and b.data is not None
        is_alike = (a.dims, a.dtype) == (b.dims, b.dtype)
        if is_alike and (change := self.change("data", (a, a.data), (b, b.data))):
            yield "constant", f"constant {shape_text(b)}: {change}"

    def quant_changes(self, a: Value, b: Value) -> Iterator[_Change]:
        old, new = a.quant, b.quant
        if old == new and not any((x, "scale") in self.digests for x in (a, b)):
            return
        if (
            old is None
            or new is None
            or DYNAMIC in (old, new)
            or (old.axis, old.block, old.scale.shape) != (new.axis, new.block, new.scale.shape)
        ):
            yield "quantization", f"quantization {self.quant_text(a)} -> {self.quant_text(b)}"
            return
        for part, before, after in (
            ("scale", old.scale, new.scale),
            ("zero point", old.zero_point, new.zero_point),
        ):
            if change := self.change(part, (a, before), (b, after)):
                yield "quantization", f"quantization {part}: {change}"

    def quant_text(self, value: Value) -> str:
        if value.quant is None:
            return "none"
        digest = self.digests.get((value, "scale"))
        return quant_text(value.quant, (lambda _: digest) if digest else True)

    def change(self, part: str, *sides: tuple[Value, Array]) -> str | None:
        """Between two values' arrays, by their digests if that is all there is of either."""
        known = [self.digests.get((value, part)) for value, _ in sides]
        if not any(known):
            return array_change(*(array for _, array in sides))
        pairs = list(zip(known, (array for _, array in sides), strict=True))
        if len({digest.sha256 if digest else short_digest(array) for digest, array in pairs}) == 1:
            return None
        before, after = (digest or Digest.of(array) for digest, array in pairs)
        return before.change_to(after)


def _unpaired(
    role: str, old: Iterable[NamedValue], new: Iterable[NamedValue], pairs: Mapping[Any, Any]
) -> Iterator[Difference]:
    for kind, ports, paired in ("removed", old, pairs), ("inserted", new, set(pairs.values())):
        for port in ports:
            if port not in paired:
                yield Difference(kind, f"{role} {port.name!r}", f"{kind} {type_text(port.value)}")


def _old(name: str) -> Label:
    label = Label(f"old {name}")
    vars(label).update(vars(name))
    return label


def _naming(value: Value, names: dict[Value, list[Name]]) -> str:
    """What the text form says of a value's names and origin."""
    return "; ".join(
        filter(None, [origin_text(value), *(name_text(x, "x") for x in names.get(value, ()))])
    )


def _at(where: str, changes: Iterator[_Change]) -> Iterator[Difference]:
    return (Difference(kind, where, detail) for kind, detail in changes)


def _names(graph: Graph, digests: Digests) -> dict[Value, str]:
    names: dict[Value, str] = {**labels(graph)}
    for value in graph.values:
        if value.data is not None:
            text = shape_text if (value, "scale") in digests else type_text
            names[value] = f"constant {text(value)}"
    names |= {state.value: f"state {state.name!r}" for state in graph.states}
    return names | {port.value: f"input {port.name!r}" for port in graph.inputs}


def _call(node: Value, names: dict[Value, str]) -> str:
    return f"{call_text(node, names)} giving {type_text(node)}"


def _inherits_quant(node: Value) -> bool:
    first = next((operand.quant for operand in node.inputs if operand.quant), None)
    return node.op.quantized in ("keeps", "moves", "stores") and node.quant == first
