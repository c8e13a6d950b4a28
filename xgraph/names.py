"""A graph's names for its values, and how they follow those through rewrites."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

import attrs

from xgraph.errors import Error
from xgraph.ir import dims, dtypes
from xgraph.ir.naming import Tag, View, unused
from xgraph.ir.origin import joined
from xgraph.ops.shape import RESHAPE, TRANSPOSE, inverse
from xgraph.value import Value


@attrs.frozen(eq=False)
class Name:
    """One constant that a graph holds in several layouts has a `Name` for each."""

    text: str
    value: Value
    #: What the name stands for is this view of the value, as when a model was channels-first.
    view: View = ()
    #: False if rewrites have let a reader of the name bypass the value, or another one read it.
    is_replaceable: bool = True

    @property
    def is_plain(self) -> bool:
        return self.is_replaceable and not self.view

    def meaning(self, value: Value | None = None) -> Value:
        """What the name stands for, or would if `value` took the place of its own."""
        return viewed(self.value if value is None else value, self.view)

    def resized(self, size_of: Callable[[dims.Dim], dims.Dim]) -> Name:
        view = tuple((kind, tuple(map(size_of, items))) for kind, items in self.view)
        return Name(self.text, self.value, view, self.is_replaceable)

    def stored(self, meaning: Value) -> Value:
        """Undoes `meaning`. Its shape may be new, unless the view has a reshape."""
        undoing: View = ()
        shape = self.value.dims
        for kind, items in self.view:
            undoing = undone(kind, items, shape), *undoing
            shape = items if kind == "reshape" else tuple(shape[axis] for axis in items)
        if "reshape" in dict(undoing) and (
            meaning.ndim != len(shape) or any(map(dims.differ, meaning.dims, shape))
        ):
            raise Error(f"it must keep the shape {shape}, not become {meaning.dims}")
        value = viewed(meaning, undoing)
        if value.data is not None and not value.quant and value.dtype == self.value.dtype:
            return Value.new_constant(value.data, self.value.quant) if self.value.quant else value
        return value


def viewed(value: Value, view: View) -> Value:
    """A constant stays one, but leaves behind any scales that belong to an axis."""
    for kind, items in view:
        if value.data is None or not dims.is_static(items):
            value = getattr(value, kind)(items)
        else:
            quant = value.quant if value.quant and value.quant.per_tensor else None
            stored = Value.new_constant(value.data, quant)
            getattr(stored, kind)(items)  # It checks the step.
            value = Value.new_constant(getattr(value.data, kind)(items), quant)
    return value


def undone(kind: str, items: dims.Shape, shape: dims.Shape) -> tuple[str, dims.Shape]:
    """The step that undoes one on a value of this shape."""
    return kind, shape if kind == "reshape" else inverse(tuple(map(int, items)))


def chained(first: View, second: View) -> View:
    """One view and then the other, in as few steps as is simple."""
    if not first or not second or first[-1][0] != second[0][0]:
        return first + second
    (kind, earlier), (_, later) = first[-1], second[0]
    if kind == "reshape":
        return first[:-1] + second
    axes = tuple(earlier[axis] for axis in later)
    if axes == tuple(range(len(axes))):
        return chained(first[:-1], second[1:])
    return (*first[:-1], (kind, axes), *second[1:])


def rearranged(new: Value, old: Value, undoing: View) -> Value:
    """Gives a new constant the names of the old one, which is the view `undoing` of it."""
    if old.tags and old.dtype != dtypes.INT4:
        new.tag(*(tag._replace(view=chained(undoing, tag.view)) for tag in old.tags))
    return new


def is_view(value: Value) -> bool:
    return value.op in (RESHAPE, TRANSPOSE) and value.quant == value.inputs[0].quant


def step_of(view: Value) -> tuple[str, dims.Shape]:
    return view.op.name, view.attrs["axes" if view.op is TRANSPOSE else "shape"]


def on_operand(name: Name) -> Name:
    """The same name for a transpose or a reshape, as a view of its operand."""
    view = chained((step_of(name.value),), name.view)
    return Name(name.text, name.value.inputs[0], view, name.is_replaceable)


def tagged(values: Iterable[Value], owner: object) -> Iterator[tuple[Name, Tag]]:
    for value in filter(operator.attrgetter("tags"), values):
        for tag in value.tags:
            scope = tag.scopes.get(owner, "") if tag.scopes else ""
            yield Name(joined(scope, tag.text), value, tag.view, tag.is_replaceable), tag


def collected(values: Iterable[Value], owner: object) -> list[Name]:
    """The names that were given to these values in one builder."""
    names: dict[tuple[str, Value], Name] = {}
    firsts: dict[str, Value] = {}
    given: set[str] = set()
    for name, tag in tagged(values, owner):
        names[name.text, name.value] = name
        given.update([name.text] * (tag.scopes is not None))
        if firsts.setdefault(name.text, name.value) is not name.value and name.text in given:
            raise _used_twice(name.text)
    return list(names.values())


def checked(names: Iterable[Name], ports: Mapping[str, Value]) -> tuple[Name, ...]:
    """The names in alphabetical order. One that a port has gives way, unless it is the port's."""
    unique = {(x.text, x.value): x for x in names}.values()
    names = [x for x in unique if ports.get(x.text) is not x.value or not x.is_plain]
    taken = {*ports, *(name.text for name in names)}
    renamed = {
        x.text: unused(x.text, taken)
        for x in names
        if x.text in ports and not _is_of_port(x, ports[x.text])
    }
    firsts: dict[str, Name] = {}
    for name in names:
        first = firsts.setdefault(name.text, name)
        if first is not name and (first.value.data is None or name.value.data is None):
            raise _used_twice(name.text)
    names = [attrs.evolve(x, text=renamed[x.text]) if x.text in renamed else x for x in names]
    return tuple(sorted(names, key=lambda name: name.text))


