"""Times the alternatives of a program's steps, and picks those that make the program faster.

Each trial compiles the program once, with one untried alternative for each of the most costly
problems, and times its steps in turns with the default's. Trials run on made-up inputs and apart
from the session, so they touch nothing of the caller's.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xgraph.compiler.choices import Choice, Picks
from xgraph.compiler.guards import elsewhere_in_class
from xgraph.custom.op import definition
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir import dims
from xgraph.ir.in_place import DONATED
from xgraph.runtime.backend import Data, Executable, Step
from xgraph.runtime.programs import ProgramBackend
from xgraph.runtime.tuning import Tuning
from xgraph.tools import display
from xgraph.tools.inputs import drawn_inputs
from xgraph.tools.ratios import ratio_of
from xgraph.tools.sampling import in_turns, least_in_turns, timed
from xgraph.value import Value

#: An alternative wins if its steps take at most this part of the default's time.
_WINNING_RATIO = 0.97
#: An interval that ends below this shows a gain, since each is widened by as much.
_CONFIRMED_RATIO = 1.01
#: A trial varies the most costly open problems, until they take this part of the time of them all.
_SHARE_OF_TRIAL = 0.8
#: A problem with less of the program's time than this is left as it is.
_LEAST_SHARE = 0.002
#: A trial times steps for this part of the budget, but for no longer than this.
_TRIAL_SHARE, _TRIAL_SECONDS = 0.02, 0.2
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25
#: The winners are timed this many times as long.
_LONGER = 3
#: A GPU's clock may read 0 for a short step.
_SHORTEST_SECONDS = 1e-9
#: A program whose inputs, outputs and arena need more is not timed.
_MOST_BYTES = 1 << 30


def tune(backend: ProgramBackend, graph: Graph, sizes: Mapping[str, int]) -> None:
    """Adds to the back end's winners, for the program of a graph or a block that takes these sizes.

    If more programs may follow, it leaves them half of the budget.
    """
    tuning, start = backend.tuning, time.perf_counter()
    assert tuning
    # A user's kernel may have effects, or rely on what its inputs hold.
    if any(definition(node.op) for node in graph.nodes):
        return
    is_last = not (sizes or backend.flow)
    seconds = tuning.seconds / (1 if is_last else 2)
    try:
        with (
            contextlib.closing(backend.apart()) as apart,
            display.progress("Tuning", seconds) as show,
            contextlib.suppress(Error, MemoryError),  # Made-up inputs need not suit the program.
        ):
            search = _Search(apart, graph, sizes, tuning, start + seconds)
            tuning.winners |= search.winners(lambda: show(time.perf_counter() - start))
    finally:
        tuning.seconds -= time.perf_counter() - start
    if is_last:  # A pickled copy need not look for work.
        tuning.seconds = 0


class _Run(NamedTuple):
    """A program with its arrays. It is a `Contender` that stays open."""

    executable: Executable
    inputs: list[Data]
    outputs: list[Data]

    def open(self) -> None: ...

    def close(self) -> None: ...

    def time(self, runs: int) -> float:
        return self.executable.time(self.inputs, self.outputs, runs, False)

    def time_steps(self) -> list[float]:
        return self.executable.time_steps(self.inputs, self.outputs)


class _Candidate(NamedTuple):
    steps: list[Step]
    #: By probe: the default's run and its own, for those of the probes that it takes.
    pairs: list[tuple[_Run, _Run]]


class _Search:
    def __init__(
        self,
        backend: ProgramBackend,
        graph: Graph,
        sizes: Mapping[str, int],
        tuning: Tuning,
        deadline: float,
    ) -> None:
        self._backend, self._graph, self._sizes = backend, graph, sizes
        self._tuning, self._deadline = tuning, deadline
        self._trial_seconds = min(_TRIAL_SHARE * (deadline - time.perf_counter()), _TRIAL_SECONDS)
        #: What the last of each took, which stands for the next.
        self._compile_seconds = self._last_trial_seconds = 0.0
        self._default, self._steps = self._attempt({})
        #: For each open problem, the positions of the default's steps that have it.
        self._places: dict[str, list[int]] = {}
        for position, step in enumerate(self._steps):
            for problem in dict.fromkeys(choice.problem for choice in step.choices):
                if problem and problem not in tuning.winners:
                    self._places.setdefault(problem, []).append(position)
        #: The sizes at which programs are timed, and the default's run there.
        self._probes: list[tuple[Mapping[str, int], _Run]] = []
        #: What one run at each of them takes in all.
        self._run_seconds = 0.0

    def winners(self, show_progress: Callable[[], None]) -> dict[str, Picks]:
        if not self._places:
            return {}
        self._add_probe(self._sizes)
        if not self._has_time():
            return {}
        # A winner will serve its whole class of sizes, so a second size has a say.
        names = dims.names_in(*(dim for node in self._nodes(self._places) for dim in node.dims))
        with contextlib.suppress(Error, MemoryError):
            other = {x: elsewhere_in_class(n) if x in names else n for x, n in self._sizes.items()}
            if other != self._sizes:
                self._add_probe(other)
        costs, trials = self._costs(), self._tuning.trials
        for problem in costs:
            trials.setdefault(problem, [({}, 1.0, _neighbours(problem, self._steps))])
        while self._has_time() and (picks := self._next_trial(costs)):
            show_progress()
            self._last_trial_seconds = timed(functools.partial(self._try, picks))[1]
        best = {problem: min(trials[problem], key=lambda trial: trial[1]) for problem in costs}
        return self._confirmed({x: y[0] for x, y in best.items() if y[1] <= _WINNING_RATIO})

    def _attempt(self, picks: Mapping[str, Picks]) -> tuple[Callable[..., Executable], list[Step]]:
        winners = {**self._tuning.winners, **picks}
        made, self._compile_seconds = timed(
            lambda: self._backend.attempt(self._graph, self._sizes, winners)
        )
        return made

    def _add_probe(self, sizes: Mapping[str, int]) -> None:
        executable = self._default(sizes)
        run = _Run(executable, *_ports(self._backend, self._graph, sizes, executable))
        seconds = timed(lambda: executable.run(run.inputs, run.outputs))[1]
        # A first run also sets things up, and a driver may compile only then.
        if time.perf_counter() + 2 * seconds < self._deadline:
            seconds = timed(run.time_steps)[1]
        self._probes.append((sizes, run))
        self._run_seconds += seconds

    def _has_time(self) -> bool:
        """For one more trial, and then for confirming the winners."""
        timing = max(2 * (_FEWEST_ROUNDS + 1) * self._run_seconds, self._trial_seconds)
        trial = max(self._compile_seconds + timing, self._last_trial_seconds)
        in_steps = max(timing, _LONGER * self._trial_seconds)
        in_whole = least_in_turns(self._run_seconds, 2)
        confirming = in_steps + max(in_whole, 2 * _LONGER * self._trial_seconds)
        return time.perf_counter() + trial + self._compile_seconds + confirming < self._deadline

    def _costs(self) -> dict[str, float]:
        """The seconds of the problems that matter, from the most costly."""
        self._backend.wake()
        seconds = np.median([self._probes[0][1].time_steps() for _ in range(_FEWEST_ROUNDS)], 0)
        costs = Counter({problem: seconds[at].sum() for problem, at in self._places.items()})
        return {x: cost for x, cost in costs.most_common() if cost > _LEAST_SHARE * seconds.sum()}

    def _next_trial(self, costs: Mapping[str, float]) -> dict[str, Picks]:
        untried = {x: picks for x in costs if (picks := _untried(self._tuning.trials[x]))}
        wanted = _SHARE_OF_TRIAL * sum(costs[problem] for problem in untried)
        chosen, varied = {}, set[int]()
        for problem, picks in untried.items():
            # Two changes in one step could not be told apart.
            if wanted > 0 and varied.isdisjoint(self._places[problem]):
                chosen[problem] = picks
                varied.update(self._places[problem])
                wanted -= costs[problem]
        return chosen

    def _try(self, picks: Mapping[str, Picks]) -> None:
        try:
            candidate = self._candidate(picks)
            steps, ratios = candidate.steps, self._ratios(candidate, picks)
        except (Error, MemoryError):  # It is past a limit of the device.
            steps, ratios = [], dict.fromkeys(picks, math.inf)
        for problem, ratio in ratios.items():
            trial = picks[problem], ratio, _neighbours(problem, steps, picks[problem])
            self._tuning.trials[problem].append(trial)

    def _candidate(self, picks: Mapping[str, Picks]) -> _Candidate:
        executable_for, steps = self._attempt(picks)
        pairs = []
        for sizes, default in self._probes:
            try:
                pairs.append((default, default._replace(executable=executable_for(sizes))))
            except Error:
                if not pairs:
                    raise
        self._backend.wake()
        return _Candidate(steps, pairs)

    def _nodes(self, problems: Iterable[str]) -> set[Value]:
        places = (position for problem in problems for position in self._places[problem])
        return {node for position in places for node in self._steps[position].nodes}

    def _ratios(
        self, candidate: _Candidate, problems: Iterable[str], length: int = 1
    ) -> dict[str, float]:
        """For each problem, its steps' time over the default's: the probes' geometric mean."""
        rounds = self._trial_seconds / 2 / max(self._run_seconds, _SHORTEST_SECONDS)
        count = int(max(min(rounds, _MOST_ROUNDS) * length, _FEWEST_ROUNDS))
        samples = [_steps_in_turns(pair, count) for pair in candidate.pairs]
        ratios = {}
        for problem in problems:
            old, new = _same_work(self._steps, candidate.steps, self._nodes([problem]))
            logs = [
                np.median(_log_of_sums(ours[:, new]) - _log_of_sums(default[:, old]))
                for default, ours in samples
            ]
            ratios[problem] = math.exp(np.mean(logs))
        return ratios

    def _confirmed(self, picks: dict[str, Picks]) -> dict[str, Picks]:
        """The least of several noisy times is too low, so winners must win again: each in its own
        steps, and then all together in the whole program.
        """
        if not picks:
            return {}
        candidate = self._candidate(picks)
        ratios = self._ratios(candidate, picks, _LONGER)
        kept = {x: picks[x] for x, ratio in ratios.items() if ratio <= (1 + _WINNING_RATIO) / 2}
        if not kept:
            return {}
        if kept != picks:
            del candidate  # It holds a copy of the weights.
            candidate = self._candidate(kept)
        return kept if self._is_faster(candidate) else {}

    def _is_faster(self, candidate: _Candidate) -> bool:
        """If noise leaves a gain in doubt, it times the whole program once more, for longer."""
        for length in _LONGER, _LONGER**2:
            start, seconds = time.perf_counter(), length * self._trial_seconds
            seconds /= len(candidate.pairs)
            samples = (in_turns(pair, seconds, is_brief=True) for pair in candidate.pairs)
            own, *others = (ratio_of(ours, default, "default") for default, ours in samples)
            if own.high < _CONFIRMED_RATIO and all(x.ratio < _CONFIRMED_RATIO for x in others):
                return True
            now = time.perf_counter()
            if own.ratio >= 1 or now + _LONGER * (now - start) > self._deadline:
                break
        return False


