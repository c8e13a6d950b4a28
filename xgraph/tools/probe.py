"""Looks at the values inside a graph, and measures how far arrays are apart."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from xgraph.graph import Graph, Port
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array
from xgraph.runtime.session import Session
from xgraph.tools.inputs import starting_state
from xgraph.value import Value


class Probe(Session):
    """A session whose outputs are any values of a graph."""

    def __init__(self, graph: Graph, values: Iterable[Value], **options: Any) -> None:
        self._watched = list(dict.fromkeys(values))
        inputs = [Port(port.name, port.value, i) for i, port in enumerate(graph.inputs)]
        outputs = [Port(str(i), value, i) for i, value in enumerate(self._watched, len(inputs))]
        super().__init__(Graph.of(inputs, outputs, graph.states), **options)

    def read(self, inputs: Mapping[str, Any]) -> dict[Value, Array]:
        results = self.run(inputs, state=starting_state(self.graph))
        return dict(zip(self._watched, results.values(), strict=True))


def output_error(value: Value, actual: Array, expected: Array) -> float:
    """For floats, the relative error by norm; for the rest, the part of them that is wrong."""
    if actual.shape != expected.shape:
        return math.inf
    if value.dtype in dtypes.FLOATS:
        return relative_error(actual, expected)
    wrong = abs(actual.astype(np.int64) - expected) > 1 if value.quant else actual != expected
    return float(np.count_nonzero(wrong) / max(actual.size, 1))


def relative_error(actual: Array, expected: Array) -> float:
    """By norm. It is infinite unless both have the same NaNs and infinities, in the same places."""
    actual, expected = (array.astype(np.float64).ravel() for array in (actual, expected))
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    # Devices flush subnormal numbers to zero.
    apart = abs(actual - expected)
    error = np.linalg.norm(apart[apart >= np.finfo(np.float32).tiny])
    return float(error / (np.linalg.norm(expected) or 1))
