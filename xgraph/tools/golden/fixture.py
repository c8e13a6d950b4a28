"""`Golden`: one test's use of its golden files."""

from __future__ import annotations

import difflib
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from xgraph.errors import Error
from xgraph.formats import WRITERS
from xgraph.graph import Graph
from xgraph.ops.method import check_choice
from xgraph.runtime.session import Session
from xgraph.tools.golden import files, graphs, outputs
from xgraph.tools.saving import save_text

UPDATE_FLAG = "--xgraph-update"
_MAX_REPORTED = 50


class Golden:
    def __init__(self, folder: Path, test: str, update: bool) -> None:
        self._folder, self._test, self._update = folder, test, update
        self._calls: Counter[tuple[str | None, str]] = Counter()
        #: The files that it has compared or written, and what to tell the user at the end.
        self.used: list[str] = []
        self.notes: list[str] = []

    def __call__(
        self,
        graph: Graph,
        inputs: outputs.Inputs | None = None,
        *,
        name: str | None = None,
        format: str = "xgraph",
        rtol: float | None = None,
        atol: float | None = None,
        allow_nan: bool = False,
        **session_options: Any,
    ) -> None:
        """Fails the test unless the graph's bytes, and its outputs for `inputs`, are as recorded.

        A list of inputs is run in order, with one state, whose last values are recorded too.
        Float outputs may differ within `rtol` and `atol`, which by default suit their precision and
        their size; others must be equal. Only with `allow_nan` is an output recorded that is all
        NaN. `name` tells apart the graphs of one test, `format` is as for `Graph.save`, and the
        rest goes to `Session`.
        """
        __tracebackhide__ = True
        _check_keywords(session_options)
        check_choice(format, WRITERS, "xgraph_golden: format")
        if not isinstance(graph, Graph):
            raise Error(f"xgraph_golden takes a Graph, not {type(graph).__name__}; call build()")
        path = self._path(name, "", files.suffix_of(format))
        changes = graphs.changes(path, graph, format)
        failures = [self._settle(path, changes, lambda: graph.save(path, format))]
        if inputs is not None:
            with Session(graph, **session_options) as session:
                arrays = outputs.results(session, inputs)
            tolerance = outputs.Tolerance(rtol, atol, session_options.get("precision", "float32"))
            kept_as = "text" if format == "text" else "xgraph"
            failures.append(self._settle_outputs(path, arrays, kept_as, tolerance, allow_nan))
        self._conclude(failures)

    def plan(
        self,
        graph: Graph,
        target: str,
        *,
        sizes: Mapping[str, int] | None = None,
        name: str | None = None,
        threads: int = 1,
        precision: str = "float32",
        optimize: bool = True,
    ) -> None:
        """Fails the test unless the graph compiles to the recorded steps for the target.

        `target` is "generic", "avx2", "avx512" or "vulkan", and need not be this machine.
        Dynamic dimensions have the given `sizes`, or else 1.
        """
        __tracebackhide__ = True
        from xgraph.tools.golden import plans  # It imports both compilers.

        text = plans.plan_text(
            graph, target, sizes or {}, threads=threads, precision=precision, optimize=optimize
        )
        path = self._path(name, f".{target}", files.PLAN_SUFFIX)
        changes = plans.changes(path, text)
        self._conclude([self._settle(path, changes, lambda: save_text(path, text))])

    def _path(self, name: str | None, kind: str, suffix: str) -> Path:
        self._calls[name, kind] += 1
        stem = files.file_name(self._test) + ("" if name is None else f"+{files.file_name(name)}")
        if (count := self._calls[name, kind]) > 1:
            stem += f"~{count}"
        return self._folder / (stem + kind + suffix)

    def _settle_outputs(
        self,
        graph_path: Path,
        arrays: Mapping[str, Any],
        format: str,
        tolerance: outputs.Tolerance,
        allow_nan: bool,
    ) -> str:
        __tracebackhide__ = True
        path = graph_path.with_suffix(f".outputs{files.suffix_of(format)}")
        counts = {} if allow_nan else outputs.nan_counts(arrays)
        remarks = {x: f"output {x!r}: {n} of {arrays[x].size} are NaN" for x, n in counts.items()}
        useless = [remarks[x] for x, count in counts.items() if count == arrays[x].size]

        def write() -> None:
            __tracebackhide__ = True
            if useless:
                advice = "xg.compare finds the cause; to record it anyway, pass allow_nan=True"
                pytest.fail(_listed(f"golden file {path} was not written:", [*useless, advice]))
            outputs.as_graph(arrays).save(path, format)

        changes = outputs.changes(path, arrays, tolerance)
        failure = self._settle(path, changes, write, remarks.values())
        if useless and not failure:
            self.notes.append(_listed(f"{path} tests little:", useless))
        return failure

    def _settle(
        self,
        path: Path,
        changes: Iterator[str],
        write: Callable[[], None],
        remarks: Iterable[str] = (),
    ) -> str:
        """Why the file does not do, unless it does or has been rewritten."""
        __tracebackhide__ = True
        self.used.append(str(path))
        exists = path.exists()
        try:
            lines = list(changes) if exists else ["the file is missing"]
        except Error as error:
            lines = [str(error)]
        if not lines:
            return ""
        if not self._update:
            return _listed(f"golden file {path}:", lines)
        path.parent.mkdir(parents=True, exist_ok=True)
        write()
        verb = "updated" if exists else "created"
        self.notes.append(_listed(f"{verb} {path}", [*remarks, *lines * exists]))
        return ""

    def _conclude(self, failures: list[str]) -> None:
        __tracebackhide__ = True
        if any(failures):
            advice = f"If this is as intended, run pytest {UPDATE_FLAG}"
            pytest.fail("\n".join([*filter(None, failures), advice]))


def _listed(heading: str, lines: list[str]) -> str:
    more = [f"and {len(lines) - _MAX_REPORTED} more"] * (len(lines) > _MAX_REPORTED)
    return "\n  ".join([heading, *lines[:_MAX_REPORTED], *more])


def _check_keywords(keywords: Iterable[str]) -> None:
    """No session is made without inputs, so nothing else would notice a misspelt one."""
    known = {
        parameter.name
        for function in (Golden.__call__, Session.__init__)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY or parameter.name == "inputs"
    }
    for keyword in keywords:
        if keyword not in known:
            close = difflib.get_close_matches(keyword, known, 1)
            hint = (
                f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(sorted(known))}"
            )
            raise Error(f"xgraph_golden has no keyword {keyword!r}; {hint}")
