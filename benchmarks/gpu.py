"""xgraph on Vulkan beside ncnn and ONNX Runtime WebGPU."""

import argparse
import importlib.util
import math
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from unittest import mock

import xgraph as xg
from benchmarks import probes, report
from benchmarks.catalog import SUITES, Model
from benchmarks.engines import Engine, OnnxRuntime, Settings
from benchmarks.gpu_engines import NcnnVulkan, WebGpu, XGraphVulkan, open_device
from benchmarks.measure import Bench, Comparison, Workload, outputs_of
from benchmarks.prepare import model_file
from benchmarks.remote import RemoteWorker, WorkerError
from xgraph import vulkan

Engines = Sequence[type[Engine]]

_ENGINES = {
    XGraphVulkan: "xgraph",
    NcnnVulkan: "ncnn",
    WebGpu: "onnxruntime_ep_webgpu",
}
_PRECISIONS = ("float32", "float16")
_THREADS = min(os.cpu_count() or 1, 4)


def _compare(engines: Engines, workloads: Sequence[Workload], precision: str) -> list[Comparison]:
    with closing(Bench(engines, rounds=3, turn_seconds=0.08)) as bench:
        rows = [bench.compare(workload, Settings(_THREADS, precision)) for workload in workloads]
    for row in rows:
        for measurement in row.by_engine.values():
            measurement.comparable = True
    return rows


def _workload(model: Model, engines: Engines) -> Workload:
    samples = [model.inputs.sample(100)]
    files = {engine: model_file(model, engine.suffix) for engine in engines}
    expected = outputs_of(OnnxRuntime, model_file(model, ".onnx"), samples)
    # The errors are printed, not judged, since the engines differ in what they round.
    return Workload(model.name, files, samples, expected, math.inf)


def models(engines: Engines) -> None:
    """The five models at batch 1."""
    workloads = [_workload(model, engines) for model in SUITES["main"]]
    for precision in _PRECISIONS:
        rows = _compare(engines, workloads, precision)
        report.print_times(f"Host to host, {precision}", rows)
        report.finish(rows, None)
        report.print_errors(rows, "ONNX Runtime on the CPU")


def quantized(engines: Engines) -> None:
    """The int8 models, beside their float32 forms."""
    pairs = [(model.quantized_from, model) for model in SUITES["int8"]]
    workloads = [_workload(model, [XGraphVulkan]) for pair in pairs for model in pair if model]
    rows = _compare([XGraphVulkan], workloads, "float32")
    report.print_times("Host to host, int8", rows)
    report.print_errors(rows, "ONNX Runtime on the CPU, on the same file")


def first_result(engines: Engines) -> None:
    """From a model file to the first result, in a new process whose libraries are imported."""
    rows = [["model", "ncnn", "xgraph, no cache", "xgraph, cached", "of that, opening the device"]]
    for model in SUITES["main"]:
        with tempfile.TemporaryDirectory() as folder:
            path, inputs = Path(folder, "model.xg"), model.inputs.sample()
            xg.load(model_file(model, ".onnx")).save(path)
            settings = Settings(_THREADS, cache=Path(folder))

            def seconds(engine: type[Engine], *arguments: object) -> tuple[float, float]:
                # The drivers' own caches would hide the cost of compiling.
                off = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
                with mock.patch.dict(os.environ, off), closing(RemoteWorker(engine)) as remote:
                    opening = remote.call(open_device) if engine is XGraphVulkan else 0
                    return opening + remote.call(probes.first_result, engine, *arguments)[
                        0
                    ], opening

            ours = [seconds(XGraphVulkan, path, inputs, settings) for _ in range(2)]
            try:
                peer = seconds(NcnnVulkan, model_file(model, ".ncnn"), inputs, settings)[0]
            except WorkerError:
                peer = math.nan
        rows.append([model.name, *(f"{figure:.2f}" for figure in (peer, ours[0][0], *ours[1]))])
    report.print_table("Seconds to the first result, float32", rows)


def main() -> None:
    parts = {part.__name__: part for part in (models, quantized, first_result)}
    listed = " ".join(f"{name}: {part.__doc__}" for name, part in parts.items())
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts), help=listed)
    chosen = parser.parse_args().parts
    engines = [engine for engine, module in _ENGINES.items() if importlib.util.find_spec(module)]
    try:
        print(vulkan.devices()[0])
    except (xg.Error, IndexError) as error:
        sys.exit(f"no Vulkan device: {error}")
    for name in chosen:
        parts[name](engines)


if __name__ == "__main__":
    main()
