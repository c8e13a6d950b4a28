"""Imports DLPack tensors, those of bfloat16 too, which NumPy refuses."""

from __future__ import annotations

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

#: By a capsule's name, where `dl_tensor.dtype` lies in it: a code, then a number of bits.
_DTYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_BFLOAT16, _UINT16 = bytes([4, 16]), bytes([1, 16])

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(tensor: Any) -> npt.NDArray[Any]:
    exporter = _Exporter(tensor)
    array = np.from_dlpack(exporter)
    return array.view(ml_dtypes.bfloat16) if exporter.is_bfloat16 else array


class _Exporter:
    """Describes bfloat16 as uint16. Each export has a description of its own."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.is_bfloat16 = tensor, False

    def __dlpack__(self, /, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        if (name := _name_of(capsule)) in _DTYPE_OFFSETS:
            dtype = _address_in(capsule, name) + _DTYPE_OFFSETS[name]
            self.is_bfloat16 = ctypes.string_at(dtype, 2) == _BFLOAT16
            if self.is_bfloat16:
                ctypes.memmove(dtype, _UINT16, 2)
        return capsule
