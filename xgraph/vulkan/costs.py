"""Cautious estimates of time, by which a run is cut into submissions that no driver resets."""

from __future__ import annotations

from xgraph.compiler.lower.primitives import Primitive
from xgraph.ir.dims import Dim
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import Dispatch

#: Operations in a nanosecond: of each core where the device counts those, else of a whole device.
_CORE_RATE, _UNKNOWN_RATE, _SOFTWARE_RATE = 50, 50, 2
_MATRIX_SPEEDUP = 4
#: The operations that take as long as moving one byte.
_BYTE_OPERATIONS = 10
_START_NANOSECONDS = 5000


def nanoseconds(info: DeviceInfo, dispatch: Dispatch, primitive: Primitive | None = None) -> Dim:
    """Each dispatch of a primitive is charged with all of its arithmetic."""
    rate = _SOFTWARE_RATE if info.kind == "cpu" else info.cores * _CORE_RATE or _UNKNOWN_RATE
    if dispatch.arithmetic == "float16" and info.kind != "cpu":
        rate *= _MATRIX_SPEEDUP
    if primitive is None:
        work = _BYTE_OPERATIONS * sum(buffer.size for buffer in dispatch.buffers)
    else:
        views = [*primitive.reads(), *primitive.writes()]
        moved = sum(
            view.without_repeats(len(view.shape)).size * view.dtype.itemsize for view in views
        )
        work = primitive.flops + _BYTE_OPERATIONS * moved
    return work // rate + _START_NANOSECONDS
