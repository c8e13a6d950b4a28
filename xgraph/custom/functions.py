"""Finds the address of a C function that ctypes, cffi or Numba holds."""

from __future__ import annotations

import ctypes
import importlib
from typing import Any

from xgraph import system
from xgraph.errors import Error

_PARAMETERS = "tensors", "integers", "floats", "first", "end"


class FunctionAddress(int):
    """It keeps the function alive."""

    function: Any


def address_of(function: Any) -> FunctionAddress:
    pointer = getattr(function, "ctypes", function)  # Numba's `cfunc` has one.
    if isinstance(pointer, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        number, parameters = ctypes.cast(pointer, ctypes.c_void_p).value, pointer.argtypes
        returns_status = pointer.restype is not None
    elif type(function).__module__ == "_cffi_backend":
        ffi = importlib.import_module("cffi").FFI()
        if not isinstance(function, ffi.CData) or (kind := ffi.typeof(function)).kind != "function":
            raise Error(f"cpu= must be a function, not {function!r:.60}")
        number, parameters = int(ffi.cast("uintptr_t", function)), kind.args
        returns_status = kind.result.kind != "void"
        # cffi unloads a library that is collected, even while its functions are held.
        system.keep_loaded(number)
    else:
        raise Error(
            f"cpu= must be a C function from ctypes, cffi or numba.cfunc, not {function!r:.60}"
        )
    if not number:
        raise Error("cpu= is a null pointer")
    if not returns_status or len(parameters or _PARAMETERS) != len(_PARAMETERS):
        raise Error(f"cpu= must take ({', '.join(_PARAMETERS)}) and return an int32 status")
    address = FunctionAddress(number)
    address.function = function
    return address
