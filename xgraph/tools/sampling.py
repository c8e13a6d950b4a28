"""Takes timing samples, of one thing or of several in turns."""

from __future__ import annotations

import functools
import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from xgraph.tools.ratios import TRIALS, Trials

Item = TypeVar("Item")

_SAMPLES, _FEWEST_SAMPLES = 40, 5
#: The part of the time that goes to warming up.
_WARM_UP = 0.15
#: Short turns meet the same noise. Each trial aims for this many rounds of them.
_ROUNDS = 16
#: However the machine delays it, a trial has this many, or as many long ones as fit in this time.
_FEWEST_ROUNDS, _ROUNDS_SECONDS = 5, 0.05
#: A batch that takes longer than this warms its own caches.
_LONG_SECONDS = 0.05
#: Once opening a contender again has taken this long in all, the trials go on without.
_REOPENING_SECONDS = 2
#: A pause outlasts a tick of the kernel, which is when it counts other threads' time.
_PAUSE_SECONDS, _MOST_PAUSES = 0.005, 60


class Contender(Protocol):
    """Something to time, which is open to begin with."""

    def open(self) -> None: ...

    def close(self) -> None: ...

    def time(self, runs: int) -> float:
        """The seconds that this many runs take."""


def timed(action: Callable[[], Item]) -> tuple[Item, float]:
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def sample(seconds_for: Callable[[int], float], budget: float) -> list[float]:
    """Seconds per run, of batches that fill the budget. `seconds_for` times a number of runs."""
    start = time.perf_counter()
    count, _ = _batch(seconds_for, budget / _SAMPLES, budget * _WARM_UP)
    samples: list[float] = []
    while len(samples) < _FEWEST_SAMPLES or time.perf_counter() - start < budget:
        samples.append(seconds_for(count) / count)
    return samples


def _batch(seconds_for: Callable[[int], float], length: float, warm_up: float) -> tuple[int, float]:
    """Warms up, and finds a number of runs that take about `length`, and what they took."""
    start, count = time.perf_counter(), 1
    while True:
        # By the wall clock, which also counts what `seconds_for` leaves out.
        took = timed(lambda: seconds_for(count))[1]  # noqa: B023
        if length / 2 <= took < _LONG_SECONDS:  # Another process may have had the core.
            took = min(took, timed(lambda: seconds_for(count))[1])  # noqa: B023
        if took < length / 2:
            count *= 2
        elif time.perf_counter() - start >= warm_up:
            return count, took


def in_turns(
    contenders: Sequence[Contender],
    budget: float,
    *,
    settles: bool = False,
    is_brief: bool = False,
    after_trial: Callable[[], None] = lambda: None,
) -> list[Trials]:
    """Samples each contender for about `budget` seconds, in rounds whose order is random.

    Where its memory happens to lie makes a session a little faster or slower for all its life, so
    each trial opens them anew. With `settles`, a turn waits for the last one's threads to rest.
    With `is_brief`, a trial may have a single round.
    """
    length = budget * (1 - _WARM_UP) / TRIALS
    batches = [_batch(x.time, length / _ROUNDS, budget * _WARM_UP) for x in contenders]
    longest = max(took for _, took in batches)
    fewest = 1 if is_brief else min(_FEWEST_ROUNDS, math.ceil(_ROUNDS_SECONDS / longest))
    reopening = 0.0
    results: list[Trials] = [[] for _ in contenders]
    order, shuffle = list(range(len(contenders))), random.Random().shuffle
    for _ in range(TRIALS):
        if reopening < _REOPENING_SECONDS * len(contenders):
            reopening += timed(lambda: _reopen(contenders))[1]
        rounds: list[list[float]] = [[] for _ in contenders]
        deadline = time.perf_counter() + length * len(contenders)
        while len(rounds[0]) < fewest or time.perf_counter() < deadline:
            shuffle(order)
            for index in order:
                contender, (count, took) = contenders[index], batches[index]
                if settles:
                    _settle()
                if took < _LONG_SECONDS:
                    contender.time(count if settles else max(count // 4, 1))
                # Waiting is slow, so a turn that has waited takes several samples.
                for _ in range(fewest if settles else 1):
                    rounds[index].append(contender.time(count) / count)
        for result, samples in zip(results, rounds, strict=True):
            result.append(samples)
        after_trial()
    return results


def least_in_turns(run_seconds: float, contenders: int) -> float:
    """About how long a brief `in_turns` takes with no budget, if a run takes this long."""
    return (TRIALS * (1 + (run_seconds < _LONG_SECONDS)) + 2) * run_seconds * contenders


def _reopen(contenders: Sequence[Contender]) -> None:
    """In random order, so that none keeps the memory that it had."""
    shuffled = functools.partial(random.Random().sample, contenders, len(contenders))
    for contender in shuffled():
        contender.close()
    for contender in shuffled():
        contender.open()


def _settle() -> None:
    """Another library's threads spin after a call, and would take cores from the next turn."""
    for _ in range(_MOST_PAUSES):
        used = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - used < _PAUSE_SECONDS / 4:
            return
