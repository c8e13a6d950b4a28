"""Sends one stream of requests to several engines, which take turns over slices of it."""

import itertools
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.catalog import Arrays
from benchmarks.engines import Engine, OnnxRuntime, Settings
from benchmarks.measure import Comparison, Measurement, Workload, turns
from benchmarks.remote import RemoteWorker
from benchmarks.traffic import clients
from benchmarks.traffic.clients import Answer, Client, Metric, excerpt_error

UNTIMED_CALLS = 3


@dataclass(frozen=True)
class Stream:
    name: str
    path: Path
    # What makes the first calls, which are left out of the mean.
    opening: tuple[Client, Sequence[Arrays]]
    client: Client
    requests: Sequence[Arrays]
    # The float32 file, if `path` is quantized.
    quantized_from: Path | None = None
    float_tolerance: float = Workload.tolerance
    metric: Metric = excerpt_error

    @cached_property
    def expected(self) -> list[Answer]:
        settings = Settings(min(os.cpu_count() or 1, 8))
        with closing(RemoteWorker(OnnxRuntime)) as remote:
            remote.call(clients.load, OnnxRuntime, self.quantized_from or self.path, settings)
            return remote.call(clients.send, self.client, self.requests)

    @property
    def tolerance(self) -> float:
        # The result of another request has an error of about 1.
        return 0.6 if self.quantized_from else self.float_tolerance


# For each column of the results, an engine and the client that sends it the requests.
Columns = Mapping[str, tuple[type[Engine], Client]]


def replay(stream: Stream, columns: Columns, threads: int, rounds: int) -> Comparison:
    settings = Settings(threads, int8_activations=bool(stream.quantized_from), dynamic_shapes=True)
    results = {name: Measurement(statistic="mean") for name in columns}
    answers: dict[str, list[Answer]] = {name: [] for name in columns}
    rounds = min(rounds, len(stream.requests))
    bounds = [len(stream.requests) * index // rounds for index in range(rounds + 1)]
    slices = {name: itertools.pairwise(bounds) for name in columns}

    with ExitStack() as stack:
        workers = {}
        for name, (engine, _) in columns.items():
            with results[name].noting_failure():
                workers[name] = remote = stack.enter_context(closing(RemoteWorker(engine)))
                start = time.perf_counter()
                remote.call(clients.load, engine, stream.path, settings)
                loading = time.perf_counter() - start
                opening = remote.call(clients.send, *stream.opening)
                results[name].opening_seconds = [loading, *(answer.seconds for answer in opening)]
        for name in turns(list(columns), rounds):
            if not results[name].failure:
                with results[name].noting_failure():
                    requests = stream.requests[slice(*next(slices[name]))]
                    answers[name] += workers[name].call(clients.send, columns[name][1], requests)

    for name, result in results.items():
        if not result.failure:
            result.seconds = [answer.seconds for answer in answers[name]]
            error = clients.worst_error(answers[name], stream.expected, stream.metric)
            result.note_error(error, stream.tolerance)
    return Comparison(stream.name, threads, results)
