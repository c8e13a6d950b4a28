"""Gives sessions on random graphs a damaged cache, or one that was made for something else.

The only right outcome is the bytes that a session without a cache returns.

python tests/scripts/fuzz_cache.py --count 20000
"""

import argparse
import collections
import faulthandler
import functools
import random
import sys
import tempfile
import warnings
from pathlib import Path

from fuzz_files import mutate_bytes
from promises import results_of
from random_graphs import generate

import xgraph as xg
from xgraph.cpu import available_isas
from xgraph.formats import checksum
from xgraph.formats.binary import container

SEEDS_FOR_A_GRAPH = 10


def random_options(rng):
    return {
        "threads": rng.choice([1, 2, 3]),
        "isa": rng.choice(available_isas()),
        "precision": rng.choice(["float32", "bfloat16"]),
        "optimize": rng.random() < 0.8,
    }


def _results(session, runs):
    try:
        return [[array.tobytes() for array in results_of(session, arrays)] for arrays in runs]
    except xg.Error as error:  # A changed constant may be an index out of range.
        return str(error)


def _sound_cache(graph, options, runs):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache")
        _results(xg.Session(graph, cache=path, **options), runs)
        return path.read_bytes() if path.exists() else b""


@functools.lru_cache(1)
def _original(number):
    """A graph, its options and runs, their results, and a sound cache."""
    (graph, runs), options = generate(number), random_options(random.Random(number))
    graph = xg.load(graph.to_bytes())
    expected = _results(xg.Session(graph, **options), runs)
    return graph, options, runs, expected, _sound_cache(graph, options, runs)


def _with_one_bit_changed(rng, graph):
    """Among its constants and quantization parameters."""
    file = bytearray(graph.to_bytes())
    _, constants = container.sections(memoryview(file))
    if constants:
        constants[rng.randrange(len(constants))] ^= 1 << rng.randrange(8)
    file[-checksum.SIZE :] = checksum.digest([file[: -checksum.SIZE]])
    try:
        return xg.Session(xg.load(file)).graph
    except xg.Error:  # A scale is not positive, or folding met an index out of range.
        return graph


def exercise(seed, path):
    """Raises if a result is wrong. Returns what became of the file."""
    rng, number = random.Random(seed), seed // SEEDS_FOR_A_GRAPH
    graph, options, runs, expected, contents = _original(number)
    match kind := rng.choice(["bytes"] * 4 + ["splice", "weights", "options", "in use"]):
        case "bytes":
            contents = mutate_bytes(rng, contents)
        case "splice":
            cut = rng.choice([0, 16, 64, rng.randrange(len(contents) + 1)])
            twin = _sound_cache(_with_one_bit_changed(rng, graph), options, runs)
            contents = contents[:cut] + twin[cut:]
        case "weights":
            graph = _with_one_bit_changed(rng, graph)
        case "options":
            options = options | dict([rng.choice(list(random_options(rng).items()))])
    if kind in ("weights", "options"):
        expected = _results(xg.Session(graph, **options), runs)
    path.unlink(missing_ok=True)
    path.write_bytes(contents)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        session = xg.Session(graph, cache=path, **options)
        assert _results(session, runs) == expected
        if kind == "in use":
            path.write_bytes(contents := mutate_bytes(rng, contents))
            assert _results(session, runs) == expected
    if path.read_bytes() != contents:
        assert not warned
        assert _results(xg.Session(graph, cache=path, **options), runs) == expected
        return "rebuilt"
    return "left alone" if warned else "overwritten in use" if kind == "in use" else "kept"


def main(exercise, description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000)
    arguments = parser.parse_args()
    faulthandler.enable()
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.first, arguments.first + arguments.count):
            try:
                outcomes[exercise(seed, Path(folder, "cache"))] += 1
            except Exception as error:
                outcomes["FAILED"] += 1
                print(f"seed {seed}: {error!r:.200}", flush=True)
    print(dict(outcomes))
    return "FAILED" in outcomes


if __name__ == "__main__":
    sys.exit(main(exercise, __doc__))
