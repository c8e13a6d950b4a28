"""Checks and converts the arrays that callers hand to a session."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xgraph.errors import Error
from xgraph.graph import NamedValue, Port
from xgraph.ir import dtypes
from xgraph.ir.node import Ints
from xgraph.runtime.backend import Data, DeviceTensor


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


def converted(port: NamedValue, given: Any, kind: str = "input") -> Data:
    """An input as kernels read it. It is copied only if its dtype or layout is another."""
    try:
        if isinstance(given, DeviceTensor):
            if given.dtype != port.dtype:
                raise Error(f"it must be {port.dtype}, not {given.dtype}")
            return given
        if type(given) in dtypes.PYTHON_TYPES:
            return dtypes.from_python(given, port.dtype)
        array = dtypes.as_array(given)
        if array.dtype.kind in "OSTU":
            hint = "; to name inputs, use run()" * isinstance(given, Mapping)
            raise Error(f"expected an array of numbers, not {given!r:.60}{hint}")
        if array.dtype != port.dtype and not _is_lossless(array.dtype, port):
            raise Error(
                f"it must be {port.dtype}, and {array.dtype} could lose precision or meaning;"
                " convert it with astype()"
            )
        flags = array.flags
        if array.dtype == port.dtype and flags.c_contiguous and flags.aligned:
            return array
        return np.array(array, port.dtype, order="C")
    except (Error, MemoryError) as error:
        raise Error(f"{kind} {port.name!r}: {error}") from None


def _is_lossless(dtype: dtypes.DType, port: NamedValue) -> bool:
    if port.quant is not None or dtype.kind in "Mm":
        return dtype.newbyteorder("=") == port.dtype
    # NumPy calls some conversions to bfloat16 safe although they round.
    same_width = dtype.itemsize == port.dtype.itemsize > 1 and dtype.newbyteorder("=") != port.dtype
    return np.can_cast(dtype, port.dtype, "safe") and not same_width


def all_shared(ports: Sequence[Port], given: Mapping[str, Any], kind: str) -> list[Data]:
    """The inputs or the outputs to bind, in the order of the ports."""
    pairs = zip(ports, by_name(ports, given, kind), strict=True)
    return [_shared(port, array, kind) for port, array in pairs]


def _shared(port: Port, given: Any, kind: str) -> Data:
    """An input or output to bind: the caller's own memory, which must suit kernels as it is."""
    array: Any = given
    suits = isinstance(given, DeviceTensor)
    if not suits and type(given) not in dtypes.PYTHON_TYPES:
        try:
            array, again = dtypes.as_array(given), dtypes.as_array(given)
        except Error as error:
            raise Error(f"{kind} {port.name!r}: {error}") from None
        flags = array.flags
        suits = flags.c_contiguous and flags.aligned and (kind == "input" or flags.writeable)
        # Some containers convert by copying, and would never see a run.
        suits = suits and (np.may_share_memory(array, again) or not array.size)
    if not suits or array.dtype != port.dtype:
        raise Error(
            f"{kind} {port.name!r}: a bound array must be {port.dtype}, C-contiguous and aligned"
            f"{', and writable' * (kind == 'output')}, since it is used without a copy"
        )
    return array


def check_shapes(
    ports: Sequence[Port], shapes: Sequence[Ints | None], outputs: Sequence[Data]
) -> None:
    for port, shape, output in zip(ports, shapes, outputs, strict=False):
        if shape is None:
            raise Error(f"output {port.name!r} cannot be bound: only a run finds its size")
        if output.shape != shape:
            raise Error(f"output {port.name!r} must have shape {shape}, not {output.shape}")


def check_outputs(
    ports: Sequence[Port],
    shapes: Sequence[Ints | None],
    outputs: Sequence[Data],
    inputs: Sequence[Data],
) -> None:
    check_shapes(ports, shapes, outputs)
    spans = [(*_span(data), -1) for data in inputs]
    spans += [(*_span(data), position) for position, data in enumerate(outputs)]
    # Of the spans so far, the one that ends last is the one that the next could overlap.
    reached, holder = -math.inf, -1
    for start, end, position in sorted(spans):
        if start < min(end, reached) and (culprit := max(position, holder)) >= 0:
            raise Error(f"output {ports[culprit].name!r} overlaps an input or another output")
        if end > reached:
            reached, holder = end, position


def _span(data: Data) -> tuple[int, int]:
    """The addresses that data covers. A device tensor has a negative one to itself."""
    if isinstance(data, DeviceTensor):
        return -id(data), 1 - id(data)
    return data.ctypes.data, data.ctypes.data + data.nbytes
