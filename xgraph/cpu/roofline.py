"""Measures what this processor can do at best."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xgraph import _native
from xgraph.builder import Builder
from xgraph.cpu import machine
from xgraph.cpu.backend import CpuBackend
from xgraph.cpu.cores import default_threads, l2_size
from xgraph.graph import Graph
from xgraph.ir.dtypes import FLOAT32, Array
from xgraph.runtime.backend import Options, Roofline, working_sets
from xgraph.runtime.weights import Weights
from xgraph.value import Value

_SAMPLES = 25
#: Working sets are whole blocks of this many floats.
_BLOCK = 4096
_LARGEST_SET = 256 << 20
#: What one sample moves at the least, and what all samples of one size do.
_SAMPLE_BYTES, _PROBE_BYTES = 4 << 20, 96 << 20
_Ports: TypeAlias = tuple[list[Array], list[Array]]


class _Probe(NamedTuple):
    graph: Graph
    #: Its inputs and outputs for a count of blocks.
    ports: Callable[[int], _Ports]
    #: What it moves in each block.
    floats: int = _BLOCK


def peak_flops(threads: int = 1, dtype: str = "float32", isa: str | None = None) -> float:
    """Operations per second when these threads multiply and add in registers alone."""
    chosen = machine.choose_isa(isa)

    def typical_rate(_: int) -> float:
        rates = [
            _native.peak_rate(chosen.number, chosen.dot(dtype, "matrix").number)
            for _ in range(_SAMPLES)
        ]
        return float(np.quantile(rates, 0.9))

    threads = min(threads, default_threads())
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(typical_rate, range(threads)))


def _probes(memory: Array, panel: int) -> list[_Probe]:
    """Ways to stream memory, of which none is the fastest everywhere."""

    def graph(function: Callable[..., Value], *shapes: tuple[Any, ...]) -> Graph:
        builder = Builder()
        inputs = [builder.input(f"x{i}", shape) for i, shape in enumerate(shapes)]
        return builder.output("y", function(*inputs)).build()

    def elementwise(function: Callable[..., Value], operands: int) -> _Probe:
        width = _BLOCK // (operands + 1) // panel * panel

        def ports(count: int) -> _Ports:
            used = memory.reshape(-1)[: (operands + 1) * count * width]
            *sources, result = used.reshape(-1, count, width)
            return sources, [result]

        return _Probe(graph(function, *[("n", width)] * operands), ports, (operands + 1) * width)

    def filled(count: int) -> _Ports:
        return [np.ones((count, 1), np.float32)], [memory[:count]]

    def summed(count: int) -> _Ports:
        return [memory[:count]], [np.ones(count, np.float32)]

    def multiplied(count: int) -> _Ports:
        matrices = memory[:count].reshape(count, -1, panel)
        return [vector, matrices], [np.ones((count, 1, panel), np.float32)]

    vector = np.ones((1, _BLOCK // panel), np.float32)
    return [
        _Probe(graph(lambda x: x.sum(1), ("n", _BLOCK)), summed),
        _Probe(graph(operator.matmul, vector.shape, ("n", _BLOCK // panel, panel)), multiplied),
        _Probe(graph(lambda x: x.broadcast_to(("n", _BLOCK)), ("n", 1)), filled),
        elementwise(lambda x: x.copy(), 1),
        elementwise(operator.neg, 1),
        elementwise(operator.add, 2),
    ]


def _bandwidths(isa: str, threads: int, sizes: Sequence[int]) -> list[float]:
    """Bytes per second in a working set of each size, by the fastest probe."""
    if not sizes:
        return []
    memory = Weights().allocate((max(sizes) // (4 * _BLOCK) + 1, _BLOCK), FLOAT32)
    memory[...] = 1
    best = [0.0] * len(sizes)
    dot = machine.isas()[isa].dot("float32")
    for graph, ports, floats in _probes(memory, dot.vectors * dot.lanes):
        backend = CpuBackend(Options(threads, "float32", None, True), isa)
        backend.open(graph, {})
        for index, size in enumerate(sizes):
            count, runs = max(size // (4 * _BLOCK), 1), max(_SAMPLE_BYTES // size, 1)
            executable, arrays = backend.executable({"n": count}), ports(count)
            repeats = min(max(_PROBE_BYTES // size, 1 + (size < _LARGEST_SET // 2)), 6)
            seconds = min(executable.time(*arrays, runs, False) for _ in range(repeats))
            best[index] = max(best[index], 4 * floats * count * runs / seconds)
        backend.close()
    return best


@functools.cache
def measure(isa: str, threads: int) -> Roofline:
    flops = {dtype: peak_flops(threads, dtype, isa) for dtype in sorted(machine.isas()[isa].dtypes)}
    cores = min(threads, default_threads())
    sizes = working_sets(cores * 4 * _BLOCK, _LARGEST_SET)
    # Each core has caches of its own, but a run that short would not wake the threads.
    shares = [size // cores for size in sizes if size <= cores * l2_size(cores)]
    rates = [cores * rate for rate in _bandwidths(isa, 1, shares)]
    rates += _bandwidths(isa, threads, sizes[len(shares) :])
    return Roofline.of(flops, dict(zip(sizes, rates, strict=True)))
