"""`bench`: times a graph, or a sweep of graphs and settings."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from xgraph.compiler.choices import KINDS
from xgraph.errors import Error
from xgraph.formats import load
from xgraph.graph import Graph
from xgraph.runtime.forcing import parse_forced
from xgraph.runtime.session import Session
from xgraph.tools import peers, sweeps
from xgraph.tools.display import tracked
from xgraph.tools.inputs import all_sizes, random_inputs, starting_state
from xgraph.tools.measuring import Case, Running, measure
from xgraph.tools.peers import Rival
from xgraph.tools.result import DEFAULTS, Result, describe
from xgraph.tools.results import Results
from xgraph.tools.sampling import timed
from xgraph.tools.saving import PathLike
from xgraph.tools.sweeps import Point, RandomSizes

Item = TypeVar("Item")
Swept: TypeAlias = Item | Sequence[Item]
Subject: TypeAlias = Graph | PathLike | Callable[..., Graph]

_SUBJECTS: Any = Graph, str, bytes, os.PathLike, Callable


def bench(
    graph: Subject | Mapping[str, Subject],
    inputs: Mapping[str, Any] | None = None,
    *,
    sizes: Mapping[str, Swept[int] | RandomSizes] | None = None,
    device: Swept[str] = "cpu",
    threads: Swept[int | None] = None,
    isa: Swept[str | None] = None,
    precision: Swept[str] = "float32",
    cold: Swept[bool] = False,
    optimize: Swept[bool] = True,
    force: Mapping[str, Swept[str | int]] | None = None,
    tune: Swept[bool | float] = False,
    tuning_cache: PathLike | None = None,
    versus: Swept[str] = (),
    against: Swept[Rival] | Mapping[str, Rival] = (),
    seconds: float = 0.5,
    progress: bool = True,
    **parameters: Any,
) -> Results:
    """Times a graph for about `seconds`, in every combination of the settings given as lists.

    `graph` may also be a path, a function that builds a graph, or a dict of those by name. Other
    keywords go to that function if it takes them, and otherwise count as `sizes`.

    - `sizes` sets the dynamic dimensions of the random inputs and of the state.
    - `cold` empties the processor's caches before each run.
    - `force` and `tune` are as for `Session`. In `force`, "all" sweeps every alternative. Tuned
      cases use `tuning_cache` as their `cache`.
    - `versus` names a setting. Cases that differ only in it are timed in turns, and each gets the
      ratio of its time to the first one's.
    - `against` adds a ratio to "onnxruntime", "openvino" or a callable that takes the inputs.
    """
    if not 0 < seconds < math.inf:
        raise Error(f"bench: seconds must be positive and finite, not {seconds}")
    subjects = dict(graph) if isinstance(graph, Mapping) else {"": graph}
    for subject in subjects.values():
        if isinstance(subject, Session) or not isinstance(subject, _SUBJECTS):
            raise Error(
                "bench takes a Graph, a path, a function that builds a graph, or a dict of those,"
                f" not a {type(subject).__name__}"
            )
    if not isinstance(force, Mapping | None):
        raise Error(f"bench: force must be a dict such as {{'tile': 'all'}}, not {force!r:.60}")
    sizes, rivals = dict(sizes or {}), peers.by_name(against)
    for name in list(parameters):
        if not any(_takes(subject, name) for subject in subjects.values()):
            sizes[name] = parameters.pop(name)
    setup = device, threads, isa, precision, cold, optimize, tune
    options = dict(zip(DEFAULTS, setup, strict=True)) | {"cache": tuning_cache}
    points = sweeps.points(subjects, parameters, sizes, options, force or {})
    if not points:
        raise Error("bench: a sweep over an empty list has nothing to time")
    if tuning_cache is not None and not any(point.setup["tune"] for point in points):
        raise Error("bench: tuning_cache needs tune=")
    compared = list(map(str, versus if isinstance(versus, list | tuple) else [versus]))
    _check_compared(points, compared)
    if rivals and any(point.setup["cold"] for point in points):
        raise Error("bench: against= times warm calls, so it cannot be used with cold")

    sweep, results = _Sweep(subjects, inputs, points, rivals, seconds), list[Result]()
    for alike in tracked(sweeps.grouped(points, compared), "Timing", progress, thread=False):
        sweep.keep_graphs_of(alike)
        expanded = [each for point in alike for each in sweep.expanded(point)]
        for group in sweeps.grouped(expanded, compared):
            results += sweep.measured(group)
    return Results(results)


def _takes(subject: Subject, keyword: str) -> bool:
    if isinstance(subject, Graph) or not callable(subject):
        return False
    if hasattr(subject, "__wrapped__"):  # A decorator may take keywords of its own.
        return True
    parameters = inspect.signature(subject).parameters
    return keyword in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def _check_compared(points: Sequence[Point], compared: Sequence[str]) -> None:
    settings = [point.identity() for point in points]
    swept = dict.fromkeys(key for each in settings for key, _ in each - settings[0])
    swept |= dict.fromkeys(key for key, name in points[0].force.items() if name == "all")
    for name in compared:
        if name not in swept:
            known = ", ".join(sorted(swept)) or "none"
            raise Error(f"bench: versus takes a setting that is swept ({known}), not {name!r:.60}")


class _Sweep:
    """Makes a case of each point, and builds each graph only when its turn comes."""

    def __init__(
        self,
        subjects: Mapping[str, Subject],
        inputs: Mapping[str, Any] | None,
        points: Sequence[Point],
        rivals: Mapping[str, Rival],
        seconds: float,
    ) -> None:
        self._subjects, self._inputs, self._rivals = subjects, inputs, rivals
        self._seconds = seconds
        self._shown = [
            k for k, usual in DEFAULTS.items() if any(p.setup[k] != usual for p in points)
        ]
        self._graphs: dict[Hashable, tuple[Graph, float]] = {}

    def keep_graphs_of(self, points: Sequence[Point]) -> None:
        wanted = set(map(_build_key, points))
        self._graphs = {key: built for key, built in self._graphs.items() if key in wanted}

    def expanded(self, point: Point) -> list[Point]:
        """With each alternative in place of "all". An algorithm decides which tiles there are."""
        if "all" not in point.force.values():
            return [point]
        case = self._case(point)
        with _about(case.settings):
            entries = [x for x in parse_forced(case.graph, point.force) if x.name == "all"]
            entry = min(entries, key=lambda x: KINDS.index(x.kind))
            known = {key: name for key, name in point.force.items() if name != "all"}
            with case._replace(force=known).session(tune=False) as session:
                state = starting_state(case.graph, case.sizes)
                steps = session.prepare(case.inputs, state=state)[0].steps()
            names = entry.offered(choice for step in steps for choice in step.choices)
            # Beside another choice, such as an algorithm that has no tiles, this one is dropped.
            if not names and len(point.force) == 1:
                raise Error(f"force: no step offers {entry.key}; see the plan")
        forces = [{**point.force, entry.key: name} for name in names]
        without = {key: name for key, name in point.force.items() if key != entry.key}
        return [x for f in forces or [without] for x in self.expanded(point._replace(force=f))]

    def measured(self, points: Sequence[Point]) -> list[Result]:
        group = []
        with contextlib.ExitStack() as stack:
            for case in map(self._case, points):
                with _about(case.settings):
                    if self._rivals and case.graph.states:
                        raise Error("against= cannot pass state on; use graph.without_state()")
                    group.append(running := Running(case))
                stack.callback(running.close)
            with _about(group[0].case.settings):
                return measure(group, self._rivals, self._seconds)

    def _case(self, point: Point) -> Case:
        labels = {**({"graph": point.name} if point.name else {}), **point.arguments}
        with _about(labels):
            if (key := _build_key(point)) not in self._graphs:
                self._graphs[key] = _graph_of(self._subjects[point.name], point.arguments)
            (graph, read_seconds), inputs = self._graphs[key], self._inputs
            if inputs is not None and (fixed := point.sizes.keys() - graph.state_dims):
                raise Error(f"the inputs fix every size, so {min(fixed)!r} cannot be set too")
            for dim, size in all_sizes(graph, point.sizes).items():
                if inputs is None or dim in graph.state_dims:
                    labels[f"sizes.{dim}" if dim in labels or dim in DEFAULTS else dim] = size
            labels |= {key: point.setup[key] for key in self._shown}
            labels |= {f"force.{k}" if k in labels else k: x for k, x in point.force.items()}
            arrays = random_inputs(graph, point.sizes) if inputs is None else inputs
        settings = sweeps.plain(labels)
        return Case(graph, arrays, point.sizes, point.setup, point.force, settings, read_seconds)


@contextlib.contextmanager
def _about(labels: Mapping[str, Any]) -> Iterator[None]:
    """Says which case an error belongs to."""
    try:
        yield
    except Error as error:
        where = f" of {describe(sweeps.plain(labels))}" * bool(labels)
        raise Error(f"bench{where}: {error}") from error.__cause__


def _build_key(point: Point) -> Hashable:
    return point._replace(sizes={}, setup={}, force={}).identity()


def _graph_of(subject: Subject, arguments: Mapping[str, Any]) -> tuple[Graph, float]:
    """The graph, and the seconds that reading its file took."""
    if isinstance(subject, Graph):
        return subject, 0.0
    if not callable(subject):
        return timed(lambda: load(subject))
    try:
        graph = subject(**arguments)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # From inside the function.
            raise
        raise Error(f"the function cannot be called with these keywords: {error}") from None
    if not isinstance(graph, Graph):
        raise Error(f"the function must return a Graph, not {type(graph).__name__}; call build()")
    return graph, 0.0
