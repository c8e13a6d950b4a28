"""Open devices, and memory on them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from xgraph import _vulkan
from xgraph.errors import Error
from xgraph.forking import released_in_child
from xgraph.ir.dtypes import Array
from xgraph.vulkan.discovery import DeviceInfo, device_info

#: Buffers start and end on multiples of this, so an aligned vector never straddles their end.
ALIGNMENT = 256
_STAGING_BYTES = 8 << 20
_PARALLEL_BYTES, _COPIERS = 4 << 20, 4


class MemoryUsage(NamedTuple):
    allocations: int
    bytes: int


def aligned(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


class Memory:
    """A buffer with an allocation of its own, which is freed with this object."""

    def __init__(self, device: Device, size: int, host: bool = False) -> None:
        self.size, limit = aligned(max(size, 1)), device.info.max_buffer_bytes
        if self.size > limit:
            raise Error(
                f"Vulkan: {size:,} bytes are needed in one buffer, but {device.info.name} allows"
                f" {limit:,}; use smaller tensors, such as a smaller batch"
            )
        self.handle = _vulkan.buffer(device.handle, self.size, host)
        self.address = int(self.handle)

    @functools.cached_property
    def bytes(self) -> Array:
        """The contents of a host buffer."""
        return np.frombuffer(memoryview(self.handle), np.uint8)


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
                    copy_array(window[used - part.size : used], part)
            _vulkan.copy(target.handle, start, self._staging.handle, 0, used)

    def download(self, source: Memory, data: Array) -> None:
        """Fills the bytes `data` from the start of `source`."""
        window = self._staging.bytes
        with self._staging_lock:
            for start in range(0, data.size, window.size):
                part = data[start : start + window.size]
                _vulkan.copy(self._staging.handle, 0, source.handle, start, part.size)
                copy_array(part, window[: part.size])


_open: dict[int, Device] = {}
_open_lock = released_in_child(threading.Lock())
_copiers = ThreadPoolExecutor(_COPIERS)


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


def copy_array(target: Array, source: Array) -> None:
    """Between C-contiguous arrays of one shape and dtype. One core cannot keep up with the bus."""
    if target.nbytes < _PARALLEL_BYTES:
        target[...] = source
    else:
        parts = (np.array_split(flat_bytes(array), _COPIERS) for array in (target, source))
        list(_copiers.map(np.copyto, *parts))


def flat_bytes(array: Array) -> Array:
    """A C-contiguous array's memory."""
    return array.reshape(-1).view(np.uint8)
