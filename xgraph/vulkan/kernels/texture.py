"""Copies between a buffer and a texture."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir.dims import ceil_divide
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import PUSH_WORDS, Dispatch, Image, Target
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand

_THREADS = 128


def conversion(
    info: DeviceInfo, direction: Literal["to", "from"], image: Image, buffer: Buffer
) -> Dispatch:
    """To or from the image. The buffer holds the elements in row-major order."""
    stored = np.dtype(np.uint16) if image.dtype.name == "float16" else image.dtype
    view, grid, count = View.dense(buffer, stored, image.shape), image.grid, math.prod(image.grid)
    target = Target(info, shares_shaders=True, most_pushed=PUSH_WORDS - 2)
    kernel = Kernel(target, f"{direction}_texture_{stored}", _THREADS)

    def place(item: Operand) -> Place:
        *pixel, block = kernel.split(item, grid)
        return Place([*((at, 1) for at in pixel), (block * 4, 1)], 4)

    @kernel.hook
    def texel(item: Operand) -> Lanes:
        outer, y, x, block = kernel.split(item, grid)
        return [x, y, outer * kernel.size(grid[3]) + block]

    kernel.define("item_count", lambda: kernel.size(count))
    kernel.define("load", lambda item: kernel.read(view, place(item)))
    kernel.define("store", lambda item, lanes: kernel.write(view, place(item), lanes))
    dispatch = kernel.dispatch("texture", ceil_divide(count, _THREADS))
    (dispatch.writes if direction == "to" else dispatch.reads).add(image)
    return dispatch
