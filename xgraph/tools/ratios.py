"""How much longer one thing takes than another, from samples that were taken in turns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from xgraph.tools import display

#: For each trial, the seconds of a run in each of its rounds.
Trials: TypeAlias = list[list[float]]

#: This many trials are run, and this many at each end are left out of their mean.
TRIALS, _TRIMMED = 12, 2
#: Student's t at 99%, for the 7 degrees of freedom that remain.
_T = 3.499
#: It widens each end of an interval, for a bias that all the trials share.
_BIAS = 0.01
#: A GPU's clock may read 0 for a short run.
_SHORTEST_SECONDS = 1e-12
#: A report lists steps until they make up this much of the change.
_EXPLAINED, _STEPS_SHOWN = 0.9, 5


def _texts(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(str, items))


@attrs.frozen
class StepChange:
    """Steps that compute the same nodes on both sides. One side may have none."""

    #: As in `PlanStep`: those of this case, or of the baseline if only that has the steps.
    nodes: tuple[str, ...] = attrs.field(converter=_texts)
    kernels: tuple[str, ...] = attrs.field(converter=_texts)
    baseline_kernels: tuple[str, ...] = attrs.field(converter=_texts)
    seconds: float
    baseline_seconds: float

    @property
    def added_seconds(self) -> float:
        return self.seconds - self.baseline_seconds


@attrs.frozen(kw_only=True)
class Ratio:
    """A case's time over that of a baseline, which ran in turns with it."""

    #: Such as "threads=1" or "onnxruntime".
    baseline: str
    ratio: float
    #: The ends of a 99% confidence interval.
    low: float
    high: float
    #: The medians. Beside another library, both are of whole calls from Python.
    seconds: float
    baseline_seconds: float
    #: The largest change first. Another library has none.
    steps: tuple[StepChange, ...] = ()

    @property
    def verdict(self) -> str:
        """Whether the case is "slower" than the baseline, "faster" or the "same"."""
        return "slower" if self.low > 1 else "faster" if self.high < 1 else "same"

    def record(self) -> dict[str, object]:
        return attrs.asdict(self) | {"verdict": self.verdict}

    def cells(self) -> list[str]:
        """What goes under `RATIO_HEADER`."""
        times = map(display.duration, (self.seconds, self.baseline_seconds))
        interval = f"{display.figure(self.low)} to {display.figure(self.high)}"
        return [self.baseline, *times, display.figure(self.ratio), interval, self.verdict]

    def explanation(self) -> str:
        """A table of the steps that changed most."""
        left = _EXPLAINED * sum(abs(step.added_seconds) for step in self.steps)
        rows = []
        for step in self.steps[:_STEPS_SHOWN]:
            if left > 0:
                change = "+-"[step.added_seconds < 0] + display.duration(abs(step.added_seconds))
                times = map(display.duration, (step.seconds, step.baseline_seconds))
                lists = step.nodes, step.kernels, step.baseline_kernels
                rows.append([change, *times, *(display.listed(x, 4, ", ") for x in lists)])
            left -= abs(step.added_seconds)
        header = ">change", ">time", ">baseline's", "nodes", "kernels", "baseline's kernels"
        return display.table(header, rows)


RATIO_HEADER = "baseline", ">time", ">baseline's", ">ratio", "99% interval", "verdict"


def ratio_of(
    trials: Trials, baseline_trials: Trials, baseline: str, steps: Sequence[StepChange] = ()
) -> Ratio:
    """The rounds of a trial share its luck, so each trial counts as one observation.

    The interval is Tukey and McLaughlin's for a trimmed mean, which a disturbed trial cannot move.
    """
    logs = [
        np.median(np.log(np.maximum(ours, _SHORTEST_SECONDS) / np.maximum(base, _SHORTEST_SECONDS)))
        for ours, base in zip(trials, baseline_trials, strict=True)
    ]
    kept = np.sort(logs)[_TRIMMED:-_TRIMMED]
    squares = np.clip(logs, kept[0], kept[-1]).var() * TRIALS
    margin = _T * math.sqrt(squares / (len(kept) * (len(kept) - 1))) + _BIAS
    return Ratio(
        baseline=baseline,
        ratio=math.exp(kept.mean()),
        low=math.exp(kept.mean() - margin),
        high=math.exp(kept.mean() + margin),
        seconds=float(np.median(np.concatenate(trials))),
        baseline_seconds=float(np.median(np.concatenate(baseline_trials))),
        steps=tuple(steps),
    )
