"""The buffers of a state on a device. They share allocations, of which drivers may allow few."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np
import numpy.typing as npt

from xgraph.compiler.lower.view import Buffer, View, memory_of
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints
from xgraph.runtime.backend import DeviceTensor, Resize, corner
from xgraph.vulkan.dispatch import PUSH_WORDS, Dispatch, Target
from xgraph.vulkan.kernels.elementwise import copy
from xgraph.vulkan.runtime.device import Address, Device, Resident, flat_bytes
from xgraph.vulkan.runtime.pipelines import Pipelines
from xgraph.vulkan.standalone import scratch_view, standalone


class StateBuffer(DeviceTensor):
    def __init__(self, place: Resident, shape: Ints, dtype: DType) -> None:
        self.place, self.shape, self.dtype = place, shape, dtype
        self.port = Address.within(place.memory, place.start)

    def numpy(self) -> Array:
        array, memory = np.empty(self.shape, self.dtype), self.place.memory
        memory.device.download(memory, flat_bytes(array), self.place.start)
        return array

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)


def allocate(device: Device, wanted: Sequence[tuple[Ints, DType]]) -> list[StateBuffer]:
    places = device.allocate([math.prod(shape) * dtype.itemsize for shape, dtype in wanted])
    return [StateBuffer(place, *form) for place, form in zip(places, wanted, strict=True)]


def resized(pipelines: Pipelines, resizes: Sequence[Resize]) -> list[StateBuffer]:
    """Only what comes from elsewhere passes through the host. One submission copies them all."""
    device = pipelines.device
    buffers = allocate(device, [(shape, data.dtype) for data, _, shape in resizes])
    sources: dict[int, tuple[View, Resident]] = {}
    arrays: dict[int, View] = {}
    for i, (data, used, _) in enumerate(resizes):
        if 0 in used:
            continue
        if isinstance(data, StateBuffer) and data.place.memory.device is device:
            sources[i] = scratch_view(data.dtype, data.shape), data.place
        else:
            arrays[i] = View.constant(corner(data, used))
    uploaded = device.place([memory_of(view.array()) for view in arrays.values()])
    sources.update(zip(arrays, zip(arrays.values(), uploaded, strict=True), strict=True))

    # With the sizes pushed, every later growth finds its shader compiled.
    target = Target(device.info, shares_shaders=True, most_pushed=PUSH_WORDS - 4)
    models: dict[object, tuple[Dispatch, Buffer]] = {}
    dispatches: list[Dispatch] = []
    places: dict[Buffer, Resident] = {}
    for i, (source, place) in sources.items():
        (_, used, shape), dtype = resizes[i], source.dtype
        whole = scratch_view(dtype, shape)
        if (form := (dtype, used, shape, source.strides)) not in models:
            ends = (view.restrided(used, view.strides) for view in (whole, source))
            models[form] = copy(target, *ends), whole.buffer
        model, written = models[form]
        arguments = [
            x if not isinstance(x, Buffer) else whole.buffer if x is written else source.buffer
            for x in model.arguments
        ]
        dispatches.append(attrs.evolve(model, arguments=arguments))
        places |= {whole.buffer: buffers[i].place, source.buffer: place}
    if dispatches:
        standalone(pipelines, dispatches, places)()
    return buffers
