"""Prepares the models if they are missing, then prints xgraph's figures beside its peers'."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks import report
from benchmarks.catalog import MODELS, SUITES, Model
from benchmarks.engines import Engine, Ncnn, OnnxRuntime, OpenVino, Settings, XGraph, Xnnpack
from benchmarks.measure import Bench, Workload, outputs_of
from benchmarks.options import Parser, log
from benchmarks.prepare import ExportError, model_file

TURN_SECONDS = 0.1
_FIRST_SEED = 100  # Past the seeds on which the int8 models are calibrated.
# Rounding error varies too much from one input to the next to compare engines on only one.
_SAMPLES_FOR_NARROW_TYPES = 8
# An output of zeros has an error of 1.
_TOLERANCE_FOR_NARROW_TYPES = 0.9


def files_of(model: Model, engines: Sequence[type[Engine]]) -> dict[type[Engine], Path]:
    suffixes = {engine: ".onnx" if engine is XGraph else engine.suffix for engine in engines}
    return {e: model_file(model, s) for e, s in suffixes.items() if model.exists_as(s)}


def workload_of(model: Model, engines: Sequence[type[Engine]], precision: str) -> Workload:
    narrow = model.quantized_from or precision != "float32"
    count = _SAMPLES_FOR_NARROW_TYPES if narrow else 1
    samples = [model.inputs.sample(_FIRST_SEED + index) for index in range(count)]
    float_file = model_file(model.quantized_from or model, ".onnx")
    random = " (random weights)" if model.network and not model.network.pretrained else ""
    return Workload(
        f"{model.name} {model.inputs}{random}",
        files_of(model, engines),
        samples,
        outputs_of(OnnxRuntime, float_file, samples),
        _TOLERANCE_FOR_NARROW_TYPES if narrow else Workload.tolerance,
    )


def main() -> int:
    parser = Parser("models", __doc__, [XGraph, OnnxRuntime, OpenVino, Ncnn, Xnnpack], rounds=10)
    suites = "; ".join(f"{k}: {', '.join(m.name for m in suite)}" for k, suite in SUITES.items())
    parser.add_argument(
        "--models",
        nargs="+",
        choices=[*SUITES, *MODELS],
        default=["main"],
        metavar="NAME",
        help=f"suites or single models (default: main). {suites}",
    )
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_isa()
    parser.add_argument("--prepare-only", action="store_true", help="make the files and stop")
    arguments = parser.parse()
    chosen = (model for name in arguments.models for model in SUITES.get(name) or [MODELS[name]])
    models = list(dict.fromkeys(chosen))

    try:
        for model in models:
            files_of(model, arguments.engines)
    except ExportError as error:
        sys.exit(str(error))
    if arguments.prepare_only:
        return 0

    comparisons = []
    for model in models:
        workload = workload_of(model, arguments.engines, arguments.precision)
        quantized = model.quantized_from is not None
        for threads in arguments.threads:
            log.info("Timing %s, threads=%d", model.name, threads)
            settings = Settings(
                threads, arguments.precision, arguments.isa, int8_activations=quantized
            )
            # New processes for each row, so that their peak memory is this model's.
            with closing(Bench(arguments.engines, arguments.rounds, TURN_SECONDS)) as bench:
                comparisons.append(bench.compare(workload, settings))

    cap = f", capped at {arguments.isa}" if arguments.isa else ""
    report.print_times(f"Models, floats in {arguments.precision}{cap}", comparisons)
    report.print_geometric_means(comparisons)
    report.print_errors(comparisons, "ONNX Runtime on the float32 model")
    report.print_memory(comparisons)
    return report.finish(
        comparisons, arguments.json, precision=arguments.precision, isa=arguments.isa
    )


if __name__ == "__main__":
    sys.exit(main())
