"""The table of rules, and the check of a file's arguments against a rule's annotations."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from xgraph.errors import Error
from xgraph.formats.binding import Rule
from xgraph.formats.float64 import Float64Values
from xgraph.formats.foreign import relabelled, require
from xgraph.formats.narrow_floats import NARROW, as_stored, unrounded, widened
from xgraph.ir.dims import Symbolic
from xgraph.ir.dtypes import FLOAT32, DType
from xgraph.value import Value

#: An argument that cannot change the numbers, or that the result's declared dtype repeats.
Unused: TypeAlias = object
Values: TypeAlias = tuple[Value, ...]
Picks: TypeAlias = tuple[Value | None, ...]
#: A tensor in the dtype that the program declares for it.
Declared: TypeAlias = Value

F = TypeVar("F", bound=Callable[..., Any])

#: By `namespace.name`. An overload takes the first rule whose parameters its arguments fit. A rule
#: with the keyword `declared` is told its result's dtype, and with `dtype` the one to compute in.
RULES: dict[str, list[Rule]] = {}


def rule(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names:
            RULES.setdefault(name if "." in name else f"aten.{name}", []).append(Rule(function))
        return function

    return register


def is_in_place(name: str) -> bool:
    """Whether an operator, such as `aten.add_.Tensor`, writes over its first argument."""
    return re.match(r"aten\.\w*[^_]_(\.|$)", name) is not None


def _registered(name: str) -> list[Rule]:
    """A view, such as `permute`, has the rules of the operator that copies it."""
    operator = ".".join(name.split(".")[:2])
    operator = operator[:-1] if is_in_place(name) else operator
    return RULES.get(operator) or RULES.get(f"{operator}_copy", [])


def has_rule(name: str) -> bool:
    return bool(_registered(name))


def rules_for(name: str) -> list[Rule]:
    """The rules for `namespace.name.overload`."""
    require(has_rule(name), "this operator is not supported")
    return _registered(name)


def scalar_as_vector(function: F) -> F:
    """For a rule that takes an axis: PyTorch lets a scalar have the axes 0 and -1."""

    @functools.wraps(function)
    def lifted(x: Value, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return function(x, *args, **kwargs)
        results = function(x.reshape(1), *args, **kwargs)
        return [result.reshape(()) for result in _as_tuple(results)]

    return cast(F, lifted)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


_MISFIT = object()
_ITEMS = {
    "Ints": "int",
    "Shape": "Dim",
    "Floats": "float",
    "Values": "Value",
    "Picks": "Value | None",
}
_TENSORS: dict[str, Callable[[Value], Value]] = {
    "Value": lambda x: widened(relabelled(x, None)),
    "Labelled": unrounded,
    "Weights": lambda x: as_stored(widened(relabelled(x, None))),
    "Declared": lambda x: relabelled(x, None),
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
        case _ if kind in _TENSORS and isinstance(argument, Value):
            return _TENSORS[kind](argument)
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


class _Misfit(Exception):
    """An argument does not fit a parameter, so the call may be to another overload."""


def _call(
    rules: Sequence[Rule],
    arguments: Sequence[Any],
    dtype: DType | None,
    as_tensor: Callable[[float], Value] | None,
) -> tuple[Any, ...]:
    """The results of the rule that fits. `as_tensor` converts numbers where it takes either."""

    def convert(parameter: inspect.Parameter, argument: Any) -> Any:
        kind = parameter.annotation
        if parameter.kind is parameter.KEYWORD_ONLY:
            require(dtype is not None, "the result must be a tensor")
            return FLOAT32 if parameter.name == "dtype" and dtype in NARROW else dtype
        if as_tensor and type(argument) in (int, float) and kind.split(" | ")[0] in _TENSORS:
            argument = as_tensor(argument)
        if (converted := _converted(argument, kind)) is _MISFIT:
            raise _Misfit(f"{parameter.name} must be {kind}, not {argument!r:.60}")
        return converted

    cause = f"the form with {len(arguments)} arguments is not supported"
    for overload in rules:
        if len(arguments) in overload.counts:
            try:
                return _as_tuple(overload.call(arguments, {}, convert))
            except _Misfit as misfit:
                cause = str(misfit)
    raise Error(cause)


def call(
    rules: Sequence[Rule],
    arguments: Sequence[Any],
    dtype: DType | None,
    float64: Float64Values,
    operands: Sequence[tuple[Value, bool]],
    results_are_float64: Sequence[bool],
) -> list[Any]:
    """An operator's results. `operands` are its tensors, each with whether it is float64."""
    doubles = [x for x, is_double in operands if is_double]
    in_float64 = results_are_float64[0] or any(x.ndim for x in doubles)
    results = _call(rules, arguments, dtype, float64.constant if in_float64 else None)
    kept = []
    for result, is_double in zip(results, results_are_float64, strict=False):
        if isinstance(result, np.ndarray):
            result = float64.constant(result)
            doubles = [result]
        if isinstance(result, Value):
            result = float64.result(result, [x for x, _ in operands], doubles, is_double)
        kept.append(result)
    return kept


def as_declared(result: Value, dtype: DType) -> Value:
    return result if result.dtype == dtype else widened(relabelled(result, None)).astype(dtype)
