"""Binds an operator's arguments to the parameters of the function that imports it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import attrs

from xgraph.value import Value

#: As an annotation, `Value` asks for a plain tensor: its floats are float32, and it has no
#: quantization parameters. A rule that only rearranges elements asks for a tensor as it is stored:
Labelled: TypeAlias = Value
#: A `Value`, except that a constant stays narrow.
Weights: TypeAlias = Value

#: Stands for an argument that is left out.
ABSENT = object()


@attrs.frozen(slots=False)
class Rule:
    """A function whose signature says which arguments an operator takes, and in what form."""

    function: Callable[..., Any]
    #: The functions that it passes its `**keywords` on to.
    also: Sequence[Callable[..., Any]] = ()

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        own = inspect.signature(self.function).parameters
        passed_on = [p for f in self.also for p in inspect.signature(f).parameters.values()]
        return {
            **{name: p for name, p in own.items() if p.kind is not p.VAR_KEYWORD},
            **{p.name: p for p in passed_on if p.kind is p.KEYWORD_ONLY},
        }

    @cached_property
    def positional(self) -> list[inspect.Parameter]:
        return [p for p in self.parameters.values() if p.kind is not p.KEYWORD_ONLY]

    @cached_property
    def counts(self) -> range:
        """How many positional arguments it takes."""
        named = [p for p in self.positional if p.kind is not p.VAR_POSITIONAL]
        most = len(named) if len(named) == len(self.positional) else 1 << 32
        return range(sum(p.default is p.empty for p in named), most + 1)

    def call(
        self,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        convert: Callable[[inspect.Parameter, Any], Any],
    ) -> Any:
        """Each parameter takes the argument at its position, or else its keyword or its default.

        `convert` gives it the form that the annotation asks for. It gets `ABSENT` if there is none.
        """
        positional, named = [], {}
        for position, (name, parameter) in enumerate(self.parameters.items()):
            if parameter.kind is parameter.VAR_POSITIONAL:
                positional += [convert(parameter, argument) for argument in arguments[position:]]
                continue
            by_name = parameter.kind is parameter.KEYWORD_ONLY
            given = ABSENT if by_name or position >= len(arguments) else arguments[position]
            given = keywords.get(name, ABSENT) if given is ABSENT else given
            if given is ABSENT and parameter.default is not parameter.empty:
                converted = parameter.default
            else:
                converted = convert(parameter, given)
            if by_name:
                named[name] = converted
            else:
                positional.append(converted)
        return self.function(*positional, **named)
