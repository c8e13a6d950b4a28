"""Tells whether a module's weights have changed, without reading them on every call.

A tensor's version counter misses writes through `.data`, and inference tensors have none. So each
storage is *marked* as copy-on-write, with no second owner. PyTorch clears that mark, and copies
nothing, before anything may write there. A digest then tells whether anything did.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
import xxhash

from xgraph import system
from xgraph.forking import released_in_child
from xgraph.formats.pytorch.tensors import dtype_of

_is_marked = torch._C._is_cow_tensor
_address_of = torch.Tensor.const_data_ptr
#: A storage has these owners when nothing shares it: its tensor, and its Python object.
_SOLE_OWNERS = 2


class _Markings:
    """Graphs may share a weight, so one that marks it again must not hide a write from the rest."""

    def __init__(self) -> None:
        self.count = 0
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._numbers = weakref.WeakKeyDictionary()
        self._lock = released_in_child(threading.Lock())

    def mark(self, tensor: torch.Tensor) -> int | None:
        """A number that stays the same until PyTorch may write, or None if others can write too."""
        storage = tensor.untyped_storage()
        with self._lock:
            if _is_marked(tensor) and storage in self._numbers:
                return self._numbers[storage]
            if _is_exposed(storage):
                return None
            try:
                torch._lazy_clone(tensor.detach())
            except RuntimeError:  # The memory is another library's, or shared between processes.
                return None
            self._numbers[storage] = self.count = self.count + 1
            return self.count


_markings = _Markings()


def _is_exposed(storage: torch.UntypedStorage) -> bool:
    """Whether NumPy may have a view of it, which is what makes a storage fixed in size."""
    return not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > _SOLE_OWNERS


def _leave_files(tensors: Sequence[torch.Tensor]) -> None:
    """Moves weights that are mapped from a checkpoint to PyTorch's memory, which can be marked."""
    mappings = system.private_file_mappings()
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage.resizable() or _is_exposed(storage):
            continue
        if any(_address_of(tensor) in mapping for mapping in mappings):
            storage._swap_data_ptr_(storage.clone())


class _Weight:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.address, self.marking = _address_of(tensor), _markings.mark(tensor)
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        count = tensor.numel() and 1 + sum((size - 1) * stride for size, stride in axes)
        # PyTorch's own ways to an array would clear the mark, and add an owner.
        self._memory = (ctypes.c_char * (count * tensor.itemsize)).from_address(self.address)
        self._memory.storage = tensor.untyped_storage()
        dtype = np.float64 if tensor.dtype == torch.float64 else dtype_of(tensor)
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        self.array = np.ndarray(tensor.shape, dtype, self._memory if count else None, 0, strides)
        self._digest = xxhash.xxh3_128_digest(self._memory)

    def has_changed(self, tensor: torch.Tensor) -> bool:
        if _address_of(tensor) != self.address:
            return True
        marking = _markings.mark(tensor)
        if marking is None or marking != self.marking:
            if xxhash.xxh3_128_digest(self._memory) != self._digest:
                return True
            self.marking = marking
        return False


class Weights:
    """The memory of tensors, which a graph may use without a copy until they change."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        _leave_files(tensors)
        self._weights = list(map(_Weight, tensors))
        self._addresses = [weight.address for weight in self._weights]
        self._checked_at = -1
        self.arrays = [weight.array for weight in self._weights]

    def changes(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """The positions of those tensors that no longer hold what the arrays held at first."""
        if (
            all(map(_is_marked, tensors))
            and list(map(_address_of, tensors)) == self._addresses
            and self._checked_at == _markings.count
        ):
            return []
        count, pairs = _markings.count, zip(self._weights, tensors, strict=True)
        changed = [i for i, (weight, tensor) in enumerate(pairs) if weight.has_changed(tensor)]
        self._checked_at = -1 if changed else count
        return changed
