"""Times a large float32 GEMM against the cores' peak, and 4-bit fully connected layers."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

import xgraph as xg
from benchmarks import probes, report
from benchmarks.case import ENGINES, Case, fully_connected, integers, normal
from benchmarks.engines import Settings, XGraph
from benchmarks.measure import Bench, Comparison
from benchmarks.options import Parser, log
from benchmarks.peer_files import Node, Quantized, pack_nibbles
from benchmarks.remote import RemoteWorker

_TURN_SECONDS = 0.05
_SIZE = 1024
_INT4_SIZE = 4096
_INT4_ROWS = (1, 128)
_INT4_BLOCK = 32
_INT8_TOLERANCE = 2e-2


def float_cases() -> Iterator[Case]:
    yield replace(fully_connected(_SIZE, _SIZE, _SIZE), name=f"{_SIZE}^3, constant weights")
    yield Case(
        f"{_SIZE}^3, two inputs",
        [normal(1, _SIZE, _SIZE), normal(1, _SIZE, _SIZE)],
        xg.Value.matmul,
        Node("BATCH_MATMUL:BatchMatMul", 0, 1),
        Node("Gemm"),
    )


def int4_case(rows: int, *, int8_activations: bool) -> Case:
    size, block = _INT4_SIZE, _INT4_BLOCK
    stored = integers(16, size, size, dtype=np.uint8)  # MatMulNBits subtracts 8.
    weights = (stored.view(np.int8) - 8).astype(ml_dtypes.int4)
    # LiteRT keeps scales in 16 bits, so these are exact in float16 and bfloat16 too.
    scales = (integers(64, size, size // block) + 64).astype(np.float32) / 8192

    def build(x: xg.Value) -> xg.Value:
        constant = xg.Builder().constant(weights, quant=xg.Quant(scales, block=block))
        return (x.quantize_dynamic() if int8_activations else x).fully_connected(constant)

    onnx = Node(
        "MatMulNBits",
        0,
        pack_nibbles(stored).reshape(size, size // block, -1),
        scales,
        domain="com.microsoft",
        K=size,
        N=size,
        bits=4,
        block_size=block,
        accuracy_level=4 if int8_activations else 1,
    )
    x = normal(rows, size)
    # The error is against the product with unrounded activations.
    exact = x @ (weights.astype(np.float32) * scales.repeat(block, axis=1)).T
    name = f"{rows}x{size}x{size}, {'int8' if int8_activations else 'float32'} activations"
    case = Case(name, [x], build, onnx=onnx, expected=exact)
    if not int8_activations:
        return case
    # LiteRT always rounds the activations.
    blocks = Quantized(weights, scales.astype(np.float16))
    tflite = Node("FULLY_CONNECTED:FullyConnected", 0, blocks, None)
    return replace(case, tflite=tflite, tolerance=_INT8_TOLERANCE)


def print_shares_of_peak(comparisons: Sequence[Comparison], peaks: dict[int, float]) -> None:
    def describe(comparison: Comparison, seconds: float | None) -> str:
        if seconds is None:
            return "failed"
        flops = 2 * _SIZE**3 / seconds
        return f"{flops / 1e9:.0f} ({flops / peaks[comparison.threads]:.1%})"

    rows = [["workload", "threads", "peak", *comparisons[0].by_engine]]
    for c in comparisons:
        cells = [describe(c, measurement.time) for measurement in c.by_engine.values()]
        rows.append([c.name, str(c.threads), f"{peaks[c.threads] / 1e9:.0f}", *cells])
    report.print_table("GFLOP/s, and the share of the measured peak", rows)


def main() -> int:
    parser = Parser("gemm", __doc__, ENGINES, rounds=5)
    parser.add_argument("--only", choices=["float32", "int4"], help="time only this part")
    parser.add_isa()
    arguments = parser.parse()

    def compare(case: Case, *, int8_activations: bool = False) -> list[Comparison]:
        log.info("Timing %s", case.name)
        workload = case.workload(Path(folder))
        settings = Settings(isa=arguments.isa, bound=True, int8_activations=int8_activations)
        return [bench.compare(workload, replace(settings, threads=n)) for n in arguments.threads]

    floats, narrow, peaks = [], [], {}
    bench = Bench(arguments.engines, arguments.rounds, _TURN_SECONDS)
    with closing(bench), tempfile.TemporaryDirectory() as folder:
        if arguments.only != "int4":
            floats = [row for case in float_cases() for row in compare(case)]
            report.print_times("float32 GEMM", floats)
        if floats and XGraph in arguments.engines:
            with closing(RemoteWorker(XGraph, arguments.isa)) as remote:
                peaks = {n: remote.call(probes.peak_flops, n) for n in arguments.threads}
            print_shares_of_peak(floats, peaks)
        if arguments.only != "float32":
            for int8 in (True, False):
                for rows in _INT4_ROWS:
                    narrow += compare(int4_case(rows, int8_activations=int8), int8_activations=int8)
            report.print_times(f"4-bit fully connected, blocks of {_INT4_BLOCK}", narrow, "us")
            report.print_errors(narrow, "float32 arithmetic on the same weights")
    return report.finish(floats + narrow, arguments.json, isa=arguments.isa, peak_flops=peaks)


if __name__ == "__main__":
    sys.exit(main())
