"""How tools and errors refer to a graph's values."""

from __future__ import annotations

import functools
import os

from xgraph.formats.text.writer import line_names
from xgraph.graph import Graph
from xgraph.ir.origin import Origin, joined
from xgraph.names import by_value
from xgraph.value import Value


class Label(str):
    """A value's op and its line in the text form, as in "conv2d:12", with what else is known."""

    #: The imported node's name, or else the value's first.
    name = ""
    #: Every name that it has.
    names: tuple[str, ...] = ()
    scope = ""
    #: The imported node's operator.
    operator = ""
    #: The file and line of the code that made it.
    place = ""

    @property
    def short_place(self) -> str:
        return os.path.basename(self.place)

    @property
    def brief(self) -> str:
        """As in "conv2d:12 'stem' (Conv)". Any control characters are spelled out."""
        if not self.name:
            return f"{self} in {self.scope!r:.200}" if self.scope else f"{self}"
        return f"{self} {self.name!r:.200}" + _note(self.operator)

    def record(self) -> dict[str, str]:
        return {key: getattr(self, key) for key in ("name", "scope", "operator", "place")}


def _note(text: str) -> str:
    return f" ({printable(text[:200])})" if text else ""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def in_full(label: str, remark: str = "") -> str:
    """As in "conv2d:12 'stem'<remark> (model.py:31)". Any other text only gets the remark."""
    if not isinstance(label, Label):
        return label + remark
    return label.brief + remark + _note(label.short_place)


def labels(graph: Graph) -> dict[Value, Label]:
    """In the order of the text form."""
    given, found = by_value(graph.named), {}
    place = functools.cache(Origin.place.fget)  # type: ignore[attr-defined]
    for value, text in line_names(graph).items():
        label = found[value] = Label(text)
        origin = value.origin
        node = [joined(origin.scope, origin.node)] * bool(origin.node)
        label.names = *node, *(name.text for name in given.get(value, ()))
        label.name = next(iter(label.names), "")
        label.scope, label.operator, label.place = origin.full_scope, origin.operator, place(origin)
    return found
