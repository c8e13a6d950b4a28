"""A numbered table of values that PyTorch's operators read and write.

A program's method has one, and so has a Vulkan payload.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from xgraph.errors import Error
from xgraph.formats import aten
from xgraph.formats import flatbuffer as fb
from xgraph.formats.float64 import Float64Values
from xgraph.formats.foreign import Refusals, array_of, entry, present, require, stand_in
from xgraph.ir import dtypes
from xgraph.ir.dims import Symbolic
from xgraph.ir.dtypes import DType
from xgraph.ir.node import Ints
from xgraph.value import Value

_FREE_ITEMS = 1 << 15


def dtype_named(name: str | int) -> DType:
    """The dtype for a name from either schema. The quantized types are their stored integers."""
    dtype = dtypes.BY_NAME.get(str(name).lower().removeprefix("q"))
    if dtype is None:
        raise Error(f"tensors of type {name} are not supported")
    return dtype


class Frame(abc.ABC):
    #: The kind of a tensor, and the kinds of list that hold indices of other values.
    TENSOR: str
    INDEX_LISTS: tuple[str, ...]

    def __init__(self, members: Sequence[fb.Member | None], refusals: Refusals, size: int) -> None:
        """`size` is that of the file or payload, in bytes."""
        self.members, self.refusals = members, refusals
        self.known: dict[int, Any] = {}
        self.float64 = Float64Values()
        self._budget = _FREE_ITEMS + size

    @abc.abstractmethod
    def declared(self, tensor: fb.Table) -> tuple[Ints, DType]:
        """A tensor's shape and dtype."""

    @abc.abstractmethod
    def contents(self, tensor: fb.Table) -> Value | None:
        """What a tensor holds before anything writes it, if anything."""

    def is_float64(self, index: int) -> bool:
        """Whether a value is a tensor that the runtime holds in float64."""
        return False

    def constant(self, data: memoryview, type_name: str | int, shape: Ints) -> Value:
        if type_name == "FLOAT64":
            return self.float64.constant(array_of(data, np.dtype(np.float64), shape))
        return Value.new_constant(array_of(data, dtype_named(type_name), shape))

    def spend(self, items: int) -> None:
        """Calls may share lists and payloads, so a small file could describe a vast graph."""
        self._budget -= items
        require(self._budget >= 0, "repeated calls describe far more nodes than the file holds")

    def member(self, index: int) -> fb.Member:
        member = present(entry(self.members, index, "value"), f"the content of value {index}")
        require(member.value is not None, f"value {index} is of the unknown kind {member.kind}")
        if hasattr(member.value, "items"):
            self.spend(len(member.value.items) // 4)
        return member

    def tensor(self, index: int) -> fb.Table:
        kind, table = self.member(index)
        require(kind == self.TENSOR, f"value {index} must be a tensor, not {kind}")
        return table

    def spread(self, index: int) -> Ints:
        """The indices in a list, or else the index itself."""
        kind, table = self.member(index)
        return table.items if kind in self.INDEX_LISTS else (index,)

    def read(self, index: int) -> Any:
        if self.member(index).kind in self.INDEX_LISTS:
            return tuple(None if i == -1 else self._read_item(i) for i in self.spread(index))
        return self._read_item(index)

    def read_tensor(self, index: int) -> Value:
        self.tensor(index)
        return self._read_item(index)

    def _read_item(self, index: int) -> Any:
        if index not in self.known:
            kind, table = self.member(index)
            require(kind not in self.INDEX_LISTS, f"value {index} is a list within a list")
            if kind != self.TENSOR:  # Null has no field, and the other kinds have one.
                return next(iter(vars(table).values()), None)
            value = self.contents(table)
            if value is None:
                require(self.refusals, f"value {index} is read before anything writes it")
                value = stand_in(*self.declared(table))
            self.known[index] = value
        return self.known[index]

    def write(self, index: int, result: Any) -> None:
        """Stores a result, converted to the dtype that its value declares."""
        if isinstance(result, Value):
            result = aten.as_declared(result, self.declared(self.tensor(index))[1])
        else:
            require(
                isinstance(result, int | Symbolic) and self.member(index).kind in ("Int", "SymInt"),
                f"value {index} cannot hold {result!r:.60}",
            )
        self.known[index] = result

    def call(self, name: str, arguments: Ints, result: int) -> None:
        """Runs an operator. Results that its rule does not give stay unwritten."""
        rules, targets = aten.rules_for(name), self.spread(result)
        kind, first = self.member(entry(targets, 0, "result"))
        dtype = self.declared(first)[1] if kind == self.TENSOR else None
        given = [self.read(index) for index in arguments]
        read = {i: self.known.get(i) for index in arguments for i in self.spread(index)}
        operands = [(x, self.is_float64(i)) for i, x in read.items() if isinstance(x, Value)]
        are_float64 = list(map(self.is_float64, targets))
        results = aten.call(rules, given, dtype, self.float64, operands, are_float64)
        for target, value in zip(targets, results, strict=False):
            self.write(target, value)