def untied(names: Iterable[Name]) -> list[Name]:
    """If one layout of a constant is now computed, a single one keeps the name, to be read."""
    groups: dict[str, list[Name]] = {}
    for name in names:
        groups.setdefault(name.text, []).append(name)
    for group in groups.values():
        if len(group) > 1 and any(name.value.data is None for name in group):
            group[:] = [attrs.evolve(group[0], is_replaceable=False)]
    return [name for group in groups.values() for name in group]


def _is_of_port(name: Name, port: Value) -> bool:
    """Whether it says where the readers of an imported output find that."""
    while port is not name.value and is_view(port):
        port = port.inputs[0]
    return port is name.value and not name.is_plain


def _used_twice(text: str) -> Error:
    return Error(f"the name {text!r:.200} is used twice; choose another, or use a scope")


def by_value(names: Iterable[Name]) -> dict[Value, list[Name]]:
    found: dict[Value, list[Name]] = {}
    for name in names:
        found.setdefault(name.value, []).append(name)
    return found


def unknown_name(name: object, names: Iterable[str], is_imported: bool) -> Error:
    import difflib

    close = difflib.get_close_matches(name, list(names)) if isinstance(name, str) else []
    return Error(
        f"the graph has no value named {name!r:.200}"
        + f"; the closest names are {close!r:.600}" * bool(close)
        + ". Importing drops the names of values that it fuses into others" * is_imported
    )


def followed(
    names: Iterable[Name], replaced: Mapping[Value, Value], live: Container[Value]
) -> Iterator[Name]:
    """The names whose values a rewrite has kept, if only in another layout."""
    for name in names:
        if name.value in replaced:
            name = Name(name.text, replaced[name.value], name.view, name.is_replaceable)
        while name.value not in live and is_view(name.value):
            name = on_operand(name)
        if name.value in live:
            yield name
