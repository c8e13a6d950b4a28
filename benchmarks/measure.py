"""Times several engines on one workload, taking turns so that they share the machine's noise."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np

from benchmarks import worker
from benchmarks.catalog import Arrays
from benchmarks.engines import Engine, Settings, XGraph
from benchmarks.remote import RemoteWorker, WorkerError

Item = TypeVar("Item")


@dataclass(frozen=True)
class Workload:
    """One computation, in the file of each engine that can run it."""

    name: str
    files: Mapping[type[Engine], Path]
    samples: Sequence[Arrays]
    expected: Sequence[np.ndarray] = ()  # By default, the first engine's results.
    # Beyond this relative error an engine has computed something else, and its time is void.
    tolerance: float = 1e-4
    # Whether the arrays are channels-last images, which channels-first engines get transposed.
    images: bool = False


@dataclass
class Measurement:
    """One engine's figures. After a failure they are incomplete."""

    seconds: list[float] = field(default_factory=list)
    # Loading, and then each of the first calls, where those are left out of `seconds`.
    opening_seconds: list[float] = field(default_factory=list)
    statistic: Literal["median", "mean"] = "median"
    # An engine that lacks the precision or the cap is shown, but left out of the ratio.
    comparable: bool = True
    error: float | None = None
    peak_bytes: int = 0
    import_bytes: int = 0
    failure: str | None = None

    @property
    def time(self) -> float | None:
        return None if self.failure else getattr(statistics, self.statistic)(self.seconds)

    def note_error(self, error: float, tolerance: float) -> None:
        self.error = error
        if not error <= tolerance:  # Negated to catch NaN too.
            self.failure = f"wrong result: relative error {error:.1e} exceeds {tolerance:g}"

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self.failure = str(error)


@dataclass
class Comparison:
    """One row of the results."""

    name: str
    threads: int
    by_engine: dict[str, Measurement]

    @property
    def speedup(self) -> float | None:
        """The fastest comparable peer's time over xgraph's."""
        times = {n: m.time for n, m in self.by_engine.items() if m.time and m.comparable}
        ours = times.pop(XGraph.name, None)
        return min(times.values()) / ours if ours and times else None


class Bench:
    """Keeps a worker for each engine until it is closed."""

    def __init__(self, engines: Sequence[type[Engine]], rounds: int, turn_seconds: float) -> None:
        self._engines, self._rounds, self._turn_seconds = engines, rounds, turn_seconds
        self._workers: dict[type[Engine], RemoteWorker] = {}
        self._expected: Sequence[np.ndarray] = ()

    def compare(self, workload: Workload, settings: Settings) -> Comparison:
        comparison = self.load(workload, settings)
        self.time(comparison)
        return comparison

    def load(self, workload: Workload, settings: Settings) -> Comparison:
        """Has each engine load the workload, and checks its result."""
        engines = [engine for engine in self._engines if engine in workload.files]
        self._expected = workload.expected
        results = {engine.name: self._load(engine, workload, settings) for engine in engines}
        return Comparison(workload.name, settings.threads, results)

    def time(self, comparison: Comparison, before_turn: Callable[[], None] = lambda: None) -> None:
        """Adds the times to the comparison that `load` returned last."""
        engines = [engine for engine in self._engines if engine.name in comparison.by_engine]
        for engine in turns(engines, self._rounds):
            if not (result := comparison.by_engine[engine.name]).failure:
                before_turn()
                with result.noting_failure():
                    remote = self._workers[engine]
                    result.seconds += remote.call(worker.take_turn, self._turn_seconds)
                    result.peak_bytes = remote.call(worker.peak_bytes)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def _load(self, engine: type[Engine], workload: Workload, settings: Settings) -> Measurement:
        samples, expected = workload.samples, self._expected
        if workload.images and engine.channels_first:
            samples = [{name: channels_first(a) for name, a in s.items()} for s in samples]
            expected = [channels_first(array) for array in expected]
        result = Measurement(comparable=engine.honours(settings))
        with result.noting_failure():
            if engine not in self._workers or not self._workers[engine].alive:
                self._workers[engine] = RemoteWorker(engine, settings.isa)
            remote = self._workers[engine]
            result.import_bytes = remote.import_bytes
            outputs = remote.call(worker.load, engine, workload.files[engine], samples, settings)
            if not expected:
                expected = self._expected = outputs
            result.note_error(relative_error(outputs, expected), workload.tolerance)
        return result


# Runs in a worker, and returns the seconds that it measured and the result that it computed.
Probe = Callable[[], tuple[float, np.ndarray]]


def compare_first_runs(
    name: str, probes: Mapping[type[Engine], Probe], expected: np.ndarray, threads: int, rounds: int
) -> Comparison:
    """Runs each probe in a new process every round, for work that happens only once."""
    results = {engine.name: Measurement() for engine in probes}
    for engine in turns(list(probes), rounds):
        if not (result := results[engine.name]).failure:
            with result.noting_failure(), closing(RemoteWorker(engine)) as remote:
                seconds, output = remote.call(probes[engine])
                result.seconds.append(seconds)
                result.note_error(relative_error([output], [expected]), Workload.tolerance)
    return Comparison(name, threads, results)


def outputs_of(engine: type[Engine], path: Path, samples: Sequence[Arrays]) -> list[np.ndarray]:
    """The engine's results at its default precision, for others to be judged by."""
    with closing(RemoteWorker(engine)) as remote:
        return remote.call(worker.load, engine, path, samples, Settings())


def channels_first(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(array, -1, 1))


def relative_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    # Engines differ in whether they keep axes of size one.
    ours, theirs = (np.stack(arrays).squeeze().astype(np.float64) for arrays in (actual, expected))
    if ours.shape != theirs.shape:
        return float("inf")
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))


def turns(items: list[Item], rounds: int) -> Iterator[Item]:
    """Every item once a round, with another going first each time."""
    for first in range(rounds):
        yield from (items[(first + step) % len(items)] for step in range(len(items)))
