"""The figures of one benchmark case."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from xgraph.tools import display
from xgraph.tools.roofline import Timing

Setting: TypeAlias = str | int | float | None

#: The options that `bench` sweeps. They are among a run's settings only if it changes them.
DEFAULTS = {"device": "cpu", "threads": None, "isa": None, "precision": "float32", "cold": False}


def describe(settings: Mapping[str, Setting]) -> str:
    return display.printable(", ".join(f"{key}={value}" for key, value in settings.items()))


@attrs.frozen(kw_only=True)
class Result(Timing):
    """One case. `seconds` is one run in the steady state, without Python and without transfers."""

    #: The parameters, sizes and options that make this case what it is.
    settings: dict[str, Setting]
    device: str
    #: The first and third quartiles of the samples, each of which is the mean of a batch of runs.
    low_seconds: float
    high_seconds: float
    samples: int
    #: Reading the file, if there is one, and creating the session.
    load_seconds: float
    #: The first call. With dynamic dimensions, this plans and packs.
    first_run_seconds: float
    #: What a call from Python adds to `seconds`: checks, new outputs, copies to and from a GPU.
    transfer_seconds: float
    arena_size: int

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a part of the median."""
        return self._per_second(self.high_seconds - self.low_seconds) / 2

    def record(self) -> dict[str, object]:
        return super().record() | {"spread": self.spread}


def from_record(record: Mapping[str, Any]) -> Result:
    fields = {name: record[name] for name in attrs.fields_dict(Result)}
    settings, device = dict(fields.pop("settings")), str(fields.pop("device"))
    if not all(isinstance(value, Setting) for value in settings.values()):
        raise ValueError("a setting is neither a number nor text")
    for name, number in fields.items():
        if not (isinstance(number, int | float) and math.isfinite(number) and number >= 0):
            raise ValueError(f"{name} is {number!r:.40}")
    return Result(settings=settings, device=device, **fields)
