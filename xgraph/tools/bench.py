"""`bench`: times a graph, or a sweep of graphs and settings."""

from __future__ import annotations

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np

from xgraph.errors import Error
from xgraph.formats import load
from xgraph.graph import Graph
from xgraph.runtime.session import Session
from xgraph.tools.display import tracked
from xgraph.tools.inputs import all_sizes, random_inputs, starting_state
from xgraph.tools.result import DEFAULTS, Result, Setting, describe
from xgraph.tools.results import Results
from xgraph.tools.roofline import timing
from xgraph.tools.saving import PathLike

Item = TypeVar("Item")
Swept: TypeAlias = Item | Sequence[Item]
Subject: TypeAlias = Graph | PathLike | Callable[..., Graph]

_SUBJECTS: Any = Graph, str, bytes, os.PathLike, Callable
_SAMPLES, _FEWEST_SAMPLES = 40, 5
#: The parts of a case's time that go to warming up, and to timing whole calls.
_WARM_UP, _CALLS = 0.15, 0.15


def bench(
    graph: Subject | Mapping[str, Subject],
    inputs: Mapping[str, Any] | None = None,
    *,
    sizes: Mapping[str, Swept[int]] | None = None,
    device: Swept[str] = "cpu",
    threads: Swept[int | None] = None,
    isa: Swept[str | None] = None,
    precision: Swept[str] = "float32",
    cold: Swept[bool] = False,
    seconds: float = 0.5,
    progress: bool = True,
    **parameters: Any,
) -> Results:
    """Times a graph for about `seconds`, in every combination of the settings given as lists.

    `graph` may be a path, a function that builds a graph from `parameters`, or a dict of several
    by name. Without a function, `parameters` are more `sizes`: those of the dynamic dimensions
    of random inputs, and of the state that each run starts from. `cold`
    empties the caches before each run.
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
    sizes = dict(sizes or {})
    if not any(callable(x) and not isinstance(x, Graph) for x in subjects.values()):
        sizes, parameters = sizes | parameters, {}
    options = dict(zip(DEFAULTS, (device, threads, isa, precision, cold), strict=True))
    # A parameter that is a tuple is one value, such as a shape.
    builds = list(itertools.product(subjects, _combinations(parameters, list | range)))
    shapes = list(_combinations(sizes))
    setups = list({str(o): o for o in map(_applicable, _combinations(options))}.values())
    named = [key for key, usual in DEFAULTS.items() if any(s[key] != usual for s in setups)]
    cases = [(build, shape, setup) for build in builds for shape in shapes for setup in setups]
    if not cases:
        raise Error("bench: a sweep over an empty list has nothing to time")

    results, built = [], None
    for build, shape, setup in tracked(cases, "Timing", progress, thread=False):
        name, arguments = build
        labels = {**({"graph": name} if name else {}), **arguments}
        try:
            if build is not built:
                built, (current, read_seconds) = build, _graph_of(subjects[name], arguments)
            if inputs is not None and (fixed := shape.keys() - current.state_dims):
                raise Error(f"the inputs fix every size, so {min(fixed)!r} cannot be set too")
            for dim, size in all_sizes(current, shape).items():
                if inputs is None or dim in current.state_dims:
                    labels[f"sizes.{dim}" if dim in labels or dim in DEFAULTS else dim] = size
            labels |= {key: setup[key] for key in named}
            arrays = random_inputs(current, shape) if inputs is None else inputs
            results.append(
                _measure(current, arrays, shape, setup, seconds, _plain(labels), read_seconds)
            )
        except Error as error:
            where = f" of {describe(_plain(labels))}" * bool(labels)
            raise Error(f"bench{where}: {error}") from None
    return Results(results)


def _combinations(
    choices: Mapping[str, Any], swept: Any = list | tuple | range
) -> Iterator[dict[str, Any]]:
    """An array with one axis is swept too. One with more is a single value, such as weights."""
    axes = [
        choice if isinstance(choice, swept) or getattr(choice, "ndim", 0) == 1 else [choice]
        for choice in choices.values()
    ]
    for chosen in itertools.product(*axes):
        items = (item.item() if isinstance(item, np.generic) else item for item in chosen)
        yield dict(zip(choices, items, strict=True))


def _applicable(setup: dict[str, Any]) -> dict[str, Any]:
    """Other devices have no threads or instruction sets to sweep."""
    return setup if setup["device"] == "cpu" else setup | {"threads": None, "isa": None}


def _plain(labels: Mapping[str, Any]) -> dict[str, Setting]:
    """Settings as JSON holds them, and as they read in any process."""

    def plain(value: Any) -> Setting:
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if isinstance(value, np.ndarray):
            return f"{value.dtype}{list(value.shape)}"
        return str(getattr(value, "__name__", value))

    return {str(key): plain(value) for key, value in labels.items()}


def _graph_of(subject: Subject, arguments: Mapping[str, Any]) -> tuple[Graph, float]:
    """The graph, and the seconds that reading its file took."""
    if isinstance(subject, Graph):
        return subject, 0.0
    if not callable(subject):
        return _timed(lambda: load(subject))
    graph = subject(**arguments)
    if not isinstance(graph, Graph):
        raise Error(f"the function must return a Graph, not {type(graph).__name__}; call build()")
    return graph, 0.0


def _timed(action: Callable[[], Item]) -> tuple[Item, float]:
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def _measure(
    graph: Graph,
    inputs: Mapping[str, Any],
    sizes: Mapping[str, int],
    setup: Mapping[str, Any],
    seconds: float,
    settings: dict[str, Setting],
    read_seconds: float,
) -> Result:
    options = dict(setup)
    cold = bool(options.pop("cold"))
    session, open_seconds = _timed(lambda: Session(graph, **options))
    with session:
        state = starting_state(graph, sizes)
        start = {} if state is None else state.sizes
        first_run = _timed(lambda: session.run(inputs, state=state))[1]
        executable, arrays, outputs = session.prepare(inputs, state=starting_state(graph, sizes))

        def plain_calls(count: int) -> None:
            for _ in range(count):
                session(*arrays)

        def calls(count: int) -> float:
            if state is None:
                return _timed(lambda: plain_calls(count))[1]
            seconds = 0.0
            for _ in range(count):
                state.truncate({name: min(start[name], state.sizes[name]) for name in start})
                seconds += _timed(lambda: session(*arrays[: len(graph.inputs)], state=state))[1]
            return seconds

        def runs(count: int, cold: bool = cold) -> float:
            return executable.time(arrays, outputs, count, cold)

        samples = sample(runs, seconds * (1 - _CALLS))
        # In turns, so that both meet the same noise.
        overheads = sample(lambda n: calls(n) - runs(n, False), seconds * _CALLS)
        low, median, high = statistics.quantiles(samples, method="inclusive")
        measured = timing(median, executable.steps(), session.backend.roofline(), cold)
        return Result(
            **attrs.asdict(measured),
            settings=settings,
            device=session.backend.description,
            low_seconds=low,
            high_seconds=high,
            samples=len(samples),
            load_seconds=read_seconds + open_seconds,
            first_run_seconds=first_run,
            transfer_seconds=max(statistics.median(overheads), 0.0),
            arena_size=executable.arena_size,
        )


def sample(seconds_for: Callable[[int], float], budget: float) -> list[float]:
    """Seconds per run, of batches that fill the budget. `seconds_for` times a number of runs."""
    start, count = time.perf_counter(), 1
    while True:
        # By the wall clock, which also counts what `seconds_for` leaves out.
        if _timed(lambda: seconds_for(count))[1] < budget / _SAMPLES / 2:  # noqa: B023
            count *= 2
        elif time.perf_counter() - start >= budget * _WARM_UP:
            break
    samples: list[float] = []
    while len(samples) < _FEWEST_SAMPLES or time.perf_counter() - start < budget:
        samples.append(seconds_for(count) / count)
    return samples
