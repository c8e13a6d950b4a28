"""Times TFLite models in xgraph and in LiteRT, on random inputs."""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.catalog import Arrays
from benchmarks.engines import LiteRt, Settings, XGraph
from benchmarks.measure import Bench, Workload, outputs_of
from benchmarks.options import Parser, log
from benchmarks.remote import WorkerError

_TURN_SECONDS = 0.03
_SAMPLES = 8
# Engines may round each quantized op one step apart, and the differences add up over a model.
_QUANTIZED_TOLERANCE = 0.1


def workload_of(path: Path) -> Workload:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    random = np.random.default_rng(0)

    def sample() -> Arrays:
        return {
            tensor["name"]: _random_array(random, tuple(tensor["shape"]), np.dtype(tensor["dtype"]))
            for tensor in interpreter.get_input_details()
        }

    samples = [sample() for _ in range(_SAMPLES)]
    tensors = interpreter.get_tensor_details()
    quantized = any(tensor["quantization_parameters"]["scales"].size for tensor in tensors)
    return Workload(
        path.name,
        {XGraph: path.resolve(), LiteRt: path.resolve()},
        samples,
        outputs_of(LiteRt, path.resolve(), samples),
        _QUANTIZED_TOLERANCE if quantized else Workload.tolerance,
    )


def _random_array(
    random: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    if dtype.kind == "f":
        return random.standard_normal(shape).astype(dtype)
    # Wide integers are usually indices or masks, for which 0 and 1 are safe.
    return random.integers(0, 256 if dtype.itemsize == 1 else 2, shape).astype(dtype)


def main() -> int:
    parser = Parser("tflite", __doc__, [XGraph, LiteRt], rounds=10)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    arguments = parser.parse()
    workloads = []
    for path in arguments.files:
        try:
            workloads.append(workload_of(path))
        except (ValueError, WorkerError) as error:
            parser.error(f"LiteRT cannot run {path}: {error}")

    comparisons = []
    with closing(Bench(arguments.engines, arguments.rounds, _TURN_SECONDS)) as bench:
        for workload in workloads:
            log.info("Timing %s", workload.name)
            comparisons += [bench.compare(workload, Settings(n)) for n in arguments.threads]
    report.print_times("TFLite models", comparisons, "us")
    report.print_geometric_means(comparisons)
    report.print_errors(comparisons, "LiteRT")
    return report.finish(comparisons, arguments.json)


if __name__ == "__main__":
    sys.exit(main())
