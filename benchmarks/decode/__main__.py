"""Times language models as they generate text, beside llama.cpp and ONNX Runtime GenAI."""

import argparse
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import xgraph as xg
from benchmarks import report
from benchmarks.decode import accuracy, decoders, prepare, random_models, start
from benchmarks.decode.decoders import Case, Decoder, GenAI, LlamaCpp, Setup, XGraph, XGraphOnExport
from benchmarks.measure import Comparison, Measurement, relative_error, turns
from benchmarks.options import Parser, log
from benchmarks.prepare import ExportError
from benchmarks.remote import RemoteWorker, WorkerError

_TIMED = {
    "prompt": Case(context=0, prompt=512),
    "short": Case(context=32, generated=64),
    "long": Case(context=4096, generated=32),
}
_CHECKPOINTS = {f"SmolLM2-{size}": f"SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
_DEFAULT_MODELS = {"cpu": ["SmolLM2-360M", "SmolLM2-1.7B"], "vulkan": ["llama3-1B", "llama3-8B"]}
_REPEATS = {"cpu": 2, "vulkan": 8}
# Engines that round activations to 8 bits differ by a few hundredths. A wrong result is near 1.
_TOLERANCE = 0.15


def _sources(model: str, device: str) -> Mapping[type[Decoder], Callable[[], Any]]:
    """For each engine that can run the model, a function that prepares what it loads."""

    def llama_bench() -> Any:
        return prepare.llama_cpp("llama-bench") if device == "cpu" else shutil.which("llama-bench")

    if model in random_models.CONFIGS:
        return {
            XGraph: lambda: partial(random_models.graph, random_models.CONFIGS[model]),
            LlamaCpp: lambda: (llama_bench(), random_models.gguf_file(model)),
        }
    name = _CHECKPOINTS[model]
    on_export = dict.fromkeys([GenAI, XGraphOnExport], partial(prepare.genai_export, name))
    return {
        XGraph: lambda: partial(xg.load, prepare.xgraph_file(name)),
        LlamaCpp: lambda: (llama_bench(), prepare.gguf_q4_0(name)),
        **(on_export if device == "cpu" else {}),
    }


def _time(model: str, setup: Setup, arguments: argparse.Namespace) -> list[Comparison]:
    cases = [case for name, case in _TIMED.items() if name in arguments.cases]
    sources = _sources(model, setup.device)
    loaded = {engine: Measurement() for engine in arguments.engines if engine in sources and cases}
    with ExitStack() as stack:
        workers = {}
        for engine, result in loaded.items():
            with result.noting_failure():
                workers[engine] = stack.enter_context(closing(RemoteWorker(engine)))
                workers[engine].call(decoders.load, engine, sources[engine](), setup)
        _check(model, setup, workers, loaded)

        rows = []
        for case in cases:
            log.info("Timing %s, %s", model, case)
            results = {e: Measurement(error=m.error, failure=m.failure) for e, m in loaded.items()}
            # Most of a long case's turn goes to reading the context.
            rounds = max(1, arguments.rounds // 2) if case is _TIMED["long"] else arguments.rounds
            for engine in turns(list(results), rounds):
                if not (result := results[engine]).failure:
                    with result.noting_failure():
                        repeats = _REPEATS[setup.device]
                        result.seconds += workers[engine].call(decoders.take_turn, case, repeats)
            columns = {engine.name: result for engine, result in results.items()}
            rows.append(Comparison(f"{model}, {case}", setup.threads, columns))
    return rows


def _check(
    model: str,
    setup: Setup,
    workers: Mapping[type[Decoder], RemoteWorker],
    results: Mapping[type[Decoder], Measurement],
) -> None:
    """Checks the models that the `accuracy` case does not cover."""
    working = {engine for engine, result in results.items() if not result.failure}
    if {GenAI, XGraphOnExport} <= working:
        with results[XGraphOnExport].noting_failure():
            logits = (workers[e].call(decoders.logits_of_steps) for e in (XGraphOnExport, GenAI))
            results[XGraphOnExport].note_error(relative_error(*logits), _TOLERANCE)
    if XGraph in working and (config := random_models.CONFIGS.get(model)):
        with results[XGraph].noting_failure():
            error = workers[XGraph].call(random_models.error_against_cpu, config, setup)
            results[XGraph].note_error(error, _TOLERANCE)


def _export_apart(rows: list[Comparison]) -> list[Comparison]:
    """Moves xgraph's runs of GenAI's export to rows of their own, where GenAI is the only peer."""
    added = []
    for row in rows:
        if ours := row.by_engine.pop(XGraphOnExport.name, None):
            peer = {name: m for name, m in row.by_engine.items() if name == GenAI.name}
            name = f"GenAI's export of {row.name}"
            added.append(Comparison(name, row.threads, {XGraph.name: ours, **peer}))
    return [row for row in rows if row.by_engine] + added


def _accuracy(name: str, setup: Setup) -> dict[str, float]:
    ours, theirs = accuracy.xgraph_divergence(name, setup), accuracy.llama_cpp_divergence(name)
    return {
        "bits a weight: xgraph": accuracy.bits_a_weight(name, prepare.xgraph_file(name)),
        "bits a weight: llama.cpp": accuracy.bits_a_weight(name, prepare.gguf_q4_0(name)),
        "bits a weight: genai": accuracy.bits_a_weight(
            name, prepare.genai_export(name) / "model.onnx.data"
        ),
        "KL divergence: xgraph": ours,
        "KL divergence: llama.cpp": theirs,
        "KL divergence: xgraph / llama.cpp": ours / theirs,
    }


def _start(name: str, setup: Setup) -> dict[str, float]:
    with closing(RemoteWorker(XGraph)) as remote:
        return remote.call(start.measure, prepare.xgraph_file(name), setup)


_UNTIMED = {"accuracy": _accuracy, "start": _start}


def _parse() -> argparse.Namespace:
    parser = Parser("decode", __doc__, [XGraph, LlamaCpp, GenAI, XGraphOnExport], 2, threads=[2])
    models, cases = [*_CHECKPOINTS, *random_models.CONFIGS], [*_TIMED, *_UNTIMED]
    parser.add_argument("--models", nargs="+", choices=models, help="(default: the device's two)")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, help="(default: all)")
    parser.add_argument("--device", choices=["cpu", "vulkan"], default="cpu")
    parser.add_argument(
        "--precision",
        choices=["float32", "float16", "bfloat16"],
        help="of xgraph's sessions (default: float32 on the CPU, float16 on Vulkan)",
    )
    arguments = parser.parse()
    on_gpu = arguments.device == "vulkan"
    if on_gpu and LlamaCpp in arguments.engines and not shutil.which("llama-bench"):
        parser.error("llama.cpp needs a llama-bench with Vulkan on the PATH, such as conda-forge's")
    arguments.models = arguments.models or _DEFAULT_MODELS[arguments.device]
    arguments.precision = arguments.precision or ("float16" if on_gpu else "float32")
    return arguments


def main() -> int:
    arguments = _parse()
    setups = [Setup(count, arguments.device, arguments.precision) for count in arguments.threads]
    figures: dict[str, dict[str, float]] = {}
    try:
        rows = [row for m in arguments.models for s in setups for row in _time(m, s, arguments)]
        if rows := _export_apart(rows):
            report.print_rates("Tokens a second", rows)
        for model in filter(_CHECKPOINTS.__contains__, arguments.models):
            for case in filter(arguments.cases.__contains__, _UNTIMED):
                log.info("Measuring %s, %s", model, case)
                found = _UNTIMED[case](_CHECKPOINTS[model], setups[-1])
                figures.setdefault(model, {}).update(found)
                table = [[label, f"{figure:.4g}"] for label, figure in found.items()]
                report.print_table(f"{model}: {case}", [["", model], *table])
    except (ExportError, WorkerError) as error:
        sys.exit(str(error))
    facts = {"device": arguments.device, "precision": arguments.precision, "figures": figures}
    return report.finish(rows, arguments.json, **facts)


if __name__ == "__main__":
    sys.exit(main())
