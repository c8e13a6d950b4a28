"""Dispatches as the runtime records them: `xv_command` of native/vulkan/xv.h."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from xgraph import _vulkan
from xgraph.compiler.lower.view import Buffer
from xgraph.ir.dtypes import Array
from xgraph.vulkan.device import Device
from xgraph.vulkan.dispatch import PUSH_WORDS, Dispatch
from xgraph.vulkan.pipelines import Pipelines

BARRIER, TIMESTAMP = 1, 2

_COMMAND = np.dtype(
    [
        ("pipeline", np.uint64),
        ("texture", np.uint64),
        ("groups", np.uint32, 2),
        ("flags", np.uint32),
        ("push_words", np.uint32),
        ("push", np.uint32, PUSH_WORDS),
    ]
)


def encode(
    levels: Sequence[Sequence[Dispatch]], pipelines: Pipelines, address: Callable[[Buffer], int]
) -> Array:
    """Commands that run the dispatches of a level together, after a barrier."""
    rows = []
    for level in levels:
        for position, dispatch in enumerate(level):
            words = dispatch.words + [0] * (PUSH_WORDS - len(dispatch.words))
            for first, buffer in dispatch.pointers:
                words[first + 1], words[first] = divmod(address(buffer), 1 << 32)
            pipeline, flags = int(pipelines[dispatch.shader]), 0 if position else BARRIER
            rows.append((pipeline, 0, dispatch.groups, flags, len(dispatch.words), words))
    return np.array(rows, _COMMAND)


def clock() -> Array:
    """A command that reads the clock once everything before it is done."""
    command = np.zeros(1, _COMMAND)
    command["flags"] = BARRIER | TIMESTAMP
    return command


def record(device: Device, *parts: Array) -> _vulkan.Handle:
    commands = np.concatenate(parts)
    commands["flags"][:1] &= TIMESTAMP  # The previous program ended with a barrier.
    return _vulkan.record(device.handle, commands)


class Stopwatch:
    """A program that reads the clock."""

    def __init__(self, device: Device, *parts: Array) -> None:
        self._info, self._program = device.info, record(device, *parts)
        self._count = sum(np.count_nonzero(part["flags"] & TIMESTAMP) for part in parts)

    def laps(self) -> Array:
        """Runs it, and returns the seconds from each reading to the next."""
        ticks = np.empty(self._count, np.uint64)
        _vulkan.run(self._program)
        _vulkan.timestamps(self._program, ticks)
        valid = np.uint64((1 << self._info.timestamp_bits) - 1)
        return (np.diff(ticks) & valid) * self._info.tick_seconds
