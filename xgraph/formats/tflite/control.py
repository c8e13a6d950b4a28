"""Branches and loops, whose parts are other subgraphs of the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from xgraph import control_flow
from xgraph.control_flow import Step
from xgraph.formats.foreign import entry
from xgraph.formats.tflite.table import Call, Rule
from xgraph.value import Value

#: From a subgraph's index and its inputs to its outputs.
Subgraphs: TypeAlias = Callable[[int, Sequence[Value]], list[Value]]


def control_rules(run: Subgraphs) -> dict[str, Rule]:
    def branch(c: Call) -> list[Value]:
        predicate, *operands = map(c.declared, range(len(c.inputs)))
        return control_flow.cond(
            predicate,
            lambda: run(c.options.then_subgraph_index, operands),
            lambda: run(c.options.else_subgraph_index, operands),
            shapes_may_differ=True,
        )

    def loop(c: Call) -> list[Value]:
        def goes_on(carried: Sequence[Value]) -> Value:
            return entry(run(c.options.cond_subgraph_index, carried), 0, "output of the condition")

        def step(number: Value, carried: list[Value]) -> Step:
            updates = run(c.options.body_subgraph_index, carried)
            return Step(updates, repeats=goes_on(updates))

        initial = list(map(c.declared, range(len(c.inputs))))
        return control_flow.loop(step, initial, enters=goes_on(initial), shapes_may_differ=True)[0]

    return {"IF": Rule(branch, "If"), "WHILE": Rule(loop, "While")}
