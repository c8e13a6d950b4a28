"""Finds out whether a device spreads a cooperative matrix over lanes in a way that we know.

Vulkan leaves that layout open, so a shader reports it. Two are known: "quads", which NVIDIA's
matrix units have, and "columns", which lavapipe has. There each of eight lanes holds a column.
"""

from __future__ import annotations

import functools

import numpy as np

from xgraph.ir.dtypes import INT32, UINT8, Array
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import Target
from xgraph.vulkan.runtime.device import Device, Memory
from xgraph.vulkan.runtime.pipelines import Pipelines
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Operand
from xgraph.vulkan.standalone import scratch_view, standalone

#: By the lanes of a subgroup: the side of the sums, and the terms of float16 and of int8.
_SHAPES = {32: (16, {"float16": 16, "int8": 32}), 8: (8, {"float16": 8, "int8": 8})}
_SUMS_IN_LANE, _MOST_IN_LANE = 8, 16


def has_fragments(device: Device, dtype: str) -> bool:
    return _has_fragments(device, device.info, dtype)


@functools.cache
def _has_fragments(device: Device, info: DeviceInfo, dtype: str) -> bool:
    if info.tier == "plain" or info.subgroup_size not in _SHAPES or not info.subgroup_operations:
        return False
    side, terms = _SHAPES[info.subgroup_size]
    depth = info.matrix_int8_terms if dtype == "int8" else info.matrix_shape[2]
    if (*info.matrix_shape[:2], depth) != (side, side, terms[dtype]):
        return False
    found = _measured(device, dtype, side, depth)
    expected = _expected(info.subgroup_size, side * depth // info.subgroup_size)
    return all(
        np.array_equal(x[..., : y.shape[-1]], y) for x, y in zip(found, expected, strict=True)
    )


def _expected(lanes: int, terms_in_lane: int) -> list[Array]:
    """For both operands and the sums, [row or column, lane, component]."""

    def of(count: int) -> Array:
        lane, i = np.indices((lanes, count))
        return np.array([i, lane]) if lanes == 8 else _in_quads(lane, i, count // 4)

    return [of(terms_in_lane), of(terms_in_lane)[::-1], of(_SUMS_IN_LANE)]


def _in_quads(lane: Array, i: Array, packed: int) -> Array:
    """Four lanes share two rows. Each has two runs of `packed` neighbours in both."""
    run = i // packed
    return np.array([lane // 4 + run // 2 * 8, (run % 2 * 4 + lane % 4) * packed + i % packed])


def _measured(device: Device, dtype: str, side: int, depth: int) -> Array:
    lanes = device.info.subgroup_size
    found = np.empty((3, 2, lanes, _MOST_IN_LANE), INT32)
    view, memory = scratch_view(INT32, found.shape), Memory(device, found.nbytes)
    kernel = Kernel(Target(device.info), f"fragment_layout_{dtype}", lanes, SIDE=side, DEPTH=depth)

    @kernel.hook
    def report(*arguments: Operand) -> None:
        *place, index = arguments
        has_room = kernel.below(place[-1], _MOST_IN_LANE)
        kernel.write(view, Place([(x, 1) for x in place], 1, has_room), [index])

    dispatch = kernel.dispatch("layout", 2, dtype, matrices=True)
    standalone(Pipelines(device), [dispatch], {view.buffer: memory.whole()})()
    device.download(memory, found.reshape(-1).view(UINT8))
    return found
