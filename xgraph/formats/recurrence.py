"""What the recurrent layers of ONNX and TFLite share: the scan over time, and the LSTM's step."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from xgraph.control_flow import Step, scan
from xgraph.value import Value

Gate = Literal["input", "forget", "output"]
#: From the states and one step's inputs to the next states, of which the first is the output.
Cell: TypeAlias = Callable[[list[Value], list[Value]], Sequence[Value]]


def recur(
    cell: Cell,
    states: Sequence[Value],
    inputs: Sequence[Value],
    lengths: Value | None = None,
    reverse: bool = False,
) -> tuple[Value, list[Value]]:
    """The output of every step, and the last states. Time is the first axis, and then the batch.

    The inputs have been multiplied by their weights already, for all steps at once. Past its length
    a sequence keeps its states, and its output is 0.
    """

    def step(old: list[Value], rows: list[Value]) -> Step:
        if lengths is None:
            new = cell(old, rows)
            return Step(new, new[:1])
        going, new = rows[0], cell(old, rows[1:])
        return Step([*map(going.where, new, old)], [going.where(new[0], 0)])

    if lengths is not None:
        times = Value.new_range(0, inputs[0].dims[0], 1).expand_dims((1, 2))
        inputs = [times < lengths.expand_dims(1).astype(times.dtype), *inputs]
    last, (outputs,) = scan(step, states, inputs, reverse=reverse)
    return outputs, last


def lstm_step(
    cell: Value,
    candidate: Value,
    gate: Callable[[Gate, Value], Value],
    activation: Callable[[Value], Value],
    coupled: Gate | None,
    add: Callable[[Value, Value], Value] = operator.add,
) -> tuple[Value, Value]:
    """The next hidden state and the next cell.

    `gate` gives a gate's value, from the cell that its peephole sees. A `coupled` input or forget
    gate is 1 less the other of the two. `add` sums what is kept and what is admitted.
    """
    if coupled == "input":
        kept = gate("forget", cell)
        admitted = 1 - kept
    else:
        admitted = gate("input", cell)
        kept = 1 - admitted if coupled else gate("forget", cell)
    cell = add(kept * cell, admitted * candidate)
    return gate("output", cell) * activation(cell), cell
