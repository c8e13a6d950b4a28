"""Puts a graph's constants on the device once, for all of its plans to share."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from xgraph import _vulkan
from xgraph.compiler.lower.view import Buffer, View
from xgraph.formats.storage import release_pages
from xgraph.ir.dtypes import Array
from xgraph.vulkan import commands
from xgraph.vulkan.device import Device, Memory, aligned
from xgraph.vulkan.dispatch import PUSH_WORDS, Dispatch, Target
from xgraph.vulkan.kernels.weights import Packing
from xgraph.vulkan.pipelines import Pipelines

#: Constants share allocations of about this size, which also bounds what packing needs besides.
_BLOCK_BYTES = 256 << 20


@attrs.define(eq=False)
class Resident:
    """A constant's place on the device. It stays there for as long as a plan holds this."""

    #: Keeps alive the array whose identity is in the key.
    data: Array
    memory: Memory
    address: int


#: What a session has on the device, by array and layout.
Residents = weakref.WeakValueDictionary[object, Resident]


def _span(data: Array) -> tuple[Array, int]:
    """The bytes that an array of any layout covers, and where in them its first element is."""
    if not data.size:
        return np.empty(0, np.uint8), 0
    backwards: Any = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in data.strides)
    bits = data.view(f"u{data.itemsize}")[(*backwards, ...)]
    low, high = np.lib.array_utils.byte_bounds(bits)
    flat = np.lib.stride_tricks.as_strided(bits, ((high - low) // data.itemsize,), (data.itemsize,))
    return flat.view(np.uint8), data.ctypes.data - low


def _blocks(sizes: Sequence[int], limit: int) -> Iterator[range]:
    start = total = 0
    for end, size in enumerate(sizes):
        if total + size > limit and end > start:
            yield range(start, end)
            start, total = end, 0
        total += size
    if sizes:
        yield range(start, len(sizes))


class Constants:
    """The constants of one plan."""

    def __init__(self, device: Device, target: Target, residents: Residents) -> None:
        self._device, self._residents = device, residents
        self._limit = min(_BLOCK_BYTES, device.info.max_buffer_bytes)
        # Packing runs once, so its shaders had better be few than fast.
        self._target = Target(target.info, pushed_sizes=PUSH_WORDS - 4)
        self._views: dict[object, View] = {}
        self._unpacked: list[tuple[object, Buffer, Buffer, Dispatch]] = []
        self.places: dict[Buffer, Resident] = {}

    def packed(self, packing: Packing) -> View:
        """Where the packed weights will be, once `pack` has run."""
        key = packing.source.key, *packing[1:]
        if key not in self._views:
            view = self._views[key] = packing.new_view("constant")
            if resident := self._residents.get(key):
                self.places[view.buffer] = resident
            else:
                dispatch = packing.dispatch(self._target, view)
                self._unpacked.append((key, packing.source.buffer, view.buffer, dispatch))
        return self._views[key]

    @property
    def dispatches(self) -> list[Dispatch]:
        return [job[-1] for job in self._unpacked]

    def upload(self, buffers: Iterable[Buffer]) -> None:
        """Places the constants that kernels read as they are."""
        plain = [(buffer, buffer.data) for buffer in buffers if buffer.data is not None]
        known = {id(data): self._residents.get(id(data)) for _, data in plain}
        arrays = list({id(data): data for _, data in plain if not known[id(data)]}.values())
        sizes = [aligned(_span(data)[0].size) + aligned(1) for data in arrays]
        for block in _blocks(sizes, self._limit):
            for resident in self._place([arrays[i] for i in block]):
                known[id(resident.data)] = self._residents[id(resident.data)] = resident
        self.places.update({buffer: r for buffer, data in plain if (r := known[id(data)])})

    def pack(self, pipelines: Pipelines) -> None:
        """Weights go up as they lie in memory, and the device rearranges them."""
        jobs, self._unpacked = self._unpacked, []
        sizes = [aligned(max(raw.size, packed.size)) + aligned(1) for _, raw, packed, _ in jobs]
        for block in _blocks(sizes, self._limit):
            keys, sources, buffers, dispatches = zip(*[jobs[i] for i in block], strict=True)
            raw = dict(zip(sources, self._place([source.data for source in sources]), strict=True))
            memory, offset = Memory(self._device, sum(aligned(b.size) for b in buffers)), 0
            for source, buffer in zip(sources, buffers, strict=True):
                self.places[buffer] = Resident(source.data, memory, memory.address + offset)
                offset += aligned(buffer.size)
            addresses = {buffer: place.address for buffer, place in (self.places | raw).items()}
            packing = commands.encode([dispatches], pipelines, addresses.__getitem__)
            _vulkan.run(commands.record(self._device, packing))
            self._residents.update({k: self.places[b] for k, b in zip(keys, buffers, strict=True)})

    def _place(self, arrays: Sequence[Array]) -> list[Resident]:
        """Uploads arrays into one allocation, each with its first element aligned."""
        pieces, firsts, end = [], [], 0
        for span, first in map(_span, arrays):
            firsts.append(aligned(end + first))
            pieces.append((firsts[-1] - first, span))
            end = firsts[-1] - first + span.size
        memory = Memory(self._device, end)
        self._device.upload(memory, pieces)
        for data in arrays:
            release_pages(data)
        pairs = zip(arrays, firsts, strict=True)
        return [Resident(data, memory, memory.address + first) for data, first in pairs]
