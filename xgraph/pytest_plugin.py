"""The `xgraph_golden` fixture, which compares graphs with files kept beside the tests."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pytest

import xgraph as xg
from xgraph.formats import load
from xgraph.formats.binary.container import has_earlier_version
from xgraph.formats.upgrade import without_square_checks
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array
from xgraph.tools.difference import Difference, diff

if TYPE_CHECKING:
    import numpy.typing as npt

    _Inputs = Mapping[str, npt.ArrayLike]

UPDATE_FLAG = "--xgraph-update"

_SUFFIXES = {"xgraph": ".xg", "text": ".xgt"}
_MAX_NAME_LENGTH = 100
_MAX_REPORTED = 50


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("xgraph").addoption(
        UPDATE_FLAG, action="store_true", help="write golden files that are missing or differ"
    )


@pytest.fixture
def xgraph_golden(request: pytest.FixtureRequest) -> Golden:
    """Call it with a graph, and optionally inputs, to compare with this test's golden files."""
    test = request.node.nodeid.partition("::")[2]
    folder = request.path.parent / "golden" / request.path.stem
    return Golden(folder, test, request.config.getoption(UPDATE_FLAG))


class Golden:
    def __init__(self, folder: Path, test: str, update: bool) -> None:
        self._folder, self._test, self._update = folder, test, update
        self._calls: Counter[str | None] = Counter()

    def __call__(
        self,
        graph: xg.Graph,
        inputs: _Inputs | Sequence[_Inputs] | None = None,
        *,
        name: str | None = None,
        format: str = "xgraph",
        rtol: float = 1e-4,
        atol: float = 1e-6,
        **session_options: Any,
    ) -> None:
        """Fails the test unless the graph's bytes, and its outputs for `inputs`, are as recorded.

        A list of inputs is run in order, with one state, whose last values are recorded too.
        Float outputs may differ within `rtol` and `atol`; others must be equal. `name` tells apart
        the graphs of one test, `format` is as for `Graph.save`, and the rest goes to `Session`.
        """
        __tracebackhide__ = True
        self._calls[name] += 1
        stem = _file_name(self._test) + ("" if name is None else f"+{_file_name(name)}")
        if self._calls[name] > 1:
            stem += f"~{self._calls[name]}"

        path = self._folder / (stem + _SUFFIXES.get(format, f".{format}"))
        failures = [self._settle(path, graph, format, _graph_changes(path, graph, format))]
        if inputs is not None:
            # Outputs are kept as a graph of constants, which holds every dtype and has a diff.
            builder = xg.Builder()
            for port, array in _results(xg.Session(graph, **session_options), inputs):
                builder.output(port, array)
            results, format = builder.build(), "text" if format == "text" else "xgraph"
            path = self._folder / f"{stem}.outputs{_SUFFIXES[format]}"
            changes = _output_changes(path, results, rtol, atol)
            failures.append(self._settle(path, results, format, changes))
        if any(failures):
            advice = f"If this is as intended, run pytest {UPDATE_FLAG}"
            pytest.fail("\n".join([*filter(None, failures), advice]))

    def _settle(self, path: Path, graph: xg.Graph, format: str, changes: Iterator[str]) -> str:
        """Why the file does not do, unless it does or has been rewritten."""
        try:
            lines = list(changes) if path.exists() else ["the file is missing"]
        except xg.Error as error:
            lines = [str(error)]
        if lines and self._update:
            path.parent.mkdir(parents=True, exist_ok=True)
            graph.save(path, format)
        if self._update or not lines:
            return ""
        if len(lines) > _MAX_REPORTED:
            lines[_MAX_REPORTED:] = [f"and {len(lines) - _MAX_REPORTED} more"]
        return "\n  ".join([f"golden file {path}:", *lines])


def _results(
    session: xg.Session, inputs: _Inputs | Sequence[_Inputs]
) -> Iterator[tuple[str, Array]]:
    state = session.new_state() if session.graph.states else None
    runs = (
        {"": inputs}
        if isinstance(inputs, Mapping)
        else {f"run {i}: ": x for i, x in enumerate(inputs)}
    )
    for prefix, given in runs.items():
        yield from ((prefix + name, y) for name, y in session.run(given, state=state).items())
    yield from ((f"state: {name}", array) for name, array in (state or {}).items())


def _file_name(test: str) -> str:
    """A name that is safe everywhere, and that no other test has even if case is ignored."""
    name = re.sub(r"^(\w+)\[(.*)\]$", r"\1-\2", test)
    safe = re.sub(r"[^a-z0-9_-]", "_", name.lower())[:_MAX_NAME_LENGTH]
    return name if safe == name else f"{safe}-{zlib.crc32(ascii(test).encode()):08x}"


def _graph_changes(path: Path, graph: xg.Graph, format: str) -> Iterator[str]:
    recorded, written = path.read_bytes(), graph.to_bytes(format)
    if recorded != written:
        if format in _SUFFIXES and (has_earlier_version(recorded) or b"causal=True" in recorded):
            written = without_square_checks(graph).to_bytes(format)
        changes: tuple[Difference, ...] = diff(path, written)
        if has_earlier_version(recorded) or re.search(rb"(?m)^\W*xgraph 1\b", recorded[:4096]):
            changes = tuple(x for x in changes if x.kind != "value name")  # It could hold none.
        yield from map(str, changes)
        # Editors and git change line ends, and people add comments.
        if not changes and format != "text" and not has_earlier_version(recorded):
            yield "the graphs are equal, but the bytes that encode them differ"


def _output_changes(path: Path, results: xg.Graph, rtol: float, atol: float) -> Iterator[str]:
    recorded = {port.name: port.value.data for port in load(path).outputs}
    builder = xg.Builder()
    for port in results.outputs:
        builder.output(port.name, _forgiving(port.value.data, recorded.get(port.name), rtol, atol))
    yield from map(str, diff(path, builder.build()))


def _forgiving(actual: Any, expected: Array | None, rtol: float, atol: float) -> Array:
    """`actual`, with the expected value wherever it is close enough."""
    if expected is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return actual
    if actual.dtype not in dtypes.FLOATS:
        return actual
    with np.errstate(all="ignore"):
        wide = actual.astype(np.float64), expected.astype(np.float64)
        return np.where(np.isclose(*wide, rtol, atol, equal_nan=True), expected, actual)
