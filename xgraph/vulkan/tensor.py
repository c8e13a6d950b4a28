"""`Tensor`: data that stays on a device between runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from xgraph.errors import Error
from xgraph.ir import dtypes
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints
from xgraph.runtime.backend import DeviceTensor
from xgraph.vulkan.runtime.device import Device, Memory, MemoryUsage, flat_bytes, open_device
from xgraph.vulkan.texture import Texture

Storage: TypeAlias = Literal["buffer", "texture"]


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

    def as_buffer(self) -> Memory:
        """Its own memory, or new room for a texture's elements."""
        contents = self.contents
        return contents if isinstance(contents, Memory) else Memory(self.owner, self.nbytes)

    def numpy(self) -> Array:
        """Downloads the data."""
        array, memory = np.empty(self.shape, self.dtype), self.as_buffer()
        if isinstance(self.contents, Texture):
            self.contents.converter("from", memory)()
        self.owner.download(memory, flat_bytes(array))
        return array

    def write(self, array: npt.ArrayLike) -> None:
        """Replaces the data, so that a bound call sees new values."""
        given = _as_array(array, self.dtype)
        if given.shape != self.shape:
            raise Error(f"{self!r} cannot take an array of shape {given.shape}")
        memory = self.as_buffer()
        self.owner.upload(memory, [(0, flat_bytes(np.ascontiguousarray(given)))])
        if isinstance(self.contents, Texture):
            self.contents.converter("to", memory)()

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a device tensor cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)}, {self.storage} on {self.device}>"


def upload(array: npt.ArrayLike, device: str = "vulkan", *, storage: Storage = "buffer") -> Tensor:
    """A copy of the array on a device."""
    given = _as_array(array, None)
    tensor = Tensor(open_device(device), given.shape, given.dtype, storage)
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
    return open_device(device).usage()


def _as_array(given: npt.ArrayLike, dtype: DType | None) -> Array:
    if type(given) in dtypes.PYTHON_TYPES:
        return dtypes.from_python(given, dtype)
    array = dtypes.as_array(given)
    dtype = dtypes.as_dtype(array.dtype) if dtype is None else dtype
    converted = array if array.dtype == dtype else dtypes.exactly(array, dtype)
    if converted is None or dtype == dtypes.INT4:
        raise Error(f"a device tensor of {dtype} cannot hold this {array.dtype} array")
    return converted
