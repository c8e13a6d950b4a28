"""The part of `benchmarks.gpu` that compares xgraph on Vulkan with PyTorch on CUDA."""

import argparse
import itertools
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.catalog import UNTRAINED
from benchmarks.engines import Settings
from benchmarks.gpu_engines import TorchCompileCuda, TorchCuda, XGraphInt8, XGraphVulkan
from benchmarks.measure import Bench, Comparison, Workload
from benchmarks.options import log, positive_integer
from benchmarks.prepare import cached_file, run
from xgraph.vulkan import roofline
from xgraph.vulkan.runtime.device import open_device

_TURN_SECONDS = 0.03
# The second also holds for int8.
_TOLERANCES = {"float32": 1e-4, "float16": 0.2}


def wake_gpu() -> None:
    """An idle GPU lowers its clock."""
    roofline.wake(open_device())


def _export(name: str, folder: Path) -> None:
    folder.mkdir()
    int8 = ["int8"] if UNTRAINED[name].has_int8 else []
    run(sys.executable, "-m", "benchmarks.gpu_networks", name, folder, *int8)


def _folder(name: str) -> Path:
    return cached_file(f"{name}.untrained", partial(_export, name))


def _workload(name: str, batch: int, precision: str) -> Workload:
    folder = _folder(name)
    with np.load(folder / f"{name}.npz") as saved:
        # A batch repeats the few samples, since the CPU would be slow to compute 32 of them.
        inputs = {key: np.resize(a, (batch, *a.shape[1:])) for key, a in saved.items()}
    expected = inputs.pop("expected")
    files = dict.fromkeys((XGraphVulkan, TorchCuda, TorchCompileCuda), folder / f"{name}.xg")
    if UNTRAINED[name].has_int8 and precision == "float16":
        files[XGraphInt8] = folder / f"{name}_int8.xg"
    return Workload(f"{name}, batch {batch}", files, [inputs], [expected], _TOLERANCES[precision])


def _compare(precision: str, arguments: argparse.Namespace) -> list[Comparison]:
    """Compiles for every row at once, since that takes a minute, and then times them in turn."""
    rows = list(itertools.product(arguments.batches, arguments.models))

    def load(bench: Bench, row: tuple[int, str]) -> Comparison:
        batch, name = row
        settings = Settings(precision=precision, fixed_sizes=(("batch", batch),))
        return bench.load(_workload(name, batch, precision), settings)

    with ExitStack() as stack:
        benches = [
            stack.enter_context(closing(Bench(arguments.engines, arguments.rounds, _TURN_SECONDS)))
            for _ in rows
        ]
        log.info("Compiling in %s", precision)
        with ThreadPoolExecutor(len(rows)) as pool:
            loaded = list(pool.map(load, benches, rows))
        log.info("Timing in %s", precision)
        for bench, row in zip(benches, loaded, strict=True):
            bench.time(row, wake_gpu)
    return loaded


def _print_means(rows: Sequence[Comparison], batches: Sequence[int]) -> None:
    for batch in batches:
        ratios = [r.speedup for r in rows if r.speedup and r.name.endswith(f" {batch}")]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"\nBatch {batch}: geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x")


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the part `pytorch`")
    for option, choices in ("--models", UNTRAINED), ("--precisions", _TOLERANCES):
        group.add_argument(option, nargs="+", choices=choices, default=list(choices))
    group.add_argument("--batches", nargs="+", type=positive_integer, default=[1, 32])


def pytorch(arguments: argparse.Namespace) -> list[Comparison]:
    """Nine networks with random weights at batch 1 and 32, beside PyTorch in a CUDA graph."""
    with ThreadPoolExecutor(len(UNTRAINED)) as pool:
        list(pool.map(_folder, dict.fromkeys(arguments.models)))
    everything = []
    for precision in arguments.precisions:
        rows = _compare(precision, arguments)
        report.print_times(f"Host to host, {precision}", rows, digits=3)
        _print_means(rows, arguments.batches)
        report.print_errors(rows, "PyTorch on the CPU in float32")
        everything += [replace(row, name=f"{row.name}, {precision}") for row in rows]
    return everything
