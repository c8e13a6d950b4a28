"""Checks and converts the arrays that callers hand to a session."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xgraph.backend import Data, DeviceTensor
from xgraph.errors import Error
from xgraph.graph import Port
from xgraph.ir import dtypes
from xgraph.ir.node import Ints

_PYTHON_TYPES = bool, int, float, list, tuple


def by_name(ports: Sequence[Port], given: Mapping[str, Any], kind: str) -> list[Any]:
    """The values of a dict, in the order of the ports."""
    if not isinstance(given, Mapping):
        raise Error(f"give the {kind}s as a dict from name to array, not a {type(given).__name__}")
    if len(given) != len(ports) or not all(port.name in given for port in ports):
        names = [port.name for port in ports]
        problems = [f"{name!r} is missing" for name in names if name not in given]
        problems += [f"{name!r} is unknown" for name in given if name not in names]
        raise Error(f"{kind} {', '.join(problems)}; the graph's {kind}s are {names}")
    return [given[port.name] for port in ports]


def _as_array(given: Any) -> Any:
    """An array that shares the memory of anything with the buffer protocol or DLPack."""
    if hasattr(given, "__dlpack__") and not hasattr(given, "__array__"):
        return np.from_dlpack(given)
    return np.asarray(memoryview(given) if isinstance(given, bytes) else given)


def converted(port: Port, given: Any) -> Data:
    """An input as kernels read it. It is copied only if its dtype or layout is another."""
    try:
        if isinstance(given, DeviceTensor):
            if given.dtype != port.dtype:
                raise Error(f"it must be {port.dtype}, not {given.dtype}")
            return given
        if type(given) in _PYTHON_TYPES:
            return dtypes.from_python(given, port.dtype)
        array = _as_array(given)
        if array.dtype != port.dtype and not _is_lossless(array.dtype, port):
            raise Error(
                f"it must be {port.dtype}, and {array.dtype} could lose precision or meaning;"
                " convert it with astype()"
            )
        flags = array.flags
        if array.dtype == port.dtype and flags.c_contiguous and flags.aligned:
            return array
        return np.array(array, port.dtype, order="C")
    except (Error, TypeError, ValueError, BufferError, RuntimeError) as error:
        raise Error(f"input {port.name!r}: {error}") from None


def _is_lossless(dtype: dtypes.DType, port: Port) -> bool:
    if port.quant is not None or dtype.kind in "OSUMm":
        return dtype.newbyteorder("=") == port.dtype
    # NumPy calls some conversions to bfloat16 safe although they round.
    same_width = dtype.itemsize == port.dtype.itemsize > 1 and dtype.newbyteorder("=") != port.dtype
    return np.can_cast(dtype, port.dtype, "safe") and not same_width


def shared(port: Port, given: Any, kind: str) -> Data:
    """An input or output to bind: the caller's own memory, which must suit kernels as it is."""
    array: Any = given
    suits = isinstance(given, DeviceTensor)
    if not suits and type(given) not in _PYTHON_TYPES:
        array = _as_array(given)
        flags = array.flags
        suits = flags.c_contiguous and flags.aligned and (kind == "input" or flags.writeable)
    if not suits or array.dtype != port.dtype:
        raise Error(
            f"{kind} {port.name!r}: a bound array must be {port.dtype}, C-contiguous and aligned"
            f"{', and writable' * (kind == 'output')}, since it is used without a copy"
        )
    return array


def check_outputs(
    ports: Sequence[Port], shapes: Sequence[Ints], outputs: Sequence[Data], inputs: Sequence[Data]
) -> None:
    for position, (port, shape, output) in enumerate(zip(ports, shapes, outputs, strict=True)):
        if output.shape != shape:
            raise Error(f"output {port.name!r} must have shape {shape}, not {output.shape}")
        for other in *inputs, *outputs[:position]:
            on_host = isinstance(output, np.ndarray) and isinstance(other, np.ndarray)
            if np.may_share_memory(output, other) if on_host else output is other:
                raise Error(f"output {port.name!r} overlaps an input or another output")
