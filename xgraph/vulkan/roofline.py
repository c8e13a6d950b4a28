"""Measures a device's peak arithmetic and bandwidth."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Sequence

import numpy as np

from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.runtime.backend import Roofline, working_sets
from xgraph.vulkan.dispatch import Target
from xgraph.vulkan.fragments import has_fragments
from xgraph.vulkan.kernels.elementwise import copy
from xgraph.vulkan.kernels.items import each_item
from xgraph.vulkan.runtime.device import Device, Memory, Resident
from xgraph.vulkan.runtime.pipelines import Pipelines
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Operand
from xgraph.vulkan.standalone import scratch_view, standalone

_CHAINS, _ROWS_READ, _SAMPLES = 8, 16, 3
_SMALLEST_SET = 1 << 20
_PEAK_SECONDS = 0.1
#: An idle H200 runs at a sixth of its clock, and needs 0.35 s of full load to raise it.
_WAKING_SECONDS = 0.8


@functools.cache
def measure(device: Device) -> Roofline:
    info, pipelines = device.info, Pipelines(device)
    first = _peak(pipelines, "float32", _PEAK_SECONDS if info.kind == "cpu" else _WAKING_SECONDS)
    flops = dict.fromkeys(("float32", "float16", "int8"), first)
    # A software device has no matrix units, and would compute the repeated product only once.
    has_units = info.tier != "plain" and info.kind != "cpu"
    if has_units:
        flops["float16"] = _peak(pipelines, "float16_matrix", _PEAK_SECONDS)
    if has_units and has_fragments(device, "int8"):
        flops["int8"] = _peak(pipelines, "int8_matrix", _PEAK_SECONDS)
    elif info.integer_dot:
        flops["int8"] = _peak(pipelines, "int8", _PEAK_SECONDS)
    largest = min(
        info.max_buffer_bytes, info.memory_bytes // 8, 1 << (25 if info.kind == "cpu" else 30)
    )
    sizes = working_sets(_SMALLEST_SET, largest // _SMALLEST_SET * _SMALLEST_SET)
    ends = Memory(device, largest).whole(), Memory(device, largest // 2).whole()
    return Roofline.of(flops, {size: _bandwidth(pipelines, ends, size) for size in sizes})


def wake(device: Device) -> None:
    """Loads a GPU until it is back at the clock at which its limits were measured."""
    if device.info.kind != "cpu":
        enough = 0.95 * measure(device).flops["float32"]
        _peak(Pipelines(device), "float32", _WAKING_SECONDS, enough)


def _peak(pipelines: Pipelines, arithmetic: str, seconds: float, enough: float = math.inf) -> float:
    """The most operations a second that the device reaches within this time."""
    device = pipelines.device
    info, target = device.info, Target(device.info)
    threads, groups = target.threads(256), 8 * target.cores
    rounds = 64 if info.kind == "cpu" else 8192
    shape = dict(zip("MNK", info.matrix_shape, strict=True)) if "matrix" in arithmetic else {}
    if arithmetic == "int8_matrix":
        shape["K"] = info.matrix_int8_terms
    kernel = Kernel(target, f"peak_{arithmetic}", threads, ROUNDS=rounds, CHAINS=_CHAINS, **shape)
    seeds, results = scratch_view(INT32, (threads,)), scratch_view(FLOAT32, (threads,))
    kernel.define("seed", lambda thread: kernel.read(seeds, Place([(thread, 1)]))[0])
    kernel.define("keep", lambda thread, x: kernel.write(results, Place([(thread, 1)]), [x]))
    dispatch = kernel.dispatch("peak", groups, matrices=bool(shape))
    places = {view.buffer: Memory(device, 4 * threads).whole() for view in (seeds, results)}
    device.upload(places[seeds.buffer].memory, [(0, np.zeros(4 * threads, np.uint8))])
    work = standalone(pipelines, [dispatch], places)
    products = 4.0 if arithmetic == "int8" else 1.0  # For each thread, in one step.
    if shape:
        products = math.prod(shape.values()) / info.subgroup_size
    operations = 2 * products * _CHAINS * rounds * threads * groups
    best, deadline = 0.0, time.perf_counter() + seconds
    while not best or (best < enough and time.perf_counter() < deadline):
        best = max(best, 2 * operations / work.time(2))
    return best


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
