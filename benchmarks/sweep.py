"""Times many architectures, each at two sizes, to show how far the speed carries over."""

import re
import sys
from contextlib import closing

from benchmarks import report
from benchmarks.architectures import SWEEP
from benchmarks.catalog import Model
from benchmarks.engines import OnnxRuntime, OpenVino, Settings, XGraph
from benchmarks.measure import Bench, Workload
from benchmarks.options import Parser, log
from benchmarks.prepare import ExportError, model_file

_TURN_SECONDS = 0.03


def _fixed_sizes(model: Model) -> tuple[tuple[str, int], ...]:
    inputs = model.inputs.sample()
    return tuple(
        (name, inputs[key].shape[axis])
        for key, axes in model.dynamic_axes.items()
        for axis, name in axes.items()
    )


def main() -> int:
    parser = Parser("sweep", __doc__, [XGraph, OnnxRuntime, OpenVino], rounds=3, threads=[1])
    parser.add_argument(
        "patterns", nargs="*", metavar="PATTERN", help="regular expressions that choose rows"
    )
    arguments = parser.parse()
    patterns = arguments.patterns or [""]
    models = [m for name, m in SWEEP.items() if any(re.search(p, name) for p in patterns)]
    if not models:
        parser.error(f"no row matches; the rows are {', '.join(SWEEP)}")
    try:
        paths = [model_file(model, ".onnx") for model in models]
    except ExportError as error:
        sys.exit(str(error))

    comparisons = []
    # ONNX Runtime goes first, since its results are those that the others must give.
    engines = list(dict.fromkeys([OnnxRuntime, *arguments.engines]))
    with closing(Bench(engines, arguments.rounds, _TURN_SECONDS)) as bench:
        for model, path in zip(models, paths, strict=True):
            files, samples = dict.fromkeys(engines, path), [model.inputs.sample()]
            for threads in arguments.threads:
                log.info("Timing %s, threads=%d", model.name, threads)
                settings = Settings(threads, fixed_sizes=_fixed_sizes(model))
                comparisons.append(bench.compare(Workload(model.name, files, samples), settings))

    report.print_times("Architectures, in float32", comparisons)
    report.print_geometric_means(comparisons)
    report.print_errors(comparisons, "ONNX Runtime")
    return report.finish(comparisons, arguments.json)


if __name__ == "__main__":
    sys.exit(main())
