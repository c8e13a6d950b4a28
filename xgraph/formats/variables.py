"""Makes states of the variables in other formats, which need not start as zeros."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from xgraph.builder import Builder
from xgraph.formats.foreign import relabelled
from xgraph.ops.shape import BROADCAST
from xgraph.value import Value


class Variables:
    def __init__(self, builder: Builder, input_names: list[str]) -> None:
        self._builder, self._taken = builder, set(input_names)
        self._states: dict[object, Value] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._states

    def declare(self, key: object, name: str, initial: Value) -> Value:
        """The variable's value before a run. `initial` depends on no input."""
        state = self._builder.state(
            self._unused(name), initial.dims, initial.dtype, quant=initial.quant
        )
        self._states[key] = state
        data = (initial.inputs[0] if initial.op is BROADCAST else initial).data
        if data is not None and not np.frombuffer(data.tobytes(), np.uint8).any():
            return state
        # A state starts as zeros. One that the caller has set keeps that value on the first run.
        stored = relabelled(state, None)
        is_set = self._has_run | (stored != 0).any()
        return relabelled(is_set.where(stored, relabelled(initial, None)), state.quant)

    def update(self, key: object, value: Value) -> None:
        state = self._states[key]
        self._builder.update(state, relabelled(value, state.quant))

    @cached_property
    def _has_run(self) -> Value:
        flag = self._builder.state(self._unused("has run"), (), np.bool_)
        self._builder.update(flag, Value.lift(True))
        return flag

    def _unused(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
