"""The table of rules, each of which builds one ONNX operator from xgraph's ops.

A rule's signature says all that the importer needs. Inputs bind by position and attributes by
name, so a parameter such as `axes` serves the opsets that have it either way. Each argument is
converted as its annotation asks (see `operands`). An attribute that the signature does not name
is refused, unless it has its default. These keywords are special:

    opset     the version in which the operator last changed
    outputs   how many outputs the node has
    rounds    whether a cast to a narrow float is to round; see `node_lists.reaching_arithmetic`
    nonempty  whether dynamic axes are taken to have at least one element; see `importer.convert`
    squeezes  whether a dynamic size that may be squeezed is taken to be 1; see the same
    fixed     where to record that a named dimension can have only one size
    alike     which of the node's inputs and outputs the model declares with one shape

A rule may return NotImplemented, to leave the node to the operator's definition as a function.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from xgraph.errors import Error
from xgraph.formats.binding import ABSENT, Rule
from xgraph.formats.foreign import require
from xgraph.formats.onnx.operands import CONVERSIONS, NotConstant, Operand

F = TypeVar("F", bound=Callable[..., Any])


def apply(rule: Rule, operands: Sequence[Operand], keywords: Mapping[str, Any]) -> Any:
    """The rule's results as a tuple, or NotImplemented."""
    if any(operand is not None for operand in operands[rule.counts[-1] :]):
        raise Error(f"at most {rule.counts[-1]} inputs are supported")
    given = {name: setting for name, setting in keywords.items() if setting is not None}
    result = rule.call([ABSENT if x is None else x for x in operands], given, _convert)
    return result if result is NotImplemented or isinstance(result, tuple) else (result,)


def annotation_at(rule: Rule, position: int) -> str:
    """What the rule asks of the input at this position."""
    inputs = rule.positional
    kind: str = inputs[min(position, len(inputs) - 1)].annotation if inputs else ""
    return kind.removesuffix(" | None")


def takes_tensor(rule: Rule, position: int) -> bool:
    """Whether the input at this position has to become a value in the graph."""
    return annotation_at(rule, position) in ("Value", "Labelled", "Weights")


def _convert(parameter: inspect.Parameter, argument: Any) -> Any:
    kind = parameter.annotation.removesuffix(" | None")
    if argument is ABSENT:
        require(kind == "Operand", f"{parameter.name} is missing")
        return None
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
