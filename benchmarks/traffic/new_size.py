"""What a size costs the first time that it comes, in a session compiled ahead for its range."""

import argparse
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import xgraph as xg
from benchmarks import report
from benchmarks.catalog import MODELS, Arrays, Tokens
from benchmarks.engines import XGraph
from benchmarks.measure import Comparison, Measurement, Workload
from benchmarks.prepare import cached_file, model_file
from benchmarks.remote import RemoteWorker
from benchmarks.traffic.clients import Answer, one_by_one, worst_error
from benchmarks.traffic.replay import UNTIMED_CALLS, Stream
from benchmarks.traffic.streams import bert_file

_RANGE = (1, 512)
_DEFAULT_COUNT = 40
_NODES, _CHANNELS = 2000, 16

Ranges = Mapping[str, tuple[int, int]]


def _save_long_graph(path: Path) -> None:
    random = np.random.default_rng(0)
    builder = xg.Builder()
    x = builder.input("x", ("n", _CHANNELS))
    for _ in range(_NODES // 5):
        weights = random.standard_normal((_CHANNELS, _CHANNELS), np.float32) / 100
        y = x.fully_connected(weights).tanh()
        # The maximum over rows keeps the graph from fusing into one pass over them.
        x = x + (y - y.max(axis=0, keepdims=True))
    builder.output("y", x).build().save(path)


def first_and_repeated_calls(
    path: Path, ranges: Ranges, requests: Sequence[Arrays], device: str, threads: int
) -> tuple[float, list[Answer], list[Answer]]:
    """Runs in a worker. Also returns the seconds that it took to compile ahead."""
    graph = xg.load(path)
    start = time.perf_counter()
    session = xg.Session(graph, device=device, threads=threads, sizes=ranges)
    compiling = time.perf_counter() - start
    calls = (partial(session, *inputs.values()) for inputs in requests)
    answers = [Answer.of(call) for call in calls for _ in range(2)][2 * UNTIMED_CALLS :]
    return compiling, answers[::2], answers[1::2]


def _workloads(
    seed: int, count: int, device: str
) -> list[tuple[str, Path, Ranges, list[Arrays], list[Answer]]]:
    """For each graph: its name, file, ranges and requests, and the timed requests' results."""
    random = np.random.default_rng(seed)
    sizes = random.permutation(range(_RANGE[0], _RANGE[1] + 1))[: UNTIMED_CALLS + count]

    if device == "cpu":
        name, path = "minilm", model_file(MODELS["minilm"], ".onnx")
        ranges = {"batch_size": (1, 1), "sequence_length": _RANGE}
    else:  # A GPU machine then has nothing to download.
        name, path, ranges = "bert", bert_file(), {"batch": (1, 1), "tokens": _RANGE}
    texts = [Tokens(1, size).sample(size) for size in sizes]
    stream = Stream(name, path, (one_by_one, []), one_by_one, texts[UNTIMED_CALLS:])

    built = cached_file(f"nodes_{_NODES}.xg", _save_long_graph)
    rows = [{"x": random.standard_normal((size, _CHANNELS), np.float32)} for size in sizes]
    reference = xg.Session(xg.load(built), device="reference")
    expected = [Answer.of(partial(reference, inputs["x"])) for inputs in rows[UNTIMED_CALLS:]]
    return [
        (name, path, ranges, texts, stream.expected),
        (f"{_NODES:,} nodes", built, {"n": _RANGE}, rows, expected),
    ]


def compare(arguments: argparse.Namespace) -> list[Comparison]:
    device, rows = arguments.device, []
    header = ["workload", "threads", "compiling ahead, s", "repeated call, us"]
    table = [[*header, "median extra, us", "median extra, %", "largest extra, us"]]
    workloads = _workloads(arguments.seed, arguments.requests or _DEFAULT_COUNT, device)
    for name, path, ranges, requests, expected in workloads:
        for threads in arguments.threads if device == "cpu" else [1]:
            new, repeated = Measurement(), Measurement()
            rows.append(Comparison(f"{name}, new size", threads, {XGraph.name: new}))
            with new.noting_failure(), closing(RemoteWorker(XGraph)) as remote:
                compiling, firsts, seconds = remote.call(
                    first_and_repeated_calls, path, ranges, requests, device, threads
                )
                new.note_error(worst_error(firsts + seconds, expected * 2), Workload.tolerance)
            if new.failure:
                continue
            new.seconds = [answer.seconds for answer in firsts]
            repeated.seconds = [answer.seconds for answer in seconds]
            rows.append(Comparison(f"{name}, repeated size", threads, {XGraph.name: repeated}))
            extra = np.subtract(new.seconds, repeated.seconds)
            figures = (
                compiling,
                statistics.median(repeated.seconds) * 1e6,
                np.median(extra) * 1e6,
                np.median(extra / repeated.seconds) * 100,
                extra.max() * 1e6,
            )
            table.append([name, str(threads), *(f"{figure:.1f}" for figure in figures)])
    report.print_table(f"A new size from {_RANGE[0]} to {_RANGE[1]}, on {device}", table)
    return rows
