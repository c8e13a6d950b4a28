"""Times requests whose shapes are drawn at random, beside the peers with dynamic shapes."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks import report
from benchmarks.engines import Engine, OnnxRuntime, OpenVino, XGraph
from benchmarks.gpu_engines import XGraphVulkan
from benchmarks.measure import Comparison
from benchmarks.options import Parser, log, positive_integer
from benchmarks.prepare import ExportError
from benchmarks.traffic import new_size, streams
from benchmarks.traffic.clients import one_by_one, repeating
from benchmarks.traffic.replay import Stream, replay
from benchmarks.traffic.streams import CALLERS, Draw, XGraphAhead

_MODELS = {
    stream.__name__: stream
    for stream in (
        streams.minilm,
        streams.minilm_int8,
        streams.resnet18,
        streams.lraspp,
        streams.wav2vec2,
        streams.smollm2,
    )
}
_COMPILING = "xgraph, without sizes="
_REPEATED = "xgraph, each shape repeated"


def _draw(arguments: argparse.Namespace) -> Draw:
    """Every case starts from the seed, so that its requests are the same when it runs alone."""
    return Draw(arguments.seed, arguments.requests)


def _on_cpu(
    stream: Stream, engines: Sequence[type[Engine]], threads: Sequence[int], rounds: int
) -> list[Comparison]:
    columns = {engine.name: (engine, stream.client) for engine in engines}
    return [replay(stream, columns, count, rounds) for count in threads]


def models(names: Sequence[str], arguments: argparse.Namespace) -> list[Comparison]:
    rows = []
    for name in names:
        log.info("Timing %s", name)
        stream = _MODELS[name](_draw(arguments))
        rows += _on_cpu(stream, arguments.engines, arguments.threads, arguments.rounds)
    report.print_times("Each request as it comes", rows)
    report.print_errors(rows, "ONNX Runtime on the float32 model, for the worst request")
    return rows


def callers(arguments: argparse.Namespace) -> list[Comparison]:
    stream = streams.callers(_draw(arguments))
    # OpenVINO is left out, because threads cannot share one of its requests.
    engines = [engine for engine in arguments.engines if engine is not OpenVino]
    # Longer turns, so that all the callers are busy for most of each.
    rounds = max(1, min(arguments.rounds, len(stream.requests) // (8 * CALLERS)))
    rows = _on_cpu(stream, engines, arguments.threads, rounds)

    rates = {
        str(row.threads): {name: 1 / m.time if m.time else 0 for name, m in row.by_engine.items()}
        for row in rows
    }
    names = [engine.name for engine in engines]
    rates["best"] = {name: max(row[name] for row in rates.values()) for name in names}
    table = [["the session's threads", *names, "xgraph / onnxruntime"]]
    for threads, row in rates.items():
        ours, theirs = row.get(XGraph.name), row.get(OnnxRuntime.name)
        cells = (f"{rate:.1f}" if rate else "failed" for rate in row.values())
        table.append([threads, *cells, f"{ours / theirs:.2f}x" if ours and theirs else "-"])
    report.print_table(f"{CALLERS} Python threads on one MiniLM session: requests a second", table)
    return rows


def gpu(arguments: argparse.Namespace) -> list[Comparison]:
    import torch

    from benchmarks.traffic.bert import TorchEager

    columns = {
        XGraph.name: (XGraphAhead, one_by_one),
        _COMPILING: (XGraphVulkan, one_by_one),
        _REPEATED: (XGraphAhead, repeating),
    }
    if torch.cuda.is_available():
        columns[TorchEager.name] = (TorchEager, one_by_one)
    row = replay(streams.bert(_draw(arguments)), columns, 1, arguments.rounds)
    ours, repeated = row.by_engine[XGraph.name], row.by_engine[_REPEATED]
    repeated.comparable = row.by_engine[_COMPILING].comparable = False
    report.print_times("On the GPU, host to host", [row])
    if ours.time and repeated.time:
        print(f"\nAs it comes / repeated: {ours.time / repeated.time:.2f}x")
    report.print_errors([row], "ONNX Runtime on the CPU, for the worst request")
    return [row]


_OTHER_CASES = {"callers": callers, "new_size": new_size.compare, "gpu": gpu}


def main() -> int:
    parser = Parser("traffic", __doc__, [XGraph, OnnxRuntime, OpenVino], rounds=8)
    cases = [*_MODELS, *_OTHER_CASES]
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=cases,
        default=[name for name in cases if name != "gpu"],
        metavar="NAME",
        help=f"{', '.join(cases)} (default: all but gpu)",
    )
    parser.add_seed()
    parser.add_argument(
        "--requests",
        type=positive_integer,
        metavar="N",
        help="timed requests in each case (default: a few seconds' worth)",
    )
    parser.add_argument(
        "--device", choices=["cpu", "vulkan"], default="cpu", help="where new_size runs"
    )
    arguments = parser.parse(require_engines=False)
    chosen_models = [name for name in _MODELS if name in arguments.cases]
    # ONNX Runtime checks the results of every case.
    parser.require([OnnxRuntime, *(arguments.engines if chosen_models else [])])

    try:
        rows = models(chosen_models, arguments) if chosen_models else []
        for name, case in _OTHER_CASES.items():
            if name in arguments.cases:
                log.info("Timing %s", name)
                rows += case(arguments)
    except ExportError as error:
        sys.exit(str(error))
    return report.finish(rows, arguments.json, seed=arguments.seed)


if __name__ == "__main__":
    sys.exit(main())
