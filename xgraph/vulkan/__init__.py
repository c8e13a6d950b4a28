"""Vulkan devices and device tensors. `Session(graph, device="vulkan")` runs on them."""

from xgraph.vulkan.discovery import DeviceInfo, devices
from xgraph.vulkan.runtime.device import MemoryUsage
from xgraph.vulkan.tensor import Tensor, memory_usage, upload, zeros

__all__ = ["DeviceInfo", "MemoryUsage", "Tensor", "devices", "memory_usage", "upload", "zeros"]
