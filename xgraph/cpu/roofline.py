"""Measures what this processor can do at best."""

from __future__ import annotations

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from xgraph import _native
from xgraph.builder import Builder
from xgraph.cpu import machine
from xgraph.cpu.backend import CpuBackend
from xgraph.runtime.backend import Options, Roofline

_SAMPLES = 25


def peak_flops(threads: int = 1, dtype: str = "float32", isa: str | None = None) -> float:
    """Operations per second when these threads multiply and add in registers alone."""
    chosen = machine.choose_isa(isa)

    def typical_rate(_: int) -> float:
        rates = [
            _native.peak_rate(chosen.number, chosen.dot(dtype, "matrix").number)
            for _ in range(_SAMPLES)
        ]
        return float(np.quantile(rates, 0.75))

    threads = min(threads, machine.default_threads())
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(typical_rate, range(threads)))


def _bandwidth(isa: str, threads: int, size: int) -> float:
    """Bytes per second, by the faster of reading alone and of reading and writing."""
    best = 0.0
    for writes in False, True:
        data = np.ones((threads, size // threads // (8 if writes else 4)), np.float32)
        builder = Builder()
        x = builder.input("x", data.shape)
        y = -x if writes else x.sum(1)
        backend = CpuBackend(Options(threads, "float32", None, True), isa)
        backend.open(builder.output("y", y).build(), {})
        executable = backend.executable({})
        arrays, runs = ([data], [np.ones(y.dims, np.float32)]), max((16 << 20) // size, 1)
        best = max(best, size * runs / min(executable.time(*arrays, runs, False) for _ in range(3)))
    return best


@functools.cache
def measure(isa: str, threads: int) -> Roofline:
    flops = {dtype: peak_flops(threads, dtype, isa) for dtype in machine.isas()[isa].dtypes}
    # (The largest set that a level holds, and a set well inside it.)
    l2 = machine.l2_size() * threads
    levels = (
        (threads << 16, threads << 15),
        (l2, l2 // 4),
        (l2 + (32 << 20), 4 * l2),
        (math.inf, 256 << 20),
    )
    return Roofline(flops, tuple((limit, _bandwidth(isa, threads, size)) for limit, size in levels))
