"""Keeps the names that an imported model has for its tensors and nodes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from xgraph.compiler.rewrite.lineage import Lineage
from xgraph.ir.naming import Tag
from xgraph.value import Value


class SourceNames(Lineage):
    """An importer defines each tensor here, and then hands this to `simplify`."""

    def __init__(self, ports: Iterable[str], reserved: Iterable[str] = ()) -> None:
        """`reserved` has the tensors' names, which a node's name must not take."""
        super().__init__()
        self._ports, self._reserved = set(ports), set(reserved)
        self._values: dict[Hashable, object] = {}

    def define(
        self, key: Hashable, value: object, reads: Iterable[Hashable], name: str, node: str = ""
    ) -> None:
        """The tensor `key`, computed from those in `reads`. A node's name stands for it too."""
        if key in self.reads:
            return
        # What only asks for a tensor's sizes does not read it.
        of_sizes = isinstance(value, Value) and value.owner is None
        self.reads[key] = [
            x for x in reads if not (of_sizes and getattr(self._values.get(x), "owner", None))
        ]
        self._values[key] = value
        for text in name, node * (node not in self._reserved):
            self.alias(text, key)

    def alias(self, text: str, key: Hashable) -> None:
        """One more name for a tensor that is defined, unless the name is taken."""
        if text and text not in self.keys and isinstance(value := self._values[key], Value):
            self.keys[text] = key
            value.tag(*[Tag(text)] * (text not in self._ports))
