"""Open devices, and memory on them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from xgraph import _native, _vulkan
from xgraph.errors import Error
from xgraph.forking import released_in_child
from xgraph.ir.dims import round_up
from xgraph.ir.dtypes import Array, DType
from xgraph.vulkan.discovery import DeviceInfo, device_info

_STAGING_BYTES = 8 << 20
#: Constants share allocations of about this size, which also bounds what packing needs besides.
_BLOCK_BYTES = 256 << 20


class MemoryUsage(NamedTuple):
    allocations: int
    bytes: int


def aligned(size: int) -> int:
    return round_up(size, _vulkan.BUFFER_ALIGNMENT)


class Memory:
    """A buffer with an allocation of its own, which is freed with this object."""

    def __init__(self, device: Device, size: int, host: bool = False) -> None:
        self.device, self.size = device, aligned(max(size, 1))
        self.handle = _vulkan.buffer(device.handle, self.size, host, device.info.max_buffer_bytes)
        self.address = int(self.handle)

    def whole(self) -> Resident:
        return Resident(self, 0, self.size)

    @functools.cached_property
    def bytes(self) -> Array:
        """The contents of a host buffer."""
        return np.frombuffer(memoryview(self.handle), np.uint8)


class Address(int):
    """A port on the device, as a program takes it. It keeps the memory alive."""

    memory: Memory

    @classmethod
    def within(cls, memory: Memory, offset: int = 0) -> Address:
        address = cls(memory.address + offset)
        address.memory = memory
        return address


@attrs.frozen(eq=False)
class Resident:
    """A constant's bytes on the device. They stay there for as long as anything holds this."""

    memory: Memory
    start: int
    size: int
    #: Where among them its first element is.
    first: int = 0

    @property
    def address(self) -> int:
        return self.memory.address + self.start + self.first


class Workspace:
    """The memory in which programs run, one at a time. See native/vulkan/workspace.h."""

    def __init__(self, device: Device) -> None:
        info = device.info
        self._handle = _vulkan.workspace(device.handle, info.max_groups, info.max_buffer_bytes)
        #: It counts the runs of all these programs, for random numbers.
        self._host = _native.Workspace()

    def load(
        self,
        code: bytes,
        constants: Sequence[Any],
        dtypes: tuple[DType, ...],
        is_layout: bool = False,
    ) -> _native.Program:
        """Each constant has an `address` and a `size`."""
        regions = tuple((constant.address, constant.size) for constant in constants)
        executor, needed = _vulkan.executor(self._handle), (self._handle, constants)
        return _native.Program(code, regions, dtypes, self._host, executor, needed, is_layout)

    def reserve(self) -> None:
        _vulkan.reserve(self._handle)

    def close(self) -> None:
        _vulkan.close(self._handle)


class Device:
    """An open device. All sessions and tensors on it share this, for the life of the process."""

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.handle = _vulkan.open_device(info.loader_index)
        self._staging = Memory(self, _STAGING_BYTES, host=True)
        self._staging_lock = released_in_child(threading.Lock())

    def check(self) -> None:
        """Call it before touching mapped memory, which a fork may lack or share with its parent."""
        _vulkan.check(self.handle)

    def usage(self) -> MemoryUsage:
        return MemoryUsage(*_vulkan.usage(self.handle))

    def blocks(self, sizes: Sequence[int]) -> Iterator[slice]:
        """Cuts a list of constants into those that may share an allocation."""
        limit, start, total = min(_BLOCK_BYTES, self.info.max_buffer_bytes), 0, 0
        for end, size in enumerate(sizes):
            room = aligned(size) + aligned(1)
            if total + room > limit and end > start:
                yield slice(start, end)
                start, total = end, 0
            total += room
        if sizes:
            yield slice(start, len(sizes))

    def allocate(self, sizes: Sequence[int]) -> list[Resident]:
        """Room for runs of bytes, in few allocations."""
        residents: list[Resident] = []
        for block in self.blocks(sizes):
            *starts, end = 0, *itertools.accumulate(map(aligned, sizes[block]))
            memory = Memory(self, end)
            residents += map(functools.partial(Resident, memory), starts, sizes[block])
        return residents

    def place(self, spans: Sequence[tuple[Array, int]]) -> list[Resident]:
        """Uploads runs of bytes. Each comes with the offset of its first element, to be aligned."""
        residents = []
        for block in self.blocks([data.size for data, _ in spans]):
            starts, end = [], 0
            for data, first in spans[block]:
                starts.append(aligned(end + first) - first)
                end = starts[-1] + data.size
            memory, pairs = Memory(self, end), list(zip(starts, spans[block], strict=True))
            self.upload(memory, [(start, data) for start, (data, _) in pairs])
            residents += [Resident(memory, at, data.size, first) for at, (data, first) in pairs]
        return residents

    def upload(self, target: Memory, pieces: Iterable[tuple[int, Array]]) -> None:
        """Writes runs of bytes at rising offsets. What lies between them becomes undefined."""
        self.check()
        window = self._staging.bytes
        start = used = 0
        with self._staging_lock:
            for offset, data in pieces:
                while data.size:
                    if offset - start >= window.size:
                        _vulkan.copy(target.handle, start, self._staging.handle, 0, used)
                        start = offset
                    part, data = np.split(data, [window.size - (offset - start)])
                    offset += part.size
                    used = offset - start
                    _vulkan.copy_bytes(window[used - part.size : used], part)
            _vulkan.copy(target.handle, start, self._staging.handle, 0, used)

    def download(self, source: Memory, data: Array, offset: int = 0) -> None:
        """Fills the bytes `data` from an offset in `source`."""
        window = self._staging.bytes
        with self._staging_lock:
            for start in range(0, data.size, window.size):
                part = data[start : start + window.size]
                _vulkan.copy(self._staging.handle, 0, source.handle, offset + start, part.size)
                _vulkan.copy_bytes(part, window[: part.size])


_open: dict[int, Device] = {}
_open_lock = released_in_child(threading.Lock())


def open_device(name: str = "vulkan") -> Device:
    """The shared `Device`, or a new one if that was lost."""
    info = device_info(name)
    with _open_lock:
        if info.index in _open:
            with contextlib.suppress(Error):
                _open[info.index].check()
                return _open[info.index]
        _open[info.index] = Device(info)
        return _open[info.index]


def flat_bytes(array: Array) -> Array:
    """A C-contiguous array's memory."""
    return array.reshape(-1).view(np.uint8)
