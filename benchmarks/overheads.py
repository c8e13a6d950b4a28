"""Times what is not arithmetic: a call, building, loading, a new input length, and the import."""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import xgraph as xg
from benchmarks import probes, report
from benchmarks.case import Case, normal
from benchmarks.catalog import MODELS, Tokens
from benchmarks.engines import LiteRt, Ncnn, OnnxRuntime, OpenVino, Settings, XGraph, Xnnpack
from benchmarks.measure import Bench, Comparison, Measurement, compare_first_runs
from benchmarks.models import workload_of
from benchmarks.options import Parser, log
from benchmarks.paths import CHECKOUT
from benchmarks.peer_files import Node
from benchmarks.prepare import model_file
from benchmarks.remote import RemoteWorker

_TURN_SECONDS = 0.05
_CHAIN, _LONG_CHAIN = 10_000, 100_000
_LENGTHS = range(120, 137)  # Around the 128 tokens at which the model is timed.
_TIME_IMPORT = (
    "import numpy, time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
)


def call(arguments: argparse.Namespace, folder: Path) -> list[Comparison]:
    inputs = [normal(4), normal(4)]
    case = Case("add", inputs, xg.Value.add, Node("ADD:Add", 0, 1))
    workload = case.workload(folder)
    with closing(Bench(arguments.engines, arguments.rounds, _TURN_SECONDS)) as bench:
        rows = [
            bench.compare(replace(workload, name=name), Settings(threads, bound=bound))
            for name, bound in (("add, called", False), ("add, bound", True))
            for threads in arguments.threads
        ]
    report.print_times("An add of 4 elements", rows, "us")
    return rows


def chain(arguments: argparse.Namespace, folder: Path) -> list[Comparison]:
    # Whole numbers, whose sum is exact in any order.
    inputs = {"start": np.float32([1, 2, 3, 4]), "step": np.float32([5, 6, 7, 8])}
    peers = {engine: partial(probes.peer_chain, engine) for engine in (OnnxRuntime, LiteRt)}
    rows = []
    # The long chain shows whether our own time is linear, so it needs no peers.
    for length, others in ((_CHAIN, peers), (_LONG_CHAIN, {})):
        expected = inputs["start"] + length * inputs["step"]
        for threads in arguments.threads:
            chosen = {
                engine: partial(probe, length, inputs, threads)
                for engine, probe in ({XGraph: probes.xgraph_chain} | others).items()
                if engine in arguments.engines
            }
            name = f"{length:,} adds"
            rows.append(compare_first_runs(name, chosen, expected, threads, arguments.rounds))
    report.print_times("A chain, from the first builder call to the first result", rows)
    return rows


def load(arguments: argparse.Namespace, folder: Path) -> list[Comparison]:
    engines = [engine for engine in arguments.engines if engine is not LiteRt]
    workload = workload_of(MODELS["resnet50"], engines, "float32")
    files, inputs, expected = dict(workload.files), workload.samples[0], workload.expected[0]
    if XGraph in files:
        xg.load(files[XGraph]).save(folder / "resnet50.xg")
        files[XGraph] = folder / "resnet50.xg"

    rows = []
    for name, cached in (("resnet50, no cache", False), ("resnet50, cached", True)):
        for threads in arguments.threads:
            settings = Settings(
                threads, cache=Path(tempfile.mkdtemp(dir=folder)) if cached else None
            )
            chosen = {
                engine: partial(probes.first_result, engine, path, inputs, settings)
                for engine, path in files.items()
            }
            if cached:
                compare_first_runs("filling the caches", chosen, expected, threads, rounds=1)
            rows.append(compare_first_runs(name, chosen, expected, threads, arguments.rounds))
    report.print_times("From the file to the first result", rows)
    return rows


def length(arguments: argparse.Namespace, folder: Path) -> list[Comparison]:
    if XGraph not in arguments.engines:
        return []
    path = model_file(MODELS["minilm"], ".onnx")
    samples = [Tokens(1, tokens).sample() for tokens in _LENGTHS]
    rows = []
    table = [["workload", "threads", "new, ms", "known, ms", "extra, in ordinary runs"]]
    for threads in arguments.threads:
        new, known = Measurement(), Measurement()
        rows.append(Comparison("minilm, new length", threads, {XGraph.name: new}))
        with new.noting_failure(), closing(RemoteWorker(XGraph)) as remote:
            times = remote.call(probes.new_and_known_lengths, path, samples, threads)
            new.seconds, known.seconds = map(list, zip(*times, strict=True))
            rows.append(Comparison("minilm, known length", threads, {XGraph.name: known}))
            first, later = statistics.median(new.seconds), statistics.median(known.seconds)
            figures = (first * 1e3, later * 1e3, first / later - 1)
            table.append(["minilm", str(threads), *(f"{figure:.2f}" for figure in figures)])
    report.print_table(f"A new input length, from {_LENGTHS[1]} to {_LENGTHS[-1]} tokens", table)
    return rows


def import_time(arguments: argparse.Namespace, folder: Path) -> list[Comparison]:
    engines = [engine for engine in arguments.engines if not engine.in_torch_environment]
    results = {engine.name: Measurement() for engine in engines}
    for _ in range(arguments.rounds):
        for engine in engines:
            # Our own package comes first, because it turns the peers' telemetry off.
            code = f"import benchmarks; {_TIME_IMPORT.format(engine.module)}"
            printed = subprocess.check_output([sys.executable, "-c", code], cwd=CHECKOUT)
            results[engine.name].seconds.append(float(printed))
    rows = [Comparison("import", 1, results)]
    report.print_times("The import, after NumPy's", rows)
    return rows


PARTS: dict[str, Callable[[argparse.Namespace, Path], list[Comparison]]] = {
    "call": call,
    "chain": chain,
    "load": load,
    "length": length,
    "import": import_time,
}


def main() -> int:
    engines = [XGraph, OnnxRuntime, OpenVino, Ncnn, Xnnpack, LiteRt]
    parser = Parser("overheads", __doc__, engines, rounds=5)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=list(PARTS), help="time only these parts"
    )
    arguments = parser.parse()
    # pip has compiled the peers' Python, but nothing may have compiled a checkout's.
    compileall.compile_dir(Path(xg.__file__).parent, quiet=2)
    comparisons = []
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.only:
            log.info("Timing %s", part)
            comparisons += PARTS[part](arguments, Path(folder))
    return report.finish(comparisons, arguments.json)


if __name__ == "__main__":
    sys.exit(main())
