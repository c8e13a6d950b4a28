"""The table of rules, each of which builds one ONNX operator from xgraph's ops.

A rule's signature says all that the importer needs. Inputs bind by position and attributes by
name, so a parameter such as `axes` serves the opsets that have it either way. Each argument is
converted as its annotation asks (see `operands`). An attribute that the signature does not name
is refused, unless it has its default. These keywords are special:

    opset     the version in which the operator last changed
    outputs   how many outputs the node has
    rounds    whether a cast to a narrow float is to round; see `node_lists.reaching_arithmetic`
    nonempty  whether dynamic axes are taken to have at least one element; see `importer.convert`

A rule may return NotImplemented, to leave the node to the operator's definition as a function.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import attrs

from xgraph.errors import Error
from xgraph.formats.onnx.operands import CONVERSIONS, NotConstant, Operand

F = TypeVar("F", bound=Callable[..., Any])


@attrs.frozen(slots=False)
class Rule:
    function: Callable[..., Any]
    #: The functions that the rule passes its `**keywords` on to.
    also: Sequence[Callable[..., Any]]

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        own = inspect.signature(self.function).parameters
        passed_on = [p for f in self.also for p in inspect.signature(f).parameters.values()]
        return {
            **{name: p for name, p in own.items() if p.kind is not p.VAR_KEYWORD},
            **{p.name: p for p in passed_on if p.kind is p.KEYWORD_ONLY},
        }

    def __call__(self, operands: Sequence[Operand], keywords: Mapping[str, Any]) -> Any:
        """The rule's results as a tuple, or NotImplemented."""
        rest = list(operands)
        positional, named = [], {}
        for name, parameter in self.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                positional += [_convert(parameter, operand) for operand in rest]
                rest = []
            elif parameter.kind is parameter.KEYWORD_ONLY:
                named[name] = _convert(parameter, keywords.get(name))
            else:
                given = rest.pop(0) if rest else None
                positional.append(
                    _convert(parameter, keywords.get(name) if given is None else given)
                )
        if any(operand is not None for operand in rest):
            raise Error(f"at most {len(operands) - len(rest)} inputs are supported")
        result = self.function(*positional, **named)
        if result is NotImplemented:
            return result
        return result if isinstance(result, tuple) else (result,)

    def takes_tensor(self, position: int) -> bool:
        """Whether the input at this position has to become a value in the graph."""
        inputs = [p for p in self.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        kind = inputs[min(position, len(inputs) - 1)].annotation if inputs else ""
        return kind.removesuffix(" | None") in ("Value", "Labelled", "Weights")


def _convert(parameter: inspect.Parameter, argument: Any) -> Any:
    kind = parameter.annotation.removesuffix(" | None")
    if argument is None and parameter.default is not parameter.empty:
        return parameter.default
    if argument is None and kind != "Operand":
        raise Error(f"{parameter.name} is missing")
    try:
        return CONVERSIONS[kind](argument)
    except NotConstant as error:
        raise NotConstant(error.value, parameter.name) from None
    except Error as error:
        raise Error(f"{parameter.name}: {error}") from None


#: By operator name. Outside ONNX's own domain the name is "domain.Operator".
RULES: dict[str, Rule] = {}


def rule(*names: str, also: Sequence[Callable[..., Any]] = ()) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(function, also)))
        return function

    return register


def choose(choices: Mapping[Any, Any], key: Any, what: str) -> Any:
    """The entry for an attribute's value."""
    if key not in choices:
        raise Error(f"{what} {key!r:.60} is not supported")
    return choices[key]
