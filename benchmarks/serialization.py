"""Times saving and loading: many nodes against LiteRT's Python, and many bytes against the disk."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import flatbuffers
import numpy as np

import xgraph as xg
from benchmarks.report import print_table

_WIDTH = 4
_ARRAYS = 16


def chain(length: int, constants: bool) -> xg.Graph:
    b = xg.Builder()
    y = x = b.input("x", (_WIDTH,))
    for index in range(length):
        y = y + (np.full(_WIDTH, index, np.float32) if constants else x)
    return b.output("y", y).build()


def litert_chain(length: int, constants: bool) -> Callable[[], bytes]:
    """The same graph in LiteRT's generated classes, and what writes it. Nothing has a name."""
    from ai_edge_litert import schema_py_generated as schema

    buffers, tensors, operators = [schema.BufferT()], [], []

    def tensor(data: np.ndarray | None = None) -> int:
        if data is not None:
            buffers.append(schema.BufferT(data=data.view(np.uint8)))
        buffer = 0 if data is None else len(buffers) - 1
        tensors.append(schema.TensorT(shape=[_WIDTH], buffer=buffer))
        return len(tensors) - 1

    y = x = tensor()
    for index in range(length):
        inputs = [y, tensor(np.full(_WIDTH, index, np.float32)) if constants else x]
        y = tensor()
        operators.append(schema.OperatorT(inputs=inputs, outputs=[y]))
    subgraph = schema.SubGraphT(tensors=tensors, inputs=[x], outputs=[y], operators=operators)
    model = schema.ModelT(
        version=3, operatorCodes=[schema.OperatorCodeT()], subgraphs=[subgraph], buffers=buffers
    )

    def write() -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return builder.Output()

    return write


def medians(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each job's time in ms. They take turns, so that they share the machine's noise."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for name in [*jobs] * rounds:
        start = time.perf_counter()
        jobs[name]()
        times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(samples) for name, samples in times.items()}


def many_nodes(path: Path, length: int, constants: bool, rounds: int) -> list[str]:
    graph, write = chain(length, constants), litert_chain(length, constants)
    jobs = {
        "litert": lambda: path.with_suffix(".tflite").write_bytes(write()),
        "save": lambda: graph.save(path),
        "load": lambda: xg.load(path),
    }
    peer, *ours = medians(jobs, rounds).values()
    assert xg.load(path) == graph
    label = "adds, each of a constant" if constants else "adds"
    return [f"{length} {label}", f"{peer:.0f}", *(f"{ms:.0f} ({ms / peer:.2f})" for ms in ours)]


def peak_growth(job: Callable[[], object]) -> str:
    """How far the resident size rises during `job`, in MiB."""

    def kib(field: str) -> int:
        return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = kib("VmRSS:")
    job()
    return f"{(kib('VmHWM:') - before) / 1024:.1f}"


def many_bytes(path: Path, mib: int, rounds: int) -> list[list[str]]:
    b, random = xg.Builder(), np.random.default_rng(0)
    for index in range(_ARRAYS):
        b.output(f"y{index}", random.random((mib << 18) // _ARRAYS, np.float32))
    graph = b.build()

    def plain_write() -> None:
        with open(path.with_suffix(".new"), "wb") as file:
            file.writelines(value.data for value in graph.values)
            file.flush()
            os.fsync(file.fileno())
        # Writing in place would reuse the old file's page cache, which no atomic save can.
        os.replace(path.with_suffix(".new"), path.with_suffix(".raw"))

    jobs = {
        "write the arrays, fsync, rename": plain_write,
        "save": lambda: graph.save(path),
        "load": lambda: xg.load(path),
    }
    growth = {name: peak_growth(job) for name, job in jobs.items()}
    return [[name, f"{ms:.1f}", growth[name]] for name, ms in medians(jobs, rounds).items()]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serialization", description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000, help="0 leaves this part out")
    parser.add_argument("--mib", type=int, default=1024, help="of constants; likewise")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder, "graph.xg")
        if options.nodes:
            rows = [many_nodes(path, options.nodes, kind, options.rounds) for kind in (False, True)]
            header = ["", "LiteRT writes", "save", "load"]
            print_table("Nodes, in ms (and over LiteRT's time)", [header, *rows])
        if options.mib:
            rows = many_bytes(path, options.mib, options.rounds)
            print_table(f"{options.mib} MiB of constants", [["", "ms", "extra MiB"], *rows])


if __name__ == "__main__":
    main()
