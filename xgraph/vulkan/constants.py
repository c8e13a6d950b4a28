"""Puts a graph's constants on the device once, for all of its programs to share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from xgraph.compiler.lower.view import Buffer, View, memory_of
from xgraph.formats.storage import release_pages
from xgraph.ir.dtypes import Array
from xgraph.runtime.weights import Key, Weights
from xgraph.vulkan.dispatch import PUSH_WORDS, Dispatch, Target
from xgraph.vulkan.kernels.weights import Packing
from xgraph.vulkan.runtime.device import Resident
from xgraph.vulkan.runtime.pipelines import Pipelines
from xgraph.vulkan.standalone import standalone


class _Job(NamedTuple):
    key: Key | None
    source: Buffer
    packed: Buffer
    dispatch: Dispatch


class Constants:
    """The constants of one program."""

    def __init__(self, pipelines: Pipelines, weights: Weights) -> None:
        self._device, self._pipelines, self._weights = pipelines.device, pipelines, weights
        # Packing runs once, so its shaders had better be few than fast.
        self._target = Target(self._device.info, shares_shaders=True, most_pushed=PUSH_WORDS - 4)
        self._views: dict[object, View] = {}
        self._jobs: list[_Job] = []
        self.places: dict[Buffer, Resident] = {}

    def packed(self, packing: Packing) -> View:
        """Where the packed weights will be, once `pack` has run."""
        source, form = packing.source, (packing.source.dtype, *packing[1:])
        if (identity := (source.key, form)) not in self._views:
            view = self._views[identity] = packing.new_view("constant")
            if found := self._weights.find(key := self._weights.key(source, form)):
                (self.places[view.buffer],) = found
            else:
                dispatch = packing.dispatch(self._target, view)
                self._jobs.append(_Job(key, source.buffer, view.buffer, dispatch))
        return self._views[identity]

    @property
    def dispatches(self) -> list[Dispatch]:
        return [job.dispatch for job in self._jobs]

    def upload(self, buffers: Iterable[Buffer]) -> None:
        """Places the constants that kernels read as they are."""
        plain = {buffer: buffer.data for buffer in buffers if buffer.data is not None}
        arrays = {id(data): data for data in plain.values()}
        keys = {i: self._weights.key(View.constant(data), ()) for i, data in arrays.items()}
        known = {i: found[0] for i, key in keys.items() if (found := self._weights.find(key))}
        missing = [data for i, data in arrays.items() if i not in known]
        for data, resident in zip(missing, self._place(missing), strict=True):
            known[id(data)] = resident
            self._weights.keep(keys[id(data)], [resident])
        self.places.update({buffer: known[id(data)] for buffer, data in plain.items()})

    def pack(self) -> None:
        """Weights go up as they lie in memory, and the device rearranges them."""
        sizes = [max(int(job.source.size), int(job.packed.size)) for job in self._jobs]
        for block in self._device.blocks(sizes):
            keys, sources, buffers, dispatches = zip(*self._jobs[block], strict=True)
            sources = tuple(dict.fromkeys(sources))
            raw = dict(zip(sources, self._place([source.data for source in sources]), strict=True))
            places = self._device.allocate([buffer.size for buffer in buffers])
            self.places.update(zip(buffers, places, strict=True))
            standalone(self._pipelines, dispatches, self.places | raw)()
            for key, buffer in zip(keys, buffers, strict=True):
                self._weights.keep(key, [self.places[buffer]])

    def _place(self, arrays: list[Array]) -> list[Resident]:
        residents = self._device.place([memory_of(data) for data in arrays])
        for data in arrays:
            release_pages(data)
        return residents
