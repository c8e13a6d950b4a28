"""Compiles size expressions into the operations that native/runtime/sizes.c runs."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from xgraph import _native
from xgraph.compiler.records import numbered
from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Expression, Factor, Number, Symbolic

_OPERATORS = numbered(_native.OPERATORS)


class Register(NamedTuple):
    """Its final number is known only once every number has been added."""

    #: 0 for the index of a table and the dynamic sizes, 1 for numbers, 2 for results.
    section: int
    position: int


class Registers:
    def __init__(self, names: Sequence[str]) -> None:
        inputs = dims.INDEX, *map(dims.named, names)
        self._known = {dim.operands[0]: Register(0, i) for i, dim in enumerate(inputs)}
        self._inputs = len(inputs)
        self.numbers: dict[int, Register] = {}
        self._results: dict[tuple[int, Register, Register], Register] = {}
        self.operations: list[tuple[int, Register, Register]] = []

    def of(self, number: Number) -> Register:
        """The register that holds a number, after any operations that this adds."""
        if not isinstance(number, Expression):
            return self._number(number)
        for part in () if number in self._known else dims.in_order([number], self._known):
            if isinstance(part, Symbolic):
                self._known[part] = self._polynomial(part)
            elif isinstance(part, Factor):
                args = [self.of(arg) for arg in part.args]
                is_group = part.function == "group"
                self._known[part] = args[0] if is_group else self._apply(part.function, *args)
        return self._known[number]

    def of_entry(self, entry: Number) -> Register:
        """`of` for a table. Nothing else may use its operations, which run for each index."""
        known, results = dict(self._known), dict(self._results)
        register = self.of(entry)
        self._known, self._results = known, results
        return register

    def hoist(self, entry: Number) -> None:
        """Adds the operations of a table's entry that do not depend on its index."""
        varying: set[Expression] = {dims.INDEX.operands[0]}
        for part in dims.in_order([entry]):
            if part in varying or not varying.isdisjoint(part.operands):
                varying.add(part)
            else:
                self.of(part)  # type: ignore[arg-type]

    def number_of(self, register: Register) -> int:
        starts = 0, self._inputs, self._inputs + len(self.numbers)
        return starts[register.section] + register.position

    def _number(self, number: float) -> Register:
        if isinstance(number, float):
            (number,) = struct.unpack("q", struct.pack("d", number))
        if not -(1 << 63) <= number < 1 << 63:
            raise Error("a size overflows 64 bits")
        return self.numbers.setdefault(int(number), Register(1, len(self.numbers)))

    def _apply(self, operator: str, a: Register, b: Register | None = None) -> Register:
        operation = _OPERATORS[operator], a, b or a
        if operation not in self._results:
            self._results[operation] = Register(2, len(self.operations))
            self.operations.append(operation)
        return self._results[operation]

    def _polynomial(self, dim: Symbolic) -> Register:
        terms = []
        for factors, weight in dim.terms.items():
            parts = [self._known[factor] for factor in factors]
            parts += [self._number(weight)] if weight != 1 or not parts else []
            terms.append(functools.reduce(functools.partial(self._apply, "multiply"), parts))
        return functools.reduce(functools.partial(self._apply, "add"), terms)
