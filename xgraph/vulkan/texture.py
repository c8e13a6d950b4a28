"""Tensors stored as images, which kernels reach through a copy in a buffer."""

from __future__ import annotations

import functools
import threading
from typing import Literal

from xgraph import _native, _vulkan
from xgraph.errors import Error
from xgraph.forking import released_in_child
from xgraph.ir.dtypes import DType
from xgraph.ir.node import Ints
from xgraph.vulkan.dispatch import Image
from xgraph.vulkan.kernels.texture import conversion
from xgraph.vulkan.runtime.device import Device, Memory
from xgraph.vulkan.runtime.pipelines import Pipelines
from xgraph.vulkan.standalone import scratch_view, standalone

#: The four-channel VkFormat of each dtype. float16 is stored as its bits, since a float format may
#: flush subnormals.
_FORMATS = {"float32": 109, "float16": 95, "int32": 108, "int8": 42, "uint8": 41}


class Texture:
    """A 3-D image: width, height, and the other axes times the blocks of four channels."""

    #: As a program's constant.
    size = _vulkan.TEXTURE_SIZE
    _lock = released_in_child(threading.Lock())

    def __init__(self, device: Device, shape: Ints, dtype: DType) -> None:
        if dtype.name not in _FORMATS:
            raise Error(f"a texture holds {', '.join(_FORMATS)}, not {dtype}; use a buffer")
        self._device, self.image = device, Image.of(shape, dtype)
        outer, height, width, blocks = self.image.grid
        extent = max(width, 1), max(height, 1), max(outer * blocks, 1)
        if max(extent) > device.info.max_texture_extent:
            raise Error(
                f"shape {shape} needs a texture of {extent} texels, but {device.info.name} allows"
                f" {device.info.max_texture_extent} on an axis; use a buffer"
            )
        self.format, self.extent = _FORMATS[dtype.name], extent
        self._handle = _vulkan.texture(device.handle, self.format, extent)
        self.address = int(self._handle)

    def converter(self, direction: Literal["to", "from"], memory: Memory) -> _native.Bound:
        """A call that copies to or from this texture. The other side is a row-major buffer."""
        buffer = scratch_view(self.image.dtype, self.image.shape).buffer
        dispatch = conversion(self._device.info, direction, self.image, buffer)
        places = {buffer: memory.whole(), self.image: self}
        with self._lock:
            return standalone(_converters(self._device), [dispatch], places)


_converters = functools.cache(Pipelines)
