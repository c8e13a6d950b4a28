"""One time step of an LSTM, as ONNX and TFLite both define it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Literal

from xgraph.value import Value

Gate = Literal["input", "forget", "output"]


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
