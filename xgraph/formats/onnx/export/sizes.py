"""Writes the arithmetic on dynamic sizes. Each number is a tensor of one int64 or float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
from onnx import TensorProto

from xgraph.ir import dims
from xgraph.ir.dims import Expression, Factor, Number, Symbolic
from xgraph.ir.dtypes import Array

_OPERATORS = {"min": "Min", "max": "Max", "fadd": "Add", "fmul": "Mul", "fdiv": "Div"}


class SizeWriter:
    def __init__(
        self,
        node: Callable[..., str],
        constant: Callable[[Array], str],
        named: Callable[[str], str],
        known: MutableMapping[Any, str],
    ) -> None:
        """`node` writes an operator, and `named` gives the tensor of a plain name."""
        self._node, self._constant, self._named, self._known = node, constant, named, known

    def write(self, number: Number) -> str:
        if not isinstance(number, Expression):
            return self._constant(np.array([number], float if type(number) is float else np.int64))
        for part in dims.in_order([number], self._known):
            if isinstance(part, Symbolic):
                self._known[part] = self._polynomial(part)
            elif isinstance(part, Factor):
                self._known[part] = self._factor(part)
        return self._known[number]

    def _joined(self, operator: str, names: list[str]) -> str:
        return functools.reduce(functools.partial(self._node, operator), names)

    def _polynomial(self, size: Symbolic) -> str:
        terms = [
            [self._known[x] for x in factors]
            + ([] if factors and weight == 1 else [self.write(weight)])
            for factors, weight in size.terms.items()
        ]
        return self._joined("Add", [self._joined("Mul", term) for term in terms])

    def _factor(self, factor: Factor) -> str:
        if factor.function == "name":
            return self._named(factor.args[0])
        node, (first, *others) = self._node, map(self.write, factor.args)
        match factor.function:
            case "floordiv":
                if not factor.is_never_negative:
                    first = node("Sub", first, node("Mod", first, *others))
                elif factor.args[0] == 1:  # See `elementwise._quotient`.
                    return node("Neg", node("Div", self.write(-1), *others))
                return node("Div", first, *others)
            case "broadcast":
                for other in others:
                    first = node("Where", node("Equal", first, self.write(1)), other, first)
                return first
            case "not_one" | "group":
                return first
            case "floor":
                return node("Cast", node("Floor", first), to=TensorProto.INT64)
            case "float":
                return node("Cast", first, to=TensorProto.DOUBLE)
            case "float32":
                return node(
                    "Cast", node("Cast", first, to=TensorProto.FLOAT), to=TensorProto.DOUBLE
                )
            case "sqrt":
                return node("Sqrt", first)
        return node(_OPERATORS[factor.function], first, *others)
