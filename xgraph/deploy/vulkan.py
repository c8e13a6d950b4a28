"""What a program's file holds for a GPU."""

from __future__ import annotations

import os

import numpy as np

from xgraph import _native, _vulkan
from xgraph.compiler.records import RECORDS
from xgraph.deploy.file import Constant, Contents
from xgraph.ir.dtypes import UINT8
from xgraph.vulkan.backend import VulkanBackend
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.runtime.device import Resident
from xgraph.vulkan.runtime.pipeline_cache import DriverCache
from xgraph.vulkan.runtime.pipelines import Pipeline, Pipelines
from xgraph.vulkan.texture import Texture

#: Vulkan 1.3 is the latest that shaders use. The low bits of a version are its patch.
_LATEST_VERSION, _PATCH_BITS = 1 << 22 | 3 << 12, 0xFFF


def keep_driver_data(backend: VulkanBackend) -> None:
    """Has one cache collect what the driver makes of all the shaders."""
    backend.pipelines = Pipelines(backend.device, DriverCache(backend.device))


def contents_of(backend: VulkanBackend) -> Contents:
    info, cache = backend.device.info, backend.pipelines.cache
    others = [Constant("driver_data", cache.data())] if cache else []
    # Loading compiles the shaders, for which the more threads the better.
    header = {"threads": min(os.cpu_count() or 1, _native.MAX_THREADS)}
    return Contents(header, _export, others, (info.name, _needs(info)))


def _export(constant: Resident | Pipeline | Texture) -> Constant:
    if isinstance(constant, Texture):
        extent = dict(zip(("width", "height", "depth"), constant.extent, strict=True))
        return Constant("texture", fields={"format": constant.format, **extent})
    if isinstance(constant, Pipeline):
        spirv, whole_subgroups = constant.shader
        return Constant("shader", spirv, {"whole_subgroups": whole_subgroups})
    array = np.empty(constant.size, UINT8)
    constant.memory.device.download(constant.memory, array, constant.start)
    return Constant("bytes", array.data, {"first": constant.first})


def _needs(info: DeviceInfo) -> dict[str, int]:
    reported = _vulkan.devices(False)[info.loader_index]
    needs = {name: reported[name] for name in RECORDS["GpuNeeds"].defaults if name != "name"}
    needs["api_version"] = min(needs["api_version"] & ~_PATCH_BITS, _LATEST_VERSION)
    needs["rounds_float32"] = info.rounds_float32
    needs["matrix_row_ops"] = info.tier == "cooperative_matrix2"
    if info.tier == "plain":
        needs |= {"matrix_m": 0, "matrix_n": 0, "matrix_k": 0, "matrix_int8_k": 0}
        # Otherwise shaders may rest on how this driver spreads a matrix over lanes.
        needs |= {"device_id": 0, "driver_version": 0}
    return needs
