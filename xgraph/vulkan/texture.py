"""Tensors stored as images, which kernels reach through a copy in a buffer."""

from __future__ import annotations

import functools
import math
import threading
from typing import Literal

import numpy as np

from xgraph import _native, _vulkan
from xgraph.errors import Error
from xgraph.forking import released_in_child
from xgraph.ir.dims import ceil_divide
from xgraph.ir.dtypes import DType
from xgraph.ir.node import Ints
from xgraph.vulkan.dispatch import PUSH_WORDS, Target
from xgraph.vulkan.runtime.device import Device, Memory
from xgraph.vulkan.runtime.pipelines import Pipelines
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.standalone import scratch_view, standalone

#: The four-channel VkFormat of each dtype. float16 is stored as its bits, since a float format may
#: flush subnormals.
_FORMATS = {"float32": 109, "float16": 95, "int32": 108, "int8": 42, "uint8": 41}
_THREADS = 128


class Texture:
    """A 3-D image: width, height, and the other axes times the blocks of four channels."""

    #: As a program's constant.
    size = _vulkan.TEXTURE_SIZE
    _lock = released_in_child(threading.Lock())

    def __init__(self, device: Device, shape: Ints, dtype: DType) -> None:
        if dtype.name not in _FORMATS:
            raise Error(f"a texture holds {', '.join(_FORMATS)}, not {dtype}; use a buffer")
        *outer, height, width, channels = (1, 1, 1, *shape)
        self._device = device
        stored = np.dtype(np.uint16) if dtype.name == "float16" else dtype
        self._view = scratch_view(stored, (math.prod(outer), height, width, channels))
        self._grid = math.prod(outer), height, width, ceil_divide(channels, 4)
        extent = max(width, 1), max(height, 1), max(self._grid[0] * self._grid[3], 1)
        if max(extent) > device.info.max_texture_extent:
            raise Error(
                f"shape {shape} needs a texture of {extent} texels, but {device.info.name} allows"
                f" {device.info.max_texture_extent} on an axis; use a buffer"
            )
        self._handle = _vulkan.texture(device.handle, _FORMATS[dtype.name], extent)
        self.address = int(self._handle)

    def converter(self, direction: Literal["to", "from"], memory: Memory) -> _native.Bound:
        """A call that copies to or from this texture. The other side is a row-major buffer."""
        view, grid, count = self._view, self._grid, math.prod(self._grid)
        target = Target(self._device.info, shares_shaders=True, most_pushed=PUSH_WORDS - 2)
        kernel = Kernel(target, f"{direction}_texture_{view.dtype}", _THREADS)

        def place(item: Operand) -> Place:
            *pixel, block = kernel.split(item, grid)
            return Place([*((at, 1) for at in pixel), (block * 4, 1)], 4)

        @kernel.hook
        def texel(item: Operand) -> Lanes:
            image, y, x, block = kernel.split(item, grid)
            return [x, y, image * kernel.size(grid[3]) + block]

        kernel.define("item_count", lambda: kernel.size(count))
        kernel.define("load", lambda item: kernel.read(view, place(item)))
        kernel.define("store", lambda item, lanes: kernel.write(view, place(item), lanes))
        dispatch = kernel.dispatch("texture", ceil_divide(count, _THREADS))
        with self._lock:
            return standalone(
                _converters(self._device), [dispatch], {view.buffer: memory.whole()}, self
            )


_converters = functools.cache(Pipelines)
