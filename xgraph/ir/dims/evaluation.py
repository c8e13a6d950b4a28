"""Gives the names in an expression their sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from xgraph.errors import Error
from xgraph.ir.dims.expressions import (
    ON_FLOATS,
    Dim,
    Expression,
    Factor,
    Symbolic,
    as_real,
    floor,
    floor_divide,
    grouped,
    in_order,
    maximum,
    minimum,
    real_factor,
)
from xgraph.ir.dims.questions import broadcast, not_one

_LARGEST = 1 << 127


def evaluator(
    sizes: Mapping[str, Any],
    functions: Mapping[str, Callable[..., Any]] | None = None,
    known: Mapping[Expression, Any] | None = None,
) -> Callable[[Any], Any]:
    """A function that gives a number's value with these sizes for the names, which may be dynamic
    themselves. It computes each subexpression once. `functions` stand in for `FUNCTIONS`, and
    `known` for whole subexpressions.
    """
    values: dict[Expression, Any] = dict(known or {})
    apply = functions or FUNCTIONS

    def value_of(number: Any) -> Any:
        if not isinstance(number, Expression):
            return number
        for part in () if number in values else in_order([number], values):
            if isinstance(part, Factor):
                named = part.function == "name"
                args = map(value_of, part.args)
                values[part] = sizes[part.args[0]] if named else apply[part.function](*args)
            elif isinstance(part, Symbolic):
                terms = part.terms.items()
                total = sum(math.prod(map(values.__getitem__, t), start=w) for t, w in terms)
                if isinstance(total, int) and abs(total) > _LARGEST:
                    raise Error("a size overflows 64 bits")
                values[part] = total
        return values[number]

    return value_of


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    return evaluator(sizes)(dim)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": floor_divide,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "not_one": not_one,
    "group": grouped,
    "floor": floor,
    "float": as_real,
    **{name: functools.partial(real_factor, name) for name in ON_FLOATS},
}
