"""The table of rules, and the check of a file's arguments against a rule's annotations."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from xgraph.errors import Error
from xgraph.formats.foreign import relabelled
from xgraph.formats.narrow_floats import NARROW, as_stored, unrounded, widened
from xgraph.ir.dims import Symbolic
from xgraph.ir.dtypes import FLOAT32, DType
from xgraph.value import Value

#: An argument that cannot change the numbers, or that the result's declared dtype repeats.
Unused: TypeAlias = object
Values: TypeAlias = tuple[Value, ...]
Picks: TypeAlias = tuple[Value | None, ...]
#: A `Value` is a plain tensor, in float32 if it is a float. These are the other forms of a tensor.
#: One that is only moved. It may be narrow, and keeps quantization that PyTorch does not know of.
Labelled: TypeAlias = Value
#: One that stays narrow if it is a constant.
Weights: TypeAlias = Value
#: One in the dtype that the program declares for it.
Declared: TypeAlias = Value

Rule: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Rule)

#: By `namespace.name`. An overload takes the first rule whose parameters its arguments fit. A rule
#: with the keyword `declared` is told its result's dtype, and with `dtype` the one to compute in.
RULES: dict[str, list[Rule]] = {}


def rule(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names:
            RULES.setdefault(name if "." in name else f"aten.{name}", []).append(function)
        return function

    return register


def rules_for(name: str) -> list[Rule]:
    """The rules for `namespace.name.overload`."""
    found = RULES.get(".".join(name.split(".")[:2]))
    if found is None:
        raise Error("this operator is not supported")
    return found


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


@functools.cache
def _signature(function: Rule) -> tuple[list[inspect.Parameter], range, list[str]]:
    """A rule's parameters, how many arguments it takes, and its keywords."""
    everything = inspect.signature(function).parameters.values()
    named = [p for p in everything if p.kind is p.POSITIONAL_OR_KEYWORD]
    most = 1 << 32 if any(p.kind is p.VAR_POSITIONAL for p in everything) else len(named)
    keywords = [p.name for p in everything if p.kind is p.KEYWORD_ONLY]
    return named, range(sum(p.default is p.empty for p in named), most + 1), keywords


def call(
    rules: Sequence[Rule],
    arguments: Sequence[Any],
    dtype: DType | None,
    as_tensor: Callable[[float], Value] | None = None,
) -> tuple[Any, ...]:
    """The results of the rule that fits. `as_tensor` converts numbers where it takes either."""
    cause = f"the form with {len(arguments)} arguments is not supported"
    for function in rules:
        parameters, counts, keywords = _signature(function)
        if len(arguments) not in counts:
            continue
        converted = []
        for parameter, argument in zip(parameters, arguments, strict=False):
            kind = parameter.annotation
            if as_tensor and type(argument) in (int, float) and kind.split(" | ")[0] in _TENSORS:
                argument = as_tensor(argument)
            converted.append(_converted(argument, kind))
            if converted[-1] is _MISFIT:
                cause = f"{parameter.name} must be {kind}, not {argument!r:.60}"
                break
        else:
            if keywords and dtype is None:
                raise Error("the result must be a tensor")
            told = {"declared": dtype, "dtype": FLOAT32 if dtype in NARROW else dtype}
            return _as_tuple(function(*converted, **{key: told[key] for key in keywords}))
    raise Error(cause)
