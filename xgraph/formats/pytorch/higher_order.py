"""PyTorch's operators for control flow. Each gets its subgraphs as functions of values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from xgraph import control_flow
from xgraph.control_flow import Step
from xgraph.value import Value

Subgraph: TypeAlias = Callable[..., list[Any]]


def _values(items: Sequence[Any]) -> list[Value]:
    return list(map(Value.lift, items))


def _truth(predicate: Any) -> Value:
    return Value.lift(predicate).astype(bool)


def _cond(
    predicate: Any, if_true: Subgraph, if_false: Subgraph, operands: Sequence[Any]
) -> list[Value]:
    return control_flow.cond(
        _truth(predicate),
        lambda: if_true(*operands),
        lambda: if_false(*operands),
        shapes_may_differ=True,
    )


def _while_loop(
    keep_going: Subgraph, body: Subgraph, initial: Sequence[Any], outer: Sequence[Any]
) -> list[Value]:
    def step(_number: Value, carried: list[Value]) -> Step:
        updates = _values(body(*carried, *outer))
        return Step(updates, [], _truth(*keep_going(*updates, *outer)))

    first = _values(initial)
    return control_flow.loop(step, first, enters=_truth(*keep_going(*first, *outer)))[0]


def _scan(
    body: Subgraph, initial: Sequence[Value], xs: Sequence[Value], outer: Sequence[Any]
) -> list[Value]:
    def step(carried: list[Value], rows: list[Value]) -> Step:
        results = _values(body(*carried, *rows, *outer))
        return Step(results[: len(initial)], results[len(initial) :])

    last, stacks = control_flow.scan(step, initial, xs)
    return last + stacks


def _map(body: Subgraph, xs: Sequence[Value], outer: Sequence[Any]) -> list[Value]:
    return _scan(body, [], xs, outer)


RULES: dict[str, Callable[..., list[Value]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}
