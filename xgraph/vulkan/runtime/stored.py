"""A program's constants as the arrays of a cache file, whose dtypes tell them apart."""

from __future__ import annotations

from typing import Any

import numpy as np

from xgraph.ir.dtypes import INT8, INT32, INT64, UINT8, Array
from xgraph.vulkan.dispatch import Shader
from xgraph.vulkan.runtime.device import Resident
from xgraph.vulkan.runtime.pipeline_cache import DriverCache
from xgraph.vulkan.runtime.pipelines import Pipeline, Pipelines
from xgraph.vulkan.texture import Texture

_RESIDENT, _PIPELINE, _DRIVER_DATA, _TEXTURE = UINT8, INT32, INT8, INT64


def export(constant: Resident | Pipeline | DriverCache | Texture) -> Array:
    if isinstance(constant, Texture):  # Each run fills it anew.
        return np.array([*constant.image.shape, *constant.image.dtype.name.encode()], _TEXTURE)
    if isinstance(constant, Pipeline):
        spirv, whole_subgroups = constant.shader
        return np.append(np.frombuffer(spirv, _PIPELINE), np.int32(whole_subgroups))
    if isinstance(constant, DriverCache):
        return np.frombuffer(constant.data(), _DRIVER_DATA)
    array = np.empty(INT64.itemsize + constant.size, _RESIDENT)
    array[: INT64.itemsize].view(INT64)[0] = constant.first
    constant.memory.device.download(constant.memory, array[INT64.itemsize :], constant.start)
    return array


def restore(pipelines: Pipelines, arrays: list[Array]) -> list[Any]:
    """Undoes `export`. From now on `pipelines` uses the driver's data that was stored."""

    def of_kind(dtype: Any) -> dict[int, Array]:
        return {i: array for i, array in enumerate(arrays) if array.dtype == dtype}

    device, restored = pipelines.device, dict[int, Any]()
    for i, array in of_kind(_DRIVER_DATA).items():
        restored[i] = pipelines.cache = DriverCache(device, array.tobytes())
    for i, array in of_kind(_TEXTURE).items():
        numbers = array.tolist()
        restored[i] = Texture(device, tuple(numbers[:4]), np.dtype(bytes(numbers[4:]).decode()))
    shaders = {i: Shader(a[:-1].tobytes(), bool(a[-1])) for i, a in of_kind(_PIPELINE).items()}
    residents = of_kind(_RESIDENT)
    with pipelines.compiling(shaders.values()):
        parts = (np.split(array, [INT64.itemsize]) for array in residents.values())
        placed = device.place([(data, int(first.view(INT64)[0])) for first, data in parts])
    restored |= zip(residents, placed, strict=True)
    restored |= {i: pipelines[shader] for i, shader in shaders.items()}
    return [restored[i] for i in range(len(arrays))]
