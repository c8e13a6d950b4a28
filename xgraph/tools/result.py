"""The figures of one benchmark case."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from xgraph.tools import display
from xgraph.tools.ratios import Ratio, StepChange
from xgraph.tools.roofline import Timing

Setting: TypeAlias = str | int | float | None

#: The options that `bench` sweeps. They are among a run's settings only if it changes them.
DEFAULTS = {
    "device": "cpu",
    "threads": None,
    "isa": None,
    "precision": "float32",
    "cold": False,
    "optimize": True,
    "tune": False,
}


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
    #: The processor or the GPU, xgraph's version, the graph's digest and the shapes of its inputs.
    #: They are empty if a saved run lacks them.
    hardware: str = ""
    version: str = ""
    digest: str = ""
    shapes: str = ""
    #: To the first case of its `versus`, and then to each of `against`.
    ratios: tuple[Ratio, ...] = ()

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a part of the median."""
        return self._per_second(self.high_seconds - self.low_seconds) / 2

    def record(self) -> dict[str, object]:
        ratios = [ratio.record() for ratio in self.ratios]
        return super().record() | {"spread": self.spread, "ratios": ratios}


def from_record(record: Mapping[str, Any]) -> Result:
    fields = _fields(Result, record)
    fields["settings"] = dict(fields["settings"])
    if not all(isinstance(value, Setting) for value in fields["settings"].values()):
        raise ValueError("a setting is neither a number nor text")
    fields["ratios"] = tuple(map(_ratio, fields.get("ratios", ())))
    return Result(**fields)


def _ratio(record: Mapping[str, Any]) -> Ratio:
    fields = _fields(Ratio, record)
    fields["steps"] = tuple(StepChange(**_fields(StepChange, step)) for step in record["steps"])
    return Ratio(**fields)


def _fields(kind: Any, record: Mapping[str, Any]) -> dict[str, Any]:
    """A class's fields, whose numbers and texts are checked. One with a default may be absent."""
    fields = {}
    for field in attrs.fields(kind):
        if field.name in record or field.default is attrs.NOTHING:
            value = fields[field.name] = record[field.name]
            is_number = isinstance(value, int | float) and math.isfinite(value) and value >= 0
            checks = {"int": is_number, "float": is_number, "str": isinstance(value, str)}
            if not checks.get(field.type, True):
                raise ValueError(f"{field.name} is {value!r:.40}")
    return fields
