"""What it costs a new process to open a saved model: the wait for a token, and the memory."""

import time
from functools import partial
from itertools import islice
from pathlib import Path

import xgraph as xg
from benchmarks import worker
from benchmarks.decode.decoders import Setup, XGraph, random_tokens

_MIB = 2**20
_PROMPT, _GENERATED, _LONG = 32, 32, 4096


def measure(path: Path, setup: Setup) -> dict[str, float]:
    before = worker.status_bytes("VmRSS")
    start = time.perf_counter()
    decoder = XGraph(partial(xg.load, path), setup)
    decoder.begin(_LONG)
    tokens = decoder.generate(random_tokens(_PROMPT))
    next(tokens)
    figures = {"seconds to the first token": time.perf_counter() - start}
    next(tokens)
    figures["seconds to the second token"] = time.perf_counter() - start

    def note_memory(length: int) -> None:
        resident, peak = worker.status_bytes("VmRSS") - before, worker.peak_bytes() - before
        cache = sum(array.nbytes for array in decoder.state.values())
        needed = path.stat().st_size + cache
        figures[f"after {length:,} tokens: file and cache, MiB"] = needed / _MIB
        figures[f"after {length:,} tokens: resident / file and cache"] = resident / needed
        figures[f"after {length:,} tokens: peak / file and cache"] = peak / needed

    decoder.rewind(_PROMPT)
    note_memory(_PROMPT)
    list(islice(decoder.generate(random_tokens(_LONG - _PROMPT - _GENERATED + 1)), _GENERATED))
    note_memory(_LONG)
    return figures
