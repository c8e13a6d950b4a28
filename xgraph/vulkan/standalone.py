"""Programs that no graph describes, such as those that pack weights or convert a texture."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from xgraph import _native
from xgraph.compiler.lower.view import Buffer, View
from xgraph.compiler.program import Signature
from xgraph.ir.dtypes import INT32, UINT8, DType
from xgraph.ir.node import Ints
from xgraph.vulkan import costs
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.encode import Timing, encode
from xgraph.vulkan.kernels.elementwise import copy
from xgraph.vulkan.runtime.device import Memory, Workspace
from xgraph.vulkan.runtime.pipelines import Pipelines

#: A program needs an output.
_SIGNATURE = Signature([], [(UINT8, (0,))])


def standalone(
    pipelines: Pipelines,
    dispatches: Sequence[Dispatch],
    places: Mapping[Buffer, Any],
) -> _native.Bound:
    """A call that runs the dispatches together. Their buffers are constants, at these places."""
    device = pipelines.device
    pipelines.compile(dispatch.shader for dispatch in dispatches)
    timings = {d: Timing(0, costs.nanoseconds(device.info, d)) for d in dispatches}

    code, constants = encode(_SIGNATURE, [dispatches], timings, places, pipelines)
    return Workspace(device).load(code, constants, _SIGNATURE.dtypes).bind((), (0,))


def copier(pipelines: Pipelines, size: int) -> _native.Bound:
    """A call that copies `size` bytes from one buffer of its own to another."""
    device = pipelines.device
    ends = [scratch_view(INT32, (size // 4,)) for _ in range(2)]
    places = {view.buffer: Memory(device, size).whole() for view in ends}
    return standalone(pipelines, [copy(Target(device.info), *ends)], places)


def scratch_view(dtype: DType, shape: Ints) -> View:
    """Of a buffer that `standalone` will be given a place for."""
    return View.dense(Buffer("constant", math.prod(shape) * dtype.itemsize), dtype, shape)
