"""Measures a device's peak arithmetic and bandwidth."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Sequence

import numpy as np

from xgraph import _native
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.runtime.backend import Roofline, working_sets
from xgraph.vulkan.dispatch import Target
from xgraph.vulkan.kernels.elementwise import copy
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.runtime.device import Device, Memory, Resident
from xgraph.vulkan.runtime.pipelines import Pipelines
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Operand
from xgraph.vulkan.standalone import scratch_view, standalone

_CHAINS, _ROWS_READ, _SAMPLES = 8, 16, 3
_SMALLEST_SET = 1 << 20
#: An idle GPU slows its clock, so a measurement goes on until it has not improved for this long.
_STEADY_SECONDS = 0.1


@functools.cache
def measure(device: Device) -> Roofline:
    info, pipelines = device.info, Pipelines(device)
    flops = dict.fromkeys(("float32", "float16", "int8"), _peak(device, pipelines, "float32"))
    # A software device has no matrix units, and would compute the repeated product only once.
    if info.tier != "plain" and info.kind != "cpu":
        flops["float16"] = _peak(device, pipelines, "float16")
    if info.integer_dot:
        flops["int8"] = _peak(device, pipelines, "int8")
    largest = min(
        info.max_buffer_bytes, info.memory_bytes // 8, 1 << (25 if info.kind == "cpu" else 30)
    )
    sizes = working_sets(_SMALLEST_SET, largest // _SMALLEST_SET * _SMALLEST_SET)
    ends = Memory(device, largest).whole(), Memory(device, largest // 2).whole()
    return Roofline.of(flops, {size: _bandwidth(pipelines, ends, size) for size in sizes})


def _fastest(work: _native.Bound, repeats: int) -> float:
    """The seconds that the call takes at best."""
    best, improved = math.inf, time.perf_counter()
    while time.perf_counter() - improved < _STEADY_SECONDS:
        seconds = work.time(repeats)
        if seconds < 0.98 * best:
            improved = time.perf_counter()
        best = min(best, seconds)
    return best / repeats


def _peak(device: Device, pipelines: Pipelines, arithmetic: str) -> float:
    info, target = device.info, Target(device.info)
    threads, groups = target.threads(256), 8 * target.cores
    rounds = 64 if info.kind == "cpu" else 8192
    shape = dict(zip("MNK", info.matrix_shape, strict=True)) if arithmetic == "float16" else {}
    kernel = Kernel(target, f"peak_{arithmetic}", threads, ROUNDS=rounds, CHAINS=_CHAINS, **shape)
    seeds, results = scratch_view(INT32, (threads,)), scratch_view(FLOAT32, (threads,))
    kernel.define("seed", lambda thread: kernel.read(seeds, Place([(thread, 1)]))[0])
    kernel.define("keep", lambda thread, x: kernel.write(results, Place([(thread, 1)]), [x]))
    dispatch = kernel.dispatch("peak", groups, arithmetic)
    places = {view.buffer: Memory(device, 4 * threads).whole() for view in (seeds, results)}
    device.upload(places[seeds.buffer].memory, [(0, np.zeros(4 * threads, np.uint8))])
    work = standalone(pipelines, [dispatch], places)
    products = 4.0 if arithmetic == "int8" else 1.0  # For each thread, in one step.
    if shape:
        products = math.prod(shape.values()) / info.subgroup_size
    return 2 * products * _CHAINS * rounds * threads * groups / _fastest(work, 2)


def _bandwidth(pipelines: Pipelines, ends: Sequence[Resident], size: int) -> float:
    """Bytes per second within `size` bytes, by the faster of reading alone and of copying."""
    info = pipelines.device.info
    target, repeats = Target(info), 1 if info.kind == "cpu" else 8
    halves = [scratch_view(INT32, (size // 8,)) for _ in ends]
    rows = scratch_view(FLOAT32, (_ROWS_READ, size // 4 // _ROWS_READ))
    sums = scratch_view(FLOAT32, (size // 16 // _ROWS_READ,))

    def add_up(kernel: Kernel, item: Operand) -> None:
        places = (Place([(row, 1), (item * 4, 1)], 4) for row in range(_ROWS_READ))
        lanes = [lane for place in places for lane in kernel.read(rows, place)]
        total = functools.reduce(functools.partial(kernel.call, "add_float"), lanes)
        kernel.write(sums, Place([(item, 1)]), [total])

    seconds = math.inf
    for dispatch, views in (
        (copy(target, halves[1], halves[0]), halves),
        (each_item(target, "read", sums.size, add_up), (rows, sums)),
    ):
        places = {view.buffer: end for view, end in zip(views, ends, strict=True)}
        work = standalone(pipelines, [dispatch], places)
        seconds = min(seconds, *(work.time(repeats) / repeats for _ in range(_SAMPLES)))
    return size / seconds
