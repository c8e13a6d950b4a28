"""What a session knows from timing its steps' alternatives. `tools.tuner` finds it out."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from xgraph.compiler.choices import Picks
from xgraph.errors import Error

DEFAULT_SECONDS = 60.0


@attrs.define
class Tuning:
    #: What the session was given, and what is left of that.
    budget: float = 0.0
    seconds: float = 0.0
    #: Spells the device and the settings that the rest was found with.
    target: str = ""
    #: By `Choice.problem`. An entry never changes, and so neither does a session's result.
    winners: dict[str, Picks] = attrs.Factory(dict)
    #: For problems that are still open: picks, their time over the default's, and the picks that
    #: differ from those in one choice. An interrupted search goes on from here.
    trials: dict[str, list[tuple[Picks, float, list[Picks]]]] = attrs.Factory(dict)

    @classmethod
    def of(cls, tune: Any) -> Tuning | None:
        """From the argument `tune=`. A pickled session passes what it has found."""
        if isinstance(tune, Tuning):
            return copy.deepcopy(tune)
        if tune is None or isinstance(tune, bool | np.bool_):
            return cls.of(DEFAULT_SECONDS) if tune else None
        if not isinstance(tune, numbers.Real) or not 0 < float(tune) < math.inf:
            raise Error(f"tune must be True, False or a positive time in seconds, not {tune!r:.40}")
        return cls(float(tune), float(tune))

    def settle(self, problems: Iterable[str]) -> None:
        """Once a program holds them, those without a winner keep the cost model's picks."""
        for problem in problems:
            self.winners.setdefault(problem, {})
            self.trials.pop(problem, None)

    def record(self) -> dict[str, Any]:
        """For a cache."""
        return {"winners": self.winners, "trials": self.trials}
