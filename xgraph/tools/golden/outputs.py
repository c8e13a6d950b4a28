"""Golden outputs. They are kept as a graph of constants, which holds every dtype and has a diff."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xgraph.builder import Builder
from xgraph.formats import load
from xgraph.graph import Graph
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array
from xgraph.runtime.session import Session
from xgraph.tools.compare import TOLERANCES
from xgraph.tools.difference import diff
from xgraph.tools.golden.graphs import is_of_first_version

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_SMALL = 1e-6


class Tolerance(NamedTuple):
    rtol: float | None
    atol: float | None
    #: The session's.
    precision: str

    def accepts(self, actual: Array, expected: Array, least_atol: float) -> Array:
        usual = max(TOLERANCES[self.precision], TOLERANCES[expected.dtype.name])
        rtol, atol = usual if self.rtol is None else self.rtol, self.atol
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        if atol is None:
            # Each size counts once, so that a mask's huge numbers cannot set the scale.
            sizes = np.unique(np.abs(expected[np.isfinite(expected) & (expected != 0)]))
            typical, largest = sizes[[(sizes.size - 1) // 2, -1]] if sizes.size else (0, 1)
            atol = max(min(rtol, usual) * typical, min(usual * largest, _SMALL), least_atol)
        return np.isclose(actual, expected, rtol, atol, equal_nan=True)


def results(session: Session, inputs: Inputs) -> dict[str, Array]:
    state = session.new_state() if session.graph.states else None
    runs = (
        {"": inputs}
        if isinstance(inputs, Mapping)
        else {f"run {i}: ": x for i, x in enumerate(inputs)}
    )
    found = {
        prefix + name: y
        for prefix, given in runs.items()
        for name, y in session.run(given, state=state).items()
    }
    return found | {f"state: {name}": array for name, array in (state or {}).items()}


def as_graph(arrays: Mapping[str, Array]) -> Graph:
    builder = Builder()
    for name, array in arrays.items():
        builder.output(name, array)
    return builder.build()


def nan_counts(arrays: Mapping[str, Array]) -> dict[str, int]:
    """Of the arrays that have any."""
    floats = {name: np.asarray(x) for name, x in arrays.items() if x.dtype in dtypes.FLOATS}
    with np.errstate(invalid="ignore"):
        return {name: count for name, x in floats.items() if (count := int(np.isnan(x).sum()))}


def changes(path: Path, arrays: Mapping[str, Array], tolerance: Tolerance) -> Iterator[str]:
    recorded = load(path)
    wanted = {port.name: port.value.data for port in recorded.outputs}
    # Those files were recorded with this tolerance.
    least_atol = _SMALL * is_of_first_version(path.read_bytes())

    def forgiving(actual: Array, expected: Array | None) -> Array:
        """`actual`, with the expected value wherever it is close enough."""
        if expected is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return actual
        if actual.dtype not in dtypes.FLOATS:
            return actual
        with np.errstate(all="ignore"):
            return np.where(tolerance.accepts(actual, expected, least_atol), expected, actual)

    forgiven = {name: forgiving(np.asarray(x), wanted.get(name)) for name, x in arrays.items()}
    yield from map(str, diff(recorded, as_graph(forgiven)))
