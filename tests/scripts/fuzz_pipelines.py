"""Damages Vulkan's cache file, then opens a session with it and runs that.

Every result must have the bytes that a sound cache gives.

python tests/scripts/fuzz_pipelines.py --count 5000
python tests/scripts/fuzz_pipelines.py --first 7 --count 1    one seed again
"""

import functools
import random
import sys
import tempfile
import warnings
from pathlib import Path

from fuzz_cache import main
from fuzz_files import mutate_bytes
from small_layer import check_layer, layer, numbers

import xgraph as xg

#: With fixed shapes the file is written as the session opens, and otherwise in its first call.
GRAPHS = layer(6), layer("rows"), layer(6, numbers((40, 16)))
X = numbers((6, 16))
HEADER_BYTES = 64


def run(graph, path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not a cache")
        with xg.Session(graph, device="vulkan", cache=path) as session:
            return session(X)


@functools.cache
def original(index):
    """The result of one of the graphs, and the file that it leaves."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache")
        result = run(GRAPHS[index], path)
        if index < 2:
            check_layer(result, X)
        return result.tobytes(), path.read_bytes()


def damage(rng, path):
    data = original(rng.randrange(len(GRAPHS)))[1]
    match rng.randrange(4):
        case 0:
            path.write_bytes(mutate_bytes(rng, data[:HEADER_BYTES]) + data[HEADER_BYTES:])
        case _:
            path.write_bytes(mutate_bytes(rng, data))


def exercise(seed, path):
    """What became of the file: "rebuilt" or "left alone". Any exception is a finding."""
    rng = random.Random(seed)
    damage(rng, path)
    data = path.read_bytes()
    index = rng.randrange(len(GRAPHS))
    assert run(GRAPHS[index], path).tobytes() == original(index)[0]
    return "left alone" if path.read_bytes() == data else "rebuilt"


if __name__ == "__main__":
    sys.exit(main(exercise, __doc__))
