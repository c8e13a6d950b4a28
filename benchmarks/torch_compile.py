"""Times `torch.compile` with xgraph as its back end, beside Inductor with freezing."""

import sys
from contextlib import closing
from dataclasses import replace

from benchmarks import report
from benchmarks.catalog import MODELS, SUITES
from benchmarks.engines import Settings
from benchmarks.measure import Bench
from benchmarks.models import TURN_SECONDS, workload_of
from benchmarks.options import Parser, log
from benchmarks.paths import CACHE
from benchmarks.torch_engines import CompiledXGraph, Inductor


def main() -> int:
    parser = Parser("torch_compile", __doc__, [CompiledXGraph, Inductor], rounds=10)
    parser.add_argument(
        "--models",
        nargs="+",
        choices=[name for name, model in MODELS.items() if model.network],
        default=[model.name for model in SUITES["main"]],
        metavar="NAME",
        help="single models of `benchmarks.models` (default: its main suite)",
    )
    arguments = parser.parse()
    comparisons = []
    for name in arguments.models:
        folders = dict.fromkeys(arguments.engines, CACHE / "torch-compile" / name)
        workload = replace(workload_of(MODELS[name], [], "float32"), files=folders)
        for threads in arguments.threads:
            log.info("Compiling and timing %s, threads=%d", name, threads)
            with closing(Bench(arguments.engines, arguments.rounds, TURN_SECONDS)) as bench:
                comparisons.append(bench.compare(workload, Settings(threads)))
    report.print_times("torch.compile, in float32", comparisons)
    report.print_geometric_means(comparisons)
    report.print_errors(comparisons, "ONNX Runtime")
    return report.finish(comparisons, arguments.json)


if __name__ == "__main__":
    sys.exit(main())
