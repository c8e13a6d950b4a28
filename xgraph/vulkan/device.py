"""The Vulkan devices of this machine, and memory on them."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, TypeAlias

import attrs
import numpy as np

from xgraph import _vulkan
from xgraph.errors import Error
from xgraph.ir.dtypes import Array

Tier: TypeAlias = Literal["plain", "cooperative_matrix", "cooperative_matrix2"]
TIERS: tuple[Tier, ...] = ("plain", "cooperative_matrix", "cooperative_matrix2")

#: Buffers start and end on multiples of this, so an aligned vector never straddles their end.
ALIGNMENT = 256
_STAGING_BYTES = 8 << 20
_PARALLEL_BYTES, _COPIERS = 4 << 20, 4
#: By VkPhysicalDeviceType.
_KINDS = ("other", "integrated", "discrete", "virtual", "cpu")
_NVIDIA, _MESA = 0x10DE, 0x10005
_PREFERENCE = ("discrete", "integrated", "virtual", "other", "cpu")


@attrs.frozen
class DeviceInfo:
    """What a device reports. Sizes are in bytes."""

    #: As in `device="vulkan:1"`. GPUs come before software devices.
    index: int
    name: str
    #: "discrete", "integrated", "virtual", "cpu" or "other".
    kind: str
    driver: str
    api_version: str
    memory_bytes: int
    #: The best way it has to multiply float16 matrices, capped by XGRAPH_VULKAN_TIER.
    tier: Tier
    integer_dot: bool
    #: A feature that xgraph needs and the device lacks; None if it can be used.
    missing: str | None
    #: Multiprocessors or compute units; 0 if it does not say.
    cores: int = attrs.field(repr=False)
    subgroup_size: int = attrs.field(repr=False)
    max_groups: int = attrs.field(repr=False)
    max_threads: int = attrs.field(repr=False)
    max_shared_bytes: int = attrs.field(repr=False)
    max_buffer_bytes: int = attrs.field(repr=False)
    max_texture_extent: int = attrs.field(repr=False)
    timestamp_bits: int = attrs.field(repr=False)
    tick_seconds: float = attrs.field(repr=False)
    keeps_nan: bool = attrs.field(repr=False)
    matrix_shape: tuple[int, int, int] = attrs.field(repr=False)
    #: Whether a lane is known to hold eight distinct elements of B, the same in every shader.
    packs_fragments: bool = attrs.field(repr=False)
    #: Differs whenever compiled pipelines may.
    identity: str = attrs.field(repr=False)
    loader_index: int = attrs.field(repr=False)


class MemoryUsage(NamedTuple):
    allocations: int
    bytes: int


def devices() -> list[DeviceInfo]:
    """Every device, best first. Raises `xg.Error` if Vulkan itself is missing."""
    cap = os.environ.get("XGRAPH_VULKAN_TIER") or TIERS[-1]
    if cap not in TIERS:
        raise Error(f"XGRAPH_VULKAN_TIER must be one of {', '.join(TIERS)}, not {cap!r:.40}")
    return list(_devices(TIERS.index(cap)))


@functools.cache
def _devices(highest_tier: int) -> list[DeviceInfo]:
    found = _vulkan.devices(os.environ.get("XGRAPH_VULKAN_VALIDATE") == "1")
    for position, raw in enumerate(found):
        version, identifiers = raw["api_version"], ("vendor_id", "device_id", "driver_version")
        raw.update(
            kind=_KINDS[raw["kind"]],
            api_version=f"{version >> 22 & 127}.{version >> 12 & 1023}.{version & 4095}",
            tier=TIERS[min(bool(raw["matrix_m"]) + raw["workgroup_matrices"], highest_tier)],
            integer_dot=bool(raw["integer_dot"]),
            keeps_nan=bool(raw["keeps_nan"]),
            matrix_shape=(raw["matrix_m"], raw["matrix_n"], raw["matrix_k"]),
            packs_fragments=raw["vendor_id"] in (_NVIDIA, _MESA)
            and raw["matrix_n"] * raw["matrix_k"] == 8 * raw["subgroup_size"],
            identity=repr([raw[key] for key in (*identifiers, "driver", "cache_uuid")]),
            loader_index=position,
        )
    found.sort(key=lambda raw: (raw["missing"] is not None, _PREFERENCE.index(raw["kind"])))
    names = attrs.fields_dict(DeviceInfo).keys() - {"index"}
    return [DeviceInfo(i, **{name: raw[name] for name in names}) for i, raw in enumerate(found)]


def describe(index: int | None) -> DeviceInfo:
    found = devices()
    if not found:
        raise Error("Vulkan: no device was found; install a driver, or use device='cpu'")
    if not 0 <= (index or 0) < len(found):
        listed = ", ".join(f"vulkan:{info.index} ({info.name})" for info in found)
        raise Error(f"Vulkan: there is no device {index}; this machine has {listed}")
    return found[index or 0]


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
        self._staging_lock = threading.Lock()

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
_open_lock = threading.Lock()
_copiers = ThreadPoolExecutor(_COPIERS)


def open_device(index: int | None) -> Device:
    """The shared `Device`, or a new one if that was lost."""
    info = describe(index)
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
