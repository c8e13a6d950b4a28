"""Measures the cases of a benchmark: alone, in turns with each other, or beside other libraries."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

import xgraph
from xgraph.compiler.choices import check_followed
from xgraph.graph import Graph
from xgraph.runtime.session import Session
from xgraph.system import processor_name
from xgraph.tools.inputs import starting_state
from xgraph.tools.peers import Peer, Rival
from xgraph.tools.profile import plan_of
from xgraph.tools.ratios import Ratio, ratio_of
from xgraph.tools.result import Result, Setting, describe
from xgraph.tools.roofline import timing
from xgraph.tools.sampling import in_turns, sample, timed
from xgraph.tools.step_changes import TimedPlan, step_changes

#: The part of a case's time that goes to timing whole calls.
_CALLS = 0.15
#: After each trial, the steps are timed this many times, or else for this long.
_STEP_RUNS, _STEP_SECONDS = 5, 0.01


class Case(NamedTuple):
    graph: Graph
    inputs: Mapping[str, Any]
    sizes: Mapping[str, int]
    #: A value for each of `DEFAULTS`, and for "cache".
    setup: Mapping[str, Any]
    force: Mapping[str, Any]
    settings: dict[str, Setting]
    #: What reading the graph's file took.
    read_seconds: float

    def session(self, **changes: Any) -> Session:
        options = {key: value for key, value in self.setup.items() if key != "cold"} | changes
        if not options["tune"]:  # The cache would tune it.
            options["cache"] = None
        return Session(self.graph, force=self.force or None, **options)


class Running:
    """A case with a session. As a `Contender`, it is timed without Python and without transfers."""

    def __init__(self, case: Case) -> None:
        self.case, self._cold = case, bool(case.setup["cold"])
        self._step_samples: list[list[float]] = []
        self._tune = case.setup["tune"]
        self.open()
        # Opening it again times nothing.
        self._tune = self.session.backend.tuning
        self._load_seconds, self._first_run_seconds = self._opening
        self._steps = self._executable.steps()
        check_followed(self.session.backend.forced, [c for s in self._steps for c in s.choices])

    def open(self) -> None:
        graph, inputs, sizes = self.case[:3]
        self.session, load = timed(lambda: self.case.session(tune=self._tune))
        self._state = state = starting_state(graph, sizes)
        self._start = {} if state is None else state.sizes
        self._opening = load, timed(lambda: self.session.run(inputs, state=state))[1]
        prepared = self.session.prepare(inputs, state=starting_state(graph, sizes))
        self._executable, self.inputs, self._outputs = prepared
        self.session.backend.wake()

    def close(self) -> None:
        self.session.close()
        self._outputs = []

    def time(self, runs: int) -> float:
        return self._executable.time(self.inputs, self._outputs, runs, self._cold)

    def time_calls(self, runs: int) -> float:
        """The seconds that this many calls from Python take."""
        session, state, arrays = self.session, self._state, self.inputs[: len(self.case.inputs)]

        def plain_calls() -> None:
            for _ in range(runs):
                session(*arrays)

        if state is None:
            return timed(plain_calls)[1]
        seconds = 0.0
        for _ in range(runs):
            state.truncate({name: min(n, state.sizes[name]) for name, n in self._start.items()})
            seconds += timed(lambda: session(*arrays, state=state))[1]
        return seconds

    def sample_steps(self) -> None:
        spent = 0.0
        for _ in range(_STEP_RUNS):
            seconds = self._executable.time_steps(self.inputs, self._outputs)
            # Random numbers may lead a new session through other branches.
            if len(seconds) == len(self._steps):
                self._step_samples.append(seconds)
            if (spent := spent + sum(seconds)) > _STEP_SECONDS:
                return

    def timed_plan(self) -> TimedPlan:
        samples = self._step_samples or [[0.0] * len(self._steps)]
        plan = plan_of(self.session, self._steps, self._executable.arena_size)
        return TimedPlan(self.case.graph, plan, np.median(samples, axis=0).tolist())

    def result(self, samples: Sequence[float], seconds: float, ratios: Sequence[Ratio]) -> Result:
        def overhead(runs: int) -> float:  # In turns, so that both meet the same noise.
            calls = self.time_calls(runs)
            return calls - self._executable.time(self.inputs, self._outputs, runs, False)

        case, backend = self.case, self.session.backend
        overheads = sample(overhead, seconds * _CALLS)
        low, median, high = statistics.quantiles(samples, method="inclusive")
        measured = timing(median, self._steps, backend.roofline(), self._cold)
        given = self.inputs[: len(case.inputs)]
        return Result(
            **attrs.asdict(measured, recurse=False),
            settings=case.settings,
            device=backend.description,
            low_seconds=low,
            high_seconds=high,
            samples=len(samples),
            load_seconds=case.read_seconds + self._load_seconds,
            first_run_seconds=self._first_run_seconds,
            transfer_seconds=max(statistics.median(overheads), 0.0),
            arena_size=self._executable.arena_size,
            hardware=_hardware(backend),
            version=xgraph.__version__,
            digest=case.graph.digest,
            shapes=" ".join(str(list(data.shape)) for data in given),
            ratios=tuple(ratios),
        )


def _hardware(backend: Any) -> str:
    return backend.device.info.name if hasattr(backend, "device") else processor_name()


class _Calls:
    """A case as a `Contender` that is timed as other libraries are."""

    def __init__(self, running: Running) -> None:
        self.open, self.close, self.time = running.open, running.close, running.time_calls


def measure(group: Sequence[Running], rivals: Mapping[str, Rival], seconds: float) -> list[Result]:
    """Each case after the first gets a ratio to the first, and every case one to each rival."""
    ratios = [_against(running, rivals, seconds) for running in group]
    budget = seconds * (1 - _CALLS)
    if len(group) == 1:
        return [group[0].result(sample(group[0].time, budget), seconds, ratios[0])]

    def sample_steps() -> None:
        for running in group:
            running.sample_steps()

    trials = in_turns(group, budget, after_trial=sample_steps)
    first, plan = group[0].case.settings, group[0].timed_plan()
    differ = {k: v for k, v in first.items() if any(x.case.settings.get(k) != v for x in group)}
    for running, own, found in list(zip(group, trials, ratios, strict=True))[1:]:
        steps = step_changes(running.timed_plan(), plan)
        found.insert(0, ratio_of(own, trials[0], describe(differ or first), steps))
    return [
        running.result([x for trial in own for x in trial], seconds, found)
        for running, own, found in zip(group, trials, ratios, strict=True)
    ]


def _against(running: Running, rivals: Mapping[str, Rival], seconds: float) -> list[Ratio]:
    if not rivals:
        return []
    case, peers = running.case, []
    expected = running.session.run(case.inputs)
    with contextlib.ExitStack() as stack:
        for name, rival in rivals.items():
            peers.append(peer := Peer(name, rival, case.graph, running.inputs, case.setup))
            stack.callback(peer.close)
            peer.check(expected)
        ours, *theirs = in_turns([_Calls(running), *peers], seconds, settles=True)
    running.session.backend.wake()
    return [ratio_of(ours, trials, name) for name, trials in zip(rivals, theirs, strict=True)]
