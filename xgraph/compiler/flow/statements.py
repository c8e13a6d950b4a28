"""What a flow does, as nested lists of statements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from xgraph.value import Value


@attrs.frozen(eq=False)
class Slot:
    """Holds a tensor between blocks."""

    #: Gives its dtype and shape.
    value: Value


@attrs.frozen
class Output:
    """One of the graph's own."""

    position: int


#: A size's name, or else a node that stands for a predicate or a counter.
Variable: TypeAlias = str | Value


@attrs.frozen(eq=False)
class Call:
    """Runs a block: the nodes between these inputs and outputs."""

    inputs: dict[Value, Slot] = attrs.Factory(dict)
    #: More inputs, each the counter of a `Repeat`.
    counters: list[Value] = attrs.Factory(list)
    outputs: list[tuple[Value, Slot | Variable | Output]] = attrs.Factory(list)
    #: The nodes that the outputs need.
    nodes: set[Value] = attrs.Factory(set)


@attrs.frozen(eq=False)
class Share:
    """Makes each target refer to its source's tensor. All sources are read first."""

    sources: dict[Slot, Slot] = attrs.Factory(dict)


@attrs.frozen(eq=False)
class If:
    predicate: Variable
    if_true: list[Statement] = attrs.Factory(list)
    if_false: list[Statement] = attrs.Factory(list)


@attrs.frozen(eq=False)
class Repeat:
    """Runs the body, and again while the predicate is not 0.

    The body sets that, unless there is a counter: then each step moves 1 from it to the counter.
    """

    predicate: Variable
    counter: Value | None
    body: list[Statement] = attrs.Factory(list)


Statement: TypeAlias = Call | Share | If | Repeat


def flattened(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, If):
            yield from flattened(statement.if_true + statement.if_false)
        elif isinstance(statement, Repeat):
            yield from flattened(statement.body)
