"""Watches one run of a flow, to learn its steps for a plan or a profile."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from xgraph import _native
from xgraph.ir.dtypes import Array
from xgraph.runtime.backend import Step


@attrs.define
class _Calls:
    """The times that one `call` ran one program."""

    #: Those of the last time.
    sizes: tuple[int, ...]
    #: For each stage, in all.
    seconds: Array
    count: int = 1
    step_count: int = 0


class Rehearsal:
    def __init__(self, bound: _native.Bound) -> None:
        self._calls: dict[tuple[int, _native.Program], _Calls] = {}
        bound.observe(self._note)
        measured = (program.measure(calls.sizes) for (_, program), calls in self._calls.items())
        self.arena_size = max(sizes[1] for sizes in measured if sizes)

    def steps(self, describe: Callable[[int, Sequence[int]], list[Step]]) -> list[Step]:
        """A step that ran several times is listed once, with all its work."""
        steps = []
        for (position, _), calls in self._calls.items():
            times, own = calls.count, describe(position, calls.sizes)
            calls.step_count = len(own)
            for step in own:
                kernel = step.kernel + f" ({times} times)" * (times > 1)
                steps.append(
                    step._replace(kernel=kernel, flops=step.flops * times, bytes=step.bytes * times)
                )
        return steps

    def seconds_in(self, other: Rehearsal) -> list[float]:
        """What each of `steps` took in another run. Random numbers may have led it elsewhere."""
        seconds: list[float] = []
        for key, calls in self._calls.items():
            seconds += other._calls.get(key, calls).seconds[: calls.step_count].tolist()
        return seconds

    def _note(
        self, position: int, program: _native.Program, sizes: tuple[int, ...], stages: bytes
    ) -> None:
        seconds = np.frombuffer(stages)
        if (calls := self._calls.get((position, program))) is None:
            self._calls[position, program] = _Calls(sizes, seconds)
        else:
            calls.sizes, calls.seconds, calls.count = (
                sizes,
                calls.seconds + seconds,
                calls.count + 1,
            )
