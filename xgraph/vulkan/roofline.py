"""Measures a device's peak arithmetic and bandwidth."""

from __future__ import annotations

import functools
import math
import time

import numpy as np

from xgraph import _native
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.runtime.backend import Roofline
from xgraph.vulkan.dispatch import Target
from xgraph.vulkan.runtime.device import Device, Memory
from xgraph.vulkan.runtime.pipelines import Pipelines
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.standalone import copier, scratch_view, standalone

_CHAINS = 8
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
        info.max_buffer_bytes, info.memory_bytes // 8, 1 << (26 if info.kind == "cpu" else 30)
    )
    cached, streamed = (_bandwidth(device, pipelines, size) for size in (largest // 64, largest))
    return Roofline(flops, ((largest / 32, max(cached, streamed)), (math.inf, streamed)))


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


def _bandwidth(device: Device, pipelines: Pipelines, size: int) -> float:
    """Bytes read and written per second, by a copy within `size` bytes."""
    return size / _fastest(copier(pipelines, size // 2), 1 if device.info.kind == "cpu" else 8)
