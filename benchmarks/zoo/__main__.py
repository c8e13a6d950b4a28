"""Times models of many kinds, with their control flow and post-processing, beside ONNX Runtime."""

import sys

from benchmarks import report
from benchmarks.engines import OnnxRuntime, XGraph
from benchmarks.gpu_engines import XGraphVulkan
from benchmarks.options import Parser, log, positive_integer
from benchmarks.prepare import ExportError
from benchmarks.traffic.replay import replay
from benchmarks.zoo.streams import ZOO


def main() -> int:
    parser = Parser("zoo", __doc__, [XGraph, OnnxRuntime], rounds=4, threads=[1])
    parser.add_argument(
        "--models",
        nargs="+",
        choices=ZOO,
        default=list(ZOO),
        metavar="NAME",
        help=f"{', '.join(ZOO)} (default: all)",
    )
    parser.add_argument(
        "--shapes", type=positive_integer, metavar="N", help="only each model's N smallest shapes"
    )
    parser.add_seed()
    parser.add_argument("--device", choices=["cpu", "vulkan"], default="cpu", help="for xgraph")
    arguments = parser.parse()
    parser.require([OnnxRuntime])  # It checks every result.
    engines = {engine.name: engine for engine in arguments.engines}
    if arguments.device == "vulkan" and XGraph.name in engines:
        engines[XGraph.name] = XGraphVulkan

    rows = []
    for name in arguments.models:
        log.info("Timing %s", name)
        try:
            stream = ZOO[name].stream(arguments.seed, arguments.shapes, arguments.rounds)
        except ExportError as error:
            sys.exit(str(error))
        columns = {column: (engine, stream.client) for column, engine in engines.items()}
        rows += [replay(stream, columns, count, arguments.rounds) for count in arguments.threads]
    report.print_times("One request", rows)
    report.print_geometric_means(rows)
    report.print_openings(rows)
    report.print_errors(rows, "ONNX Runtime, for the worst request")
    return report.finish(rows, arguments.json, seed=arguments.seed, device=arguments.device)


if __name__ == "__main__":
    sys.exit(main())
