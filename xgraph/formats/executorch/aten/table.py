"""The table of rules, and the check of a file's arguments against a rule's annotations."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from xgraph.errors import Error
from xgraph.formats.foreign import relabelled
from xgraph.ir.dims import Symbolic
from xgraph.ir.dtypes import DType
from xgraph.value import Value

#: An argument that cannot change the numbers, or that the result's declared dtype repeats.
Unused: TypeAlias = object
Values: TypeAlias = tuple[Value, ...]
Picks: TypeAlias = tuple[Value | None, ...]
#: A tensor whose quantization parameters, which PyTorch does not know of, are kept.
Labelled: TypeAlias = Value

Rule: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Rule)

#: By `namespace.name`. One rule serves each overload whose arguments fit its parameters.
#: A rule with the keyword `dtype` is told its result's declared dtype.
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update({name if "." in name else f"aten.{name}": function for name in names})
        return function

    return register


def rule_for(name: str) -> Rule:
    """The rule for `namespace.name.overload`."""
    found = RULES.get(".".join(name.split(".")[:2]))
    if found is None:
        raise Error("this operator is not supported")
    return found


_MISFIT = object()
_ITEMS = {
    "Ints": "int",
    "Shape": "Dim",
    "Floats": "float",
    "Values": "Value",
    "Picks": "Value | None",
}


def _converted(argument: Any, kind: str) -> Any:
    """Exporters store equal numbers once, so an integer may arrive as a float or a bool."""
    if " | " in kind:
        options = (_converted(argument, option) for option in kind.split(" | "))
        return next((option for option in options if option is not _MISFIT), _MISFIT)
    number = isinstance(argument, int | float)
    match kind:
        case "Unused":
            return None
        case "None" if argument is None:
            return None
        case "Value" | "Labelled" if isinstance(argument, Value):
            return relabelled(argument, None) if kind == "Value" else argument
        case "int" | "Dim" | "bool" if number and argument % 1 == 0:
            return bool(argument) if kind == "bool" else int(argument)
        case "float" if number:
            return argument
        case "Dim" if isinstance(argument, Symbolic):
            return argument
        case "str" if type(argument) is str:
            return argument
        case _ if kind in _ITEMS and type(argument) is tuple:
            items = tuple(_converted(item, _ITEMS[kind]) for item in argument)
            return _MISFIT if any(item is _MISFIT for item in items) else items
    return _MISFIT


@functools.cache
def _signature(function: Rule) -> tuple[list[inspect.Parameter], float, bool]:
    """A rule's parameters, the most arguments that it takes, and whether it takes `dtype`."""
    everything = inspect.signature(function).parameters
    named = [p for p in everything.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in everything.values())
    return named, math.inf if variadic else len(named), "dtype" in everything


def call(function: Rule, arguments: Sequence[Any], dtype: DType | None) -> tuple[Any, ...]:
    """A rule's results."""
    parameters, most, takes_dtype = _signature(function)
    if not sum(p.default is p.empty for p in parameters) <= len(arguments) <= most:
        raise Error(f"the form with {len(arguments)} arguments is not supported")
    converted = []
    for parameter, argument in zip(parameters, arguments, strict=False):
        converted.append(_converted(argument, parameter.annotation))
        if converted[-1] is _MISFIT:
            raise Error(f"{parameter.name} must be {parameter.annotation}, not {argument!r:.60}")
    if takes_dtype and dtype is None:
        raise Error("the result must be a tensor")
    results = function(*converted, dtype=dtype) if takes_dtype else function(*converted)
    return tuple(results) if isinstance(results, tuple | list) else (results,)
