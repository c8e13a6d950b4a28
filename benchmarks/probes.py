"""Measurements that run once, inside a worker whose engine is already imported."""

import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peer_files
from benchmarks.catalog import Arrays
from benchmarks.engines import Engine, LiteRt, OnnxRuntime, Settings, XGraph
from benchmarks.peer_files import Node

_REPEATS_AT_A_KNOWN_LENGTH = 5


def _timed(work: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def first_result(
    engine: type[Engine], path: Path, inputs: Arrays, settings: Settings
) -> tuple[float, np.ndarray]:
    return _timed(lambda: engine(path, inputs, settings).called(inputs)().copy())


def xgraph_chain(length: int, inputs: Arrays, threads: int) -> tuple[float, np.ndarray]:
    import xgraph as xg

    def work() -> np.ndarray:
        builder = xg.Builder()
        total, step = (builder.input(name, array.shape) for name, array in inputs.items())
        for _ in range(length):
            total = total + step
        graph = builder.output("total", total).build()
        return xg.Session(graph, threads=threads)(*inputs.values())

    return _timed(work)


def peer_chain(
    engine: type[OnnxRuntime | LiteRt], length: int, inputs: Arrays, threads: int
) -> tuple[float, np.ndarray]:
    """Builds the model with the Python classes that come with the peer's format."""
    library, write, add = {
        OnnxRuntime: ("onnx", peer_files.onnx_bytes, "Add"),
        LiteRt: ("ai_edge_litert.schema_py_generated", peer_files.tflite_bytes, "ADD:Add"),
    }[engine]
    importlib.import_module(library)
    nodes = [Node(add, 0, 1), *[Node(add, -1, 1)] * (length - 1)]

    def work() -> np.ndarray:
        model = write(nodes, inputs, next(iter(inputs.values())))
        return engine(model, inputs, Settings(threads)).called(inputs)()

    return _timed(work)


def new_and_known_lengths(
    path: Path, samples: list[Arrays], threads: int
) -> list[tuple[float, float]]:
    """For each sample after the first, the seconds of its first run and of an ordinary one."""
    model = XGraph(path, samples[0], Settings(threads))
    model.called(samples[0])()
    times = []
    for inputs in samples[1:]:
        run = partial(_timed, model.called(inputs))
        new = run()[0]
        times.append((new, statistics.median(run()[0] for _ in range(_REPEATS_AT_A_KNOWN_LENGTH))))
    return times


def peak_flops(threads: int) -> float:
    from xgraph.cpu import roofline

    return roofline.peak_flops(threads)
