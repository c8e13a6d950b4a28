"""The process that holds one engine. `remote.py` is its other end.

It reads pickled (function, arguments) pairs and answers each with (result, error message).
"""

import importlib
import os
import pickle
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.catalog import Arrays
from benchmarks.engines import Column, Engine, Settings, aligned

_MIN_SAMPLES_PER_TURN = 3
# Shorter calls are timed in batches, so that reading the clock does not count.
_MIN_SAMPLE_SECONDS = 100e-6

_run: Callable[[], object]


def import_library(engine: type[Column]) -> int:
    """Returns the peak memory afterwards."""
    importlib.import_module(engine.module)
    return peak_bytes()


def load(
    engine: type[Engine], path: Path, samples: Sequence[Arrays], settings: Settings
) -> list[np.ndarray]:
    """Returns the output for each sample. The last one is what `take_turn` then times."""
    global _run
    model = engine(path, samples[0], settings)
    outputs = []
    for inputs in samples:
        if settings.bound:
            _run, fetch = model.bound({name: aligned(a) for name, a in inputs.items()})
            _run()
        else:
            _run = fetch = model.called(inputs)
        outputs.append(fetch().copy())
    return outputs


def take_turn(seconds: float) -> list[float]:
    """Returns the seconds that runs took."""
    run, clock = _run, time.perf_counter
    # The previous engine left the caches cold and our threads asleep.
    start, warm_up_runs = clock(), 0
    while warm_up_runs == 0 or clock() - start < seconds / 4:
        run()
        warm_up_runs += 1
    batch = range(1 + int(_MIN_SAMPLE_SECONDS * warm_up_runs / (clock() - start)))

    times: list[float] = []
    deadline = clock() + seconds
    while len(times) < _MIN_SAMPLES_PER_TURN or clock() < deadline:
        start = clock()
        for _ in batch:
            run()
        times.append((clock() - start) / len(batch))
    return times


def peak_bytes() -> int:
    # ru_maxrss starts from the parent's peak, so it would not describe this process.
    return status_bytes("VmHWM")


def status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024


def serve() -> None:
    # Native libraries print to standard output, so the replies move to a private descriptor.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = function(*arguments), None
        except Exception:
            reply = None, traceback.format_exc(limit=-2).strip()
        pickle.dump(reply, replies)
        replies.flush()
