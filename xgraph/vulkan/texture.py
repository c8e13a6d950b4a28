"""Tensors stored as images, which kernels reach through a copy in a buffer."""

from __future__ import annotations

import functools
import math
import threading
from typing import Literal

from xgraph import _vulkan
from xgraph.compiler.lower.view import View
from xgraph.errors import Error
from xgraph.forking import released_in_child
from xgraph.ir.dtypes import DType
from xgraph.ir.node import Ints
from xgraph.vulkan import commands
from xgraph.vulkan.device import Device
from xgraph.vulkan.dispatch import PUSH_WORDS, Target
from xgraph.vulkan.kernel import Kernel, Place
from xgraph.vulkan.linker import Lanes, Operand
from xgraph.vulkan.pipelines import Pipelines

#: The four-channel VkFormat of each dtype.
_FORMATS = {"float32": 109, "float16": 97, "int32": 108, "int8": 42, "uint8": 41}
_THREADS = 128


class Texture:
    """A 3-D image: width, height, and the other axes times the blocks of four channels."""

    _lock = released_in_child(threading.Lock())

    def __init__(self, device: Device, shape: Ints, dtype: DType) -> None:
        if dtype.name not in _FORMATS:
            raise Error(f"a texture holds {', '.join(_FORMATS)}, not {dtype}; use a buffer")
        *outer, height, width, channels = (1, 1, 1, *shape)
        self._device = device
        self._view = View.temporary(dtype, (math.prod(outer), height, width, channels))
        self._grid = math.prod(outer), height, width, -(-channels // 4)
        extent = max(width, 1), max(height, 1), max(self._grid[0] * self._grid[3], 1)
        if max(extent) > device.info.max_texture_extent:
            raise Error(
                f"shape {shape} needs a texture of {extent} texels, but {device.info.name} allows"
                f" {device.info.max_texture_extent} on an axis; use a buffer"
            )
        self._handle = _vulkan.texture(device.handle, _FORMATS[dtype.name], extent)

    def convert(self, direction: Literal["to", "from"], address: int) -> None:
        """Copies to or from this texture. The other side is a row-major buffer."""
        view, grid, count = self._view, self._grid, math.prod(self._grid)
        if not count:
            return
        target = Target(self._device.info, pushed_sizes=PUSH_WORDS - 2)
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
        dispatch = kernel.dispatch("texture", -(-count // _THREADS))
        with self._lock:
            pipelines = _converters(self._device)
            pipelines.compile([dispatch.shader])
        command = commands.encode([[dispatch]], pipelines, lambda _: address)
        command["texture"] = int(self._handle)
        _vulkan.run(commands.record(self._device, command))


_converters = functools.cache(Pipelines)
