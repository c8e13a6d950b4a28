"""PyTorch's tensors as NumPy arrays, and back."""

from __future__ import annotations

import torch

from xgraph.errors import Error
from xgraph.formats.foreign import require
from xgraph.ir import dtypes
from xgraph.ir.dlpack import from_dlpack
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints


def dtype_of(tensor: torch.Tensor) -> DType:
    """The dtype in which a graph holds a tensor. For float64, see `formats.float64`."""
    require(tensor.layout == torch.strided, "sparse tensors are not supported")
    if tensor.dtype == torch.float64:
        return dtypes.FLOAT32
    dtype = dtypes.BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    if dtype not in dtypes.ANY:
        raise Error(f"tensors of type {tensor.dtype} are not supported")
    assert dtype is not None
    return dtype


def array_of(tensor: torch.Tensor) -> Array:
    """It shares the tensor's memory. `Tensor.numpy` would also fix that memory's size for good."""
    require(not tensor.is_meta, "a tensor on the meta device has no contents")
    return from_dlpack(tensor.detach().cpu().resolve_neg())


def tensor_of(array: Array) -> torch.Tensor:
    if array.dtype == dtypes.BFLOAT16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def memory_order(tensor: torch.Tensor) -> Ints:
    """The axes, from the one with the longest stride on. It adds no guard on a symbolic size."""
    strides = [n if isinstance(n, int) else n.node.hint for n in tensor.stride()]
    if None in strides:
        return tuple(range(tensor.ndim))
    # The stride of a single element says nothing, so such an axis stays in its place.
    moving = [i for i, size in enumerate(tensor.shape) if not (isinstance(size, int) and size == 1)]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(ordered) if axis in moving else axis for axis in range(tensor.ndim))
