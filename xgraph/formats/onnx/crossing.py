"""Takes operands, sequences among them, across a branch or from one step to the next."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from xgraph.errors import Error
from xgraph.formats.onnx.operands import Operand, plain
from xgraph.formats.onnx.packed import ItemType, Packed
from xgraph.value import Value

T = TypeVar("T")


class _Widened(Exception):
    """More has been learned about a sequence, so what was recorded with it is void."""


def is_sequence(operand: Operand) -> bool:
    return isinstance(operand, list | Packed)


class Crossing:
    """Learns what the items of each sequence share, from all the operands that take its place.

    A size that a body finds has a new name whenever the body is recorded, so it never stays shared.
    """

    def __init__(self) -> None:
        self._are_sequences: list[bool] | None = None
        #: By position. A sequence that is always empty has none, and needs no tensors.
        self._types: dict[int, ItemType] = {}

    def settled(self, record: Callable[[], T]) -> T:
        """Calls `record` until that teaches nothing new."""
        while True:
            with contextlib.suppress(_Widened):
                return record()

    def learn(self, operands: Sequence[Operand]) -> bool:
        """Whether the operands differ from the earlier ones."""
        are_sequences, before = list(map(is_sequence, operands)), dict(self._types)
        if self._are_sequences not in (None, are_sequences):
            raise Error("the operands differ in number, or in which of them are sequences")
        self._are_sequences = are_sequences
        for i, x in enumerate(operands):
            types = [x.item_type] if isinstance(x, Packed) else []
            types += map(ItemType.of, x if isinstance(x, list) else ())
            if types:
                self._types[i] = functools.reduce(ItemType.merged, types, before.get(i, types[0]))
        return self._types != before

    def tensors(self, operands: Sequence[Operand]) -> list[Value]:
        if self.learn(operands):
            raise _Widened
        tensors = []
        for i, x in enumerate(operands):
            if isinstance(x, list):
                tensors += Packed.of(x, self._types[i]).tensors if i in self._types else []
            else:
                tensors += x.tensors if isinstance(x, Packed) else [plain(x)]
        return tensors

    def operands(self, tensors: Sequence[Value]) -> list[Operand]:
        rest, operands = iter(tensors), list[Operand]()
        for i, holds_items in enumerate(self._are_sequences or ()):
            if i in self._types:
                operands.append(Packed(self._types[i], *itertools.islice(rest, 4)))
            else:
                operands.append([] if holds_items else next(rest))
        return operands
