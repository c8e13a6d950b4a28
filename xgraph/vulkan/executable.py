"""Runs a plan: recorded once for each set of device addresses, then replayed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from xgraph import _vulkan
from xgraph.compiler.lower.view import Buffer, View
from xgraph.errors import Error
from xgraph.forking import released_in_child
from xgraph.ir.dtypes import INT32, Array
from xgraph.ops.indexing import OUT_OF_RANGE
from xgraph.runtime.backend import Data, Executable, Step
from xgraph.vulkan import commands
from xgraph.vulkan.constants import Resident
from xgraph.vulkan.device import ALIGNMENT, Device, Memory, aligned, copy_array
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.lookup import STATUS
from xgraph.vulkan.pipelines import Pipelines
from xgraph.vulkan.plan import Plan
from xgraph.vulkan.tensor import Tensor
from xgraph.vulkan.texture import Texture
from xgraph.vulkan.transfer import encode_transfers, transfer

_KEPT_RECORDINGS = 16
#: Timing repeats a plan within one submission, up to about this many commands.
_TIMED_COMMANDS = 2048
#: More than any device's caches hold.
_EVICTING_BYTES = 256 << 20


class Recording(NamedTuple):
    program: _vulkan.Handle
    #: The plan's own commands, without transfers.
    work: Array
    #: For each port: its device address, and for a host array its stand-in in mapped memory.
    addresses: list[int]
    staged: list[Array | None]
    status: Array


class Workspace:
    """The memory in which a session's plans run, one at a time. It grows to suit the largest."""

    def __init__(self, device: Device, pipelines: Pipelines) -> None:
        self.device, self.pipelines = device, pipelines
        self.lock = released_in_child(threading.RLock())
        self.memory: dict[str, Memory] = {}
        self.recordings: weakref.WeakKeyDictionary[VulkanExecutable, dict[Any, Recording]]
        self.recordings = weakref.WeakKeyDictionary()

    def reserve(self, name: str, size: int) -> Memory:
        if name not in self.memory or self.memory[name].size < size:
            for recordings in self.recordings.values():
                recordings.clear()
            self.memory.pop(name, None)
            self.memory[name] = Memory(self.device, size, host=name == "staging")
        return self.memory[name]


