"""xgraph on Vulkan beside ncnn, ONNX Runtime WebGPU, and PyTorch on CUDA."""

import argparse
import importlib.util
import itertools
import math
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import xgraph as xg
from benchmarks import gpu_pytorch, probes, report
from benchmarks.catalog import SUITES, Model
from benchmarks.engines import Engine, OnnxRuntime, Settings
from benchmarks.gpu_engines import (
    NcnnVulkan,
    TorchCompileCuda,
    TorchCuda,
    WebGpu,
    XGraphInt8,
    XGraphVulkan,
    open_device,
)
from benchmarks.measure import Bench, Comparison, Workload, outputs_of
from benchmarks.options import Parser, log
from benchmarks.prepare import ExportError, model_file
from benchmarks.remote import RemoteWorker, WorkerError
from xgraph import vulkan

Engines = Sequence[type[Engine]]

_VULKAN_ENGINES = (XGraphVulkan, NcnnVulkan, WebGpu)
_ENGINES = (*_VULKAN_ENGINES, XGraphInt8, TorchCuda, TorchCompileCuda)
_PRECISIONS = ("float32", "float16")
_THREADS = min(os.cpu_count() or 1, 4)


def _is_installed(engine: type[Engine]) -> bool:
    if importlib.util.find_spec(engine.module) is None:
        log.info("Leaving out %s, since %s is not installed", engine.name, engine.module)
        return False
    return True


def _compare(
    workloads: Sequence[Workload], precision: str, arguments: argparse.Namespace
) -> list[Comparison]:
    rows = []
    with closing(Bench(arguments.engines, arguments.rounds, turn_seconds=0.08)) as bench:
        for threads, workload in itertools.product(arguments.threads, workloads):
            rows.append(bench.load(workload, Settings(threads, precision)))
            bench.time(rows[-1], gpu_pytorch.wake_gpu)
    return rows


def _workload(model: Model, engines: Engines) -> Workload:
    samples = [model.inputs.sample(100)]
    files = {engine: model_file(model, engine.suffix) for engine in engines}
    expected = outputs_of(OnnxRuntime, model_file(model, ".onnx"), samples)
    # The errors are printed, not judged, since the engines differ in what they round.
    return Workload(model.name, files, samples, expected, math.inf)


def models(arguments: argparse.Namespace) -> list[Comparison]:
    """The five models at batch 1, beside the peers that run on Vulkan."""
    engines = [engine for engine in arguments.engines if engine in _VULKAN_ENGINES]
    workloads = [_workload(model, engines) for model in SUITES["main"]]
    everything = []
    for precision in _PRECISIONS:
        rows = _compare(workloads, precision, arguments)
        report.print_times(f"Host to host, {precision}", rows)
        report.print_errors(rows, "ONNX Runtime on the CPU")
        everything += [replace(row, name=f"{row.name}, {precision}") for row in rows]
    return everything


def quantized(arguments: argparse.Namespace) -> list[Comparison]:
    """The int8 models, beside their float32 forms."""
    pairs = [(model.quantized_from, model) for model in SUITES["int8"]]
    workloads = [_workload(model, [XGraphVulkan]) for pair in pairs for model in pair if model]
    rows = _compare(workloads, "float32", arguments)
    report.print_times("Host to host, int8", rows)
    report.print_errors(rows, "ONNX Runtime on the CPU, on the same file")
    return rows


def first_result(arguments: argparse.Namespace) -> list[Comparison]:
    """From a model file to the first result, in a new process whose libraries are imported."""
    rows = [["model", "ncnn", "xgraph, no cache", "xgraph, cached", "of that, opening the device"]]
    for model in SUITES["main"]:
        with tempfile.TemporaryDirectory() as folder:
            path, inputs = Path(folder, "model.xg"), model.inputs.sample()
            xg.load(model_file(model, ".onnx")).save(path)
            settings = Settings(_THREADS, cache=Path(folder))

            def seconds(engine: type[Engine], *given: object) -> tuple[float, float]:
                # The drivers' own caches would hide the cost of compiling.
                off = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
                with mock.patch.dict(os.environ, off), closing(RemoteWorker(engine)) as remote:
                    opening = remote.call(open_device) if engine is XGraphVulkan else 0
                    return opening + remote.call(probes.first_result, engine, *given)[0], opening

            ours = [seconds(XGraphVulkan, path, inputs, settings) for _ in range(2)]
            try:
                peer = seconds(NcnnVulkan, model_file(model, ".ncnn"), inputs, settings)[0]
            except WorkerError:
                peer = math.nan
        rows.append([model.name, *(f"{figure:.2f}" for figure in (peer, ours[0][0], *ours[1]))])
    report.print_table("Seconds to the first result, float32", rows)
    return []


def main() -> int:
    parts = {part.__name__: part for part in (models, quantized, first_result, gpu_pytorch.pytorch)}
    listed = " ".join(f"{name}: {part.__doc__}" for name, part in parts.items())
    parser = Parser("gpu", __doc__, _ENGINES, rounds=3, threads=[_THREADS])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts), help=listed)
    gpu_pytorch.add_options(parser)
    arguments = parser.parse(require_engines=False)
    arguments.engines = list(filter(_is_installed, arguments.engines))
    try:
        print(vulkan.devices()[0])
    except (xg.Error, IndexError) as error:
        sys.exit(f"no Vulkan device: {error}")
    try:
        rows = [row for name in arguments.parts for row in parts[name](arguments)]
    except ExportError as error:
        sys.exit(str(error))
    return report.finish(rows, arguments.json)


if __name__ == "__main__":
    sys.exit(main())
