"""Watches one run of a flow, to learn its steps for a plan or a profile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from xgraph import _native
from xgraph.ir.dtypes import Array
from xgraph.runtime.backend import Step, Touch


@attrs.define
class _Calls:
    """The times that one `call` ran one program."""

    #: Those of each time.
    sizes: Counter[tuple[int, ...]]
    #: For each stage, in all.
    seconds: Array
    step_count: int = 0

    @property
    def middle_sizes(self) -> tuple[int, ...]:
        """They stand for all, as in a loop whose sizes grow."""
        return sorted(self.sizes.elements())[self.sizes.total() // 2]


class Rehearsal:
    def __init__(self, bound: _native.Bound) -> None:
        self._calls: dict[tuple[int, _native.Program], _Calls] = {}
        bound.observe(self._note)
        measured = (
            program.measure(max(calls.sizes)) for (_, program), calls in self._calls.items()
        )
        self.arena_size = max(sizes[1] for sizes in measured if sizes)

    def steps(self, describe: Callable[[int, Sequence[int]], list[Step]]) -> list[Step]:
        """A step that ran several times is listed once, with all its work."""
        steps = []
        for block, ((position, _), calls) in enumerate(self._calls.items()):
            own = describe(position, calls.middle_sizes)
            calls.step_count = len(own)
            steps += [_repeated(step, calls.sizes.total(), block) for step in own]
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
            self._calls[position, program] = _Calls(Counter([sizes]), seconds)
        else:
            calls.sizes[sizes] += 1
            calls.seconds = calls.seconds + seconds


def _repeated(step: Step, times: int, block: int) -> Step:
    # A block's inputs and outputs may be intermediate values of the run.
    touches = tuple(x if x.is_constant else Touch(None, x.bytes) for x in step.touches)
    return step._replace(
        kernel=step.kernel + f" ({times} times)" * (times > 1),
        flops=step.flops * times,
        bytes=step.bytes * times,
        touches=touches,
        repeats=times,
        block=block,
    )
