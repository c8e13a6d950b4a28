"""`Tensor`: data that stays on a device between runs."""

from __future__ import annotations

import functools
import math
import re
import threading
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from xgraph import _vulkan
from xgraph.backend import DeviceTensor
from xgraph.errors import Error
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints
from xgraph.lower.view import View
from xgraph.vulkan import commands
from xgraph.vulkan.device import Device, Memory, MemoryUsage, flat_bytes, open_device
from xgraph.vulkan.kernel import PUSH_WORDS, Kernel, Place, Target
from xgraph.vulkan.pipelines import Pipelines
from xgraph.vulkan.spirv import Lanes, Operand

Storage: TypeAlias = Literal["buffer", "texture"]

#: The four-channel VkFormat of each dtype.
_FORMATS = {"float32": 109, "float16": 97, "int32": 108, "int8": 42, "uint8": 41}


class Tensor(DeviceTensor):
    """Any session on the same device takes it as an input, or through `bind` as an output.

    A buffer holds the elements in row-major order. A texture takes the shape as [..., height,
    width, channels], and holds four channels in each texel.
    """

    def __init__(self, device: Device, shape: Ints, dtype: DType, storage: Storage) -> None:
        if storage not in ("buffer", "texture"):
            raise Error(f"storage must be 'buffer' or 'texture', not {storage!r:.40}")
        self.shape, self.dtype, self.storage, self.owner = shape, dtype, storage, device
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.contents = (
            Memory(device, self.nbytes) if storage == "buffer" else Texture(device, shape, dtype)
        )

    @property
    def device(self) -> str:
        return f"vulkan:{self.owner.info.index}"

    def numpy(self) -> Array:
        """Downloads the data."""
        array, memory = np.empty(self.shape, self.dtype), self.contents
        if isinstance(memory, Texture):
            texture, memory = memory, Memory(self.owner, self.nbytes)
            texture.convert("from", memory.address)
        self.owner.download(memory, flat_bytes(array))
        return array

    def write(self, array: npt.ArrayLike) -> None:
        """Replaces the data, so that a bound call sees new values."""
        given = _as_array(array, self.dtype)
        if given.shape != self.shape:
            raise Error(f"{self!r} cannot take an array of shape {given.shape}")
        contents = self.contents
        memory = contents if isinstance(contents, Memory) else Memory(self.owner, self.nbytes)
        self.owner.upload(memory, [(0, flat_bytes(np.ascontiguousarray(given)))])
        if isinstance(contents, Texture):
            contents.convert("to", memory.address)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a device tensor cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)}, {self.storage} on {self.device}>"


def upload(array: npt.ArrayLike, device: str = "vulkan", *, storage: Storage = "buffer") -> Tensor:
    """A copy of the array on a device."""
    given = _as_array(array, None)
    tensor = Tensor(_named(device), given.shape, given.dtype, storage)
    tensor.write(given)
    return tensor


def zeros(
    shape: int | Sequence[int],
    dtype: npt.DTypeLike = np.float32,
    device: str = "vulkan",
    *,
    storage: Storage = "buffer",
) -> Tensor:
    """A tensor to bind as an output."""
    try:
        array = np.zeros(shape, dtypes.as_dtype(dtype))
    except (TypeError, ValueError, MemoryError) as error:
        raise Error(f"cannot make a tensor of shape {shape!r:.60}: {error}") from None
    return upload(array, device, storage=storage)


def memory_usage(device: str = "vulkan") -> MemoryUsage:
    """What all sessions and tensors hold on a device, staging memory included."""
    return _named(device).usage()


def _named(device: str) -> Device:
    match = re.fullmatch(r"vulkan(?::([0-9]{1,9}))?", str(device))
    if not match:
        raise Error(f"the device must be 'vulkan' or like 'vulkan:1', not {device!r:.40}")
    return open_device(int(match[1] or 0))


def _as_array(given: npt.ArrayLike, dtype: DType | None) -> Array:
    if not hasattr(given, "__array__"):
        return dtypes.from_python(given, dtype)
    array = np.asarray(given)
    dtype = dtypes.as_dtype(array.dtype) if dtype is None else dtype
    converted = array if array.dtype == dtype else dtypes.exactly(array, dtype)
    if converted is None or dtype == dtypes.INT4:
        raise Error(f"a device tensor of {dtype} cannot hold this {array.dtype} array")
    return converted


class Texture:
    """A 3-D image: width, height, and the other axes times the blocks of four channels."""

    _lock = threading.Lock()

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
        kernel = Kernel(target, f"{direction}_texture_{view.dtype}", 128)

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
        dispatch = kernel.dispatch("texture", -(-count // 128))
        with self._lock:
            pipelines = _converters(self._device)
            pipelines.compile([dispatch.shader])
        command = commands.encode([[dispatch]], pipelines, lambda _: address)
        command["texture"] = int(self._handle)
        _vulkan.run(commands.record(self._device, command))


_converters = functools.cache(Pipelines)