def _untried(trials: Sequence[tuple[Picks, float, list[Picks]]]) -> Picks | None:
    """A neighbour of the fastest picks so far, or first another way to make their last choice."""
    tried = [picks for picks, _, _ in trials]
    best, _, neighbours = min(trials, key=lambda trial: trial[1])
    siblings = [x for _, _, others in trials for x in others if x.keys() == best.keys()]
    return next((picks for picks in (*siblings, *neighbours) if picks not in tried), None)


def _neighbours(problem: str, steps: Sequence[Step], picks: Picks | None = None) -> list[Picks]:
    """The picks that keep these, and differ from the steps in one more choice."""
    picks = picks or {}
    choices: Iterator[Choice] = (x for step in steps for x in step.choices if x.problem == problem)
    changes = dict.fromkeys((x.kind, name) for x in choices for name in x.rivals)
    return [{**picks, kind: name} for kind, name in changes if kind not in picks]


def _same_work(old: list[Step], new: list[Step], nodes: set[Value]) -> list[list[int]]:
    """The fewest steps of each plan that compute the same nodes, these among them.

    An alternative may join steps, or part them.
    """
    plans = old, new
    found = [[i for i, x in enumerate(steps) if nodes.intersection(x.nodes)] for steps in plans]
    more = {x for steps, at in zip(plans, found, strict=True) for i in at for x in steps[i].nodes}
    return found if more <= nodes else _same_work(old, new, nodes | more)