class VulkanExecutable(Executable):
    def __init__(
        self,
        workspace: Workspace,
        plan: Plan,
        constants: dict[Buffer, Resident],
        ports: list[tuple[View, Dispatch | None]],
    ) -> None:
        """`ports` has the inputs, then the outputs, each with its `transfer` unless it is empty."""
        self._workspace: Workspace | None = workspace
        self._lock, self._device = workspace.lock, workspace.device
        self._plan, self._constants, self._ports = plan, constants, ports
        self._checks = STATUS.buffer in plan.buffers
        self._recordings = workspace.recordings[self] = {}
        self.arena_size = plan.arena_size

    def close(self) -> None:
        self._workspace = None
        self._recordings.clear()
        self._constants.clear()

    def run(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> None:
        with self._lock:
            self._run(inputs, outputs)

    def steps(self) -> list[Step]:
        return self._plan.describe()

    def time(self, inputs: Sequence[Data], outputs: Sequence[Data], runs: int, cold: bool) -> float:
        with self._lock:
            recording = self._run(inputs, outputs)
            before, work = recording.work[:0], recording.work
            batch = 1 if cold else max(min(runs, _TIMED_COMMANDS // max(work.size, 1)), 1)
            if cold:
                before, _scratch = self._eviction()
            seconds = 0.0
            for repeats, count in (batch, runs // batch), (runs % batch, runs % batch > 0):
                parts = before, commands.clock(), np.tile(work, repeats), commands.clock()
                stopwatch = commands.Stopwatch(self._device, *parts)
                seconds += sum(float(stopwatch.laps()[0]) for _ in range(count))
            return seconds

    def time_steps(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> list[float]:
        with self._lock:
            recording = self._run(inputs, outputs)
            work = recording.work.copy()
            work["flags"] = commands.BARRIER | commands.TIMESTAMP
            laps = commands.Stopwatch(self._device, work, commands.clock()).laps()
        in_order = (dispatch for level in self._plan.levels for dispatch in level)
        seconds = dict(zip(in_order, laps.tolist(), strict=True))
        return [sum(map(seconds.__getitem__, dispatches)) for _, dispatches in self._plan.steps]

    def _open(self) -> Workspace:
        if self._workspace is None:
            raise Error("the session is closed")
        return self._workspace

    def _run(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> Recording:
        recording = self._prepare(inputs, outputs)
        _vulkan.run(recording.program)
        self._collect(recording, len(inputs), outputs)
        return recording

    def _prepare(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> Recording:
        """The recording for these ports, with the inputs where it expects them."""
        self._device.check()
        homes = tuple(map(self._home, (*inputs, *outputs)))
        recording = self._recordings.get(homes) or self._record(homes, len(inputs))
        for data, staged, address in zip(
            inputs, recording.staged, recording.addresses, strict=False
        ):
            if staged is not None:
                copy_array(staged, cast(Array, data))
            elif isinstance(data, Tensor) and isinstance(data.contents, Texture):
                data.contents.convert("from", address)
        return recording

    def _collect(self, recording: Recording, first: int, outputs: Sequence[Data]) -> None:
        if self._checks and recording.status[0]:
            recording.status[0] = 0
            raise Error(OUT_OF_RANGE)
        for position, data in enumerate(outputs, first):
            if (staged := recording.staged[position]) is not None:
                copy_array(cast(Array, data), staged)
            elif isinstance(data, Tensor) and isinstance(data.contents, Texture):
                data.contents.convert("to", recording.addresses[position])

    def _home(self, data: Data) -> int | str:
        """The address of a buffer, or else "host" or "texture"."""
        if isinstance(data, np.ndarray):
            return "host"
        if not isinstance(data, Tensor) or data.owner is not self._device:
            raise Error(f"{data!r} is not on this session's device; upload it there")
        return data.contents.address if isinstance(data.contents, Memory) else "texture"

    def _record(self, homes: Sequence[int | str], input_count: int) -> Recording:
        """Ports that are not buffers get room on the device, and host arrays in staging too."""
        workspace = self._open()
        offsets = [ALIGNMENT]  # The status word comes first.
        for (view, _), home in zip(self._ports, homes, strict=True):
            offsets.append(offsets[-1] + aligned(view.buffer.size) * isinstance(home, str))
        arena = workspace.reserve("arena", self.arena_size)
        room, staging = (workspace.reserve(name, offsets[-1]) for name in ("ports", "staging"))
        addresses: list[int] = []
        staged: list[Array | None] = []
        uploads, downloads = [], []
        for (view, mover), home, offset in zip(self._ports, homes, offsets, strict=False):
            addresses.append(home if isinstance(home, int) else room.address + offset)
            mapped = staging.bytes[offset : offset + view.buffer.size]
            staged.append(mapped.view(view.dtype).reshape(view.shape) if home == "host" else None)
            if home == "host" and mover and len(addresses) <= input_count:
                uploads.append((mover, addresses[-1], staging.address + offset))
            elif home == "host" and mover:
                downloads.append((mover, staging.address + offset, addresses[-1]))
        locate: dict[str, Callable[[Buffer], int]] = {
            "temporary": lambda buffer: arena.address + self._plan.offsets[buffer],
            "constant": lambda buffer: self._constants[buffer].address,
            "input": lambda buffer: addresses[buffer.index],
            "output": lambda buffer: (
                staging.address
                if buffer is STATUS.buffer
                else addresses[input_count + buffer.index]
            ),
        }
        work = commands.encode(self._plan.levels, workspace.pipelines, lambda b: locate[b.kind](b))
        before, after = (
            encode_transfers(workspace.pipelines, moves) for moves in (uploads, downloads)
        )
        status = staging.bytes[:4].view(INT32)
        status[0] = 0
        if len(self._recordings) >= _KEPT_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        program = commands.record(self._device, before, work, after)
        recording = self._recordings[homes] = Recording(program, work, addresses, staged, status)
        return recording

    def _eviction(self) -> tuple[Array, Memory]:
        """Commands that sweep the caches clean, and the memory that they need."""
        pipelines = self._open().pipelines
        scratch = Memory(self._device, min(_EVICTING_BYTES, self._device.info.max_buffer_bytes))
        half = scratch.size // 2 // ALIGNMENT * ALIGNMENT
        mover = transfer(Target(self._device.info), half)
        pipelines.compile([mover.shader])
        return encode_transfers(
            pipelines, [(mover, scratch.address, scratch.address + half)]
        ), scratch