def _steps_in_turns(pair: tuple[_Run, _Run], count: int) -> tuple[Any, Any]:
    """For each of the two, the seconds as [round, step]. A first round warms up."""
    rounds = [[run.time_steps() for run in pair] for _ in range(1 + count)]
    default, ours = map(np.array, zip(*rounds[1:], strict=True))
    return default, ours


def _log_of_sums(seconds: Any) -> Any:
    return np.log(np.maximum(seconds.sum(1), _SHORTEST_SECONDS))


def _ports(
    backend: ProgramBackend, graph: Graph, sizes: Mapping[str, int], executable: Executable
) -> tuple[list[Data], list[Data]]:
    """Inputs and outputs. What a program updates in place is both, and starts as zeros."""
    size_of = dims.evaluator(sizes)
    shapes = {x.value: tuple(map(size_of, x.value.dims)) for x in (*graph.inputs, *graph.outputs)}
    needed = sum(math.prod(shape) * value.dtype.itemsize for value, shape in shapes.items())
    if needed + executable.arena_size > _MOST_BYTES:
        raise MemoryError
    donated = {node.inputs[0]: node.attrs["output"] for node in graph.nodes if node.op is DONATED}
    arrays = drawn_inputs(graph, sizes).values()
    inputs: dict[Value, Data] = {x.value: y for x, y in zip(graph.inputs, arrays, strict=True)}
    outputs = backend.new_outputs(graph, executable, ())
    for value, position in donated.items():
        inputs[value] = outputs[position] = backend.placed(np.zeros(shapes[value], value.dtype))
    return list(inputs.values()), outputs
