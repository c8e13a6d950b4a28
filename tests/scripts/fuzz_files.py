"""Damages graph files and their text form, then loads and runs them.

The only right outcomes are a result and xg.Error.

python tests/scripts/fuzz_files.py --count 1000000
python tests/scripts/fuzz_files.py --first 7 --count 1 --keep /tmp/case    one seed again
"""

import argparse
import collections
import faulthandler
import functools
import math
import random
import re
import struct
import sys
import traceback
import warnings
from pathlib import Path

from specimens import RECIPES, ramp, specimen

import xgraph as xg
from xgraph.compiler.specialize import sizes_of, specialize
from xgraph.formats import checksum
from xgraph.formats import flatbuffer as fb
from xgraph.formats.binary import container
from xgraph.ir.dtypes import BY_NAME
from xgraph.ir.node import OPS

#: A damaged graph may be sound and still vast. Those are loaded, but not run.
MAX_ELEMENTS = 100_000
NUMBERS = [0, 0, 1, 1, 2, 2, 3, 4, 5, 8, 64, 255, -1, -2, -9, 2**31 - 1, 2**31, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, -1.0, 1e-45, 1e38, 1e300, math.inf, -math.inf, math.nan]
DIMS = ["n", "h", "n - 3", "n*n", "n//0", "2//n", "min(n, 1)", "broadcast(n, m)", "''", "'\\ud800'"]
WORDS = [*DIMS, *BY_NAME, "constant", "input", "floor", "asymmetric", "axis", "", "\x00", "\u202e"]
TOKENS = [*"()[],:=@#'\\\n\t;*", "x0", "c0", "c1", "True", "dynamic", "quant", "nan(1)", "9" * 5000]


@functools.cache
def _original(names, format):
    return specimen(*names).to_bytes(format)


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(len(data) or 1)
        match rng.randrange(8):
            case 0:
                del data[at : at + rng.choice([1, 4, 8, len(data)])]
            case 1:
                data[at:at] = rng.randbytes(rng.choice([1, 4, 8]))
            case 2 | 3 | 4:
                data[at & ~3 : (at & ~3) + 4] = struct.pack("<I", rng.choice(NUMBERS) % 2**32)
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def _mutate_file_bytes(rng, data):
    """Mends the checksum, which would otherwise stop nearly every case at the door."""
    data = bytearray(mutate_bytes(rng, data))
    if len(data) >= 32:
        data[-checksum.SIZE :] = checksum.digest([data[: -checksum.SIZE]])
    return bytes(data)


def thaw(item):
    """Decoded tables as dicts and lists, which can be edited."""
    if isinstance(item, fb.Table):
        return {name: thaw(field) for name, field in vars(item).items()}
    if isinstance(item, fb.Member):
        return item.kind, thaw(item.value)
    return [thaw(element) for element in item] if isinstance(item, tuple) else item


def rewritten(data, edit):
    """The graph file `data` after `edit(root)`, with a sound header."""
    schema = fb.load_schema("xgraph")
    tables, section = container.sections(memoryview(data))
    root = thaw(fb.read(schema, tables))
    edit(root)
    return b"".join(container.frame(fb.write(schema, root), len(section), [section]))


def _places(item):
    if isinstance(item, tuple):
        yield from _places(item[1])
    elif isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            yield item, key
            yield from _places(item[key])


def _edit_field(rng, root):
    holder, key = rng.choice(list(_places(root)))
    old = holder[key]
    if key == "op":
        holder[key] = rng.choice([*OPS, "constant", "input"])
    elif key == "dtype":
        holder[key] = rng.choice([*BY_NAME, 200, None])
    elif key == "expression" or isinstance(old, str):
        holder[key] = rng.choice(WORDS)
    elif isinstance(old, int | float):
        holder[key] = rng.choice(FLOATS if isinstance(old, float) else NUMBERS)
    elif isinstance(old, list) and old:
        holder[key] = rng.choices(old, k=rng.randrange(len(old) + 2))
    elif isinstance(holder, dict) and key not in ("inputs", "nodes"):
        holder[key] = None


def _mutate_fields(rng, data):
    def edit(root):
        for _ in range(rng.choice([1, 1, 2])):
            _edit_field(rng, root)

    try:
        return rewritten(data, edit)
    except xg.Error:  # The number does not fit its field.
        return _mutate_fields(rng, data)


def mutate_tokens(rng, data):
    text = data.decode()
    if rng.random() < 0.7:
        # Without stated result types, more of the changed graphs are sound and go on to run.
        text = re.sub(r": [^@\n]*?(?= = (?!input|constant))", "", text)
    header, _, body = text.partition("\n")
    tokens = re.findall(r"[\w.]+|\s+|.", body)
    for _ in range(rng.choice([1, 1, 2, 3])):
        anything = rng.random() < 0.25
        at = rng.choice([i for i, token in enumerate(tokens) if anything or token[:1].isalnum()])
        if anything:
            choices = [*TOKENS, *WORDS, *tokens]
        elif tokens[at] in OPS or tokens[at] in BY_NAME:
            choices = list(OPS if tokens[at] in OPS else BY_NAME)
        else:
            choices = [*NUMBERS, *DIMS[:4]] if tokens[at].isdigit() else [*FLOATS, tokens[at]]
        tokens[at] = str(rng.choice(choices))
    return f"{header}\n{''.join(tokens)}".encode()


MUTATIONS = [
    ("xgraph", _mutate_file_bytes),
    ("xgraph", _mutate_fields),
    ("text", mutate_bytes),
    ("text", mutate_tokens),
    ("text", mutate_tokens),
]
# Most recipes are elementwise and alike, so those with attributes or unusual types count for more.
_NAMES = [
    name for name in RECIPES for _ in range(1 if name in OPS and OPS[name].elementwise else 5)
]


def damaged(seed):
    rng = random.Random(seed)
    format, mutate = MUTATIONS[seed % len(MUTATIONS)]
    return mutate(rng, _original((rng.choice(_NAMES),), format))


def exercise(data, devices=("cpu",)):
    """How far `data` gets: "refused", "loaded" or "ran". Any exception is a finding."""
    try:
        with warnings.catch_warnings():
            # Python's parser remarks on odd escapes in strings.
            warnings.filterwarnings("ignore", "invalid ")
            graph = xg.load(data)
    except xg.Error:
        return "refused"
    try:
        saved = graph.to_bytes()
    except xg.Error:  # A size in the text may be more than a file's 64 bits.
        return "loaded"
    assert xg.load(saved).to_bytes() == saved == xg.load(graph.to_text()).to_bytes()
    shapes = [[2 if isinstance(dim, str) else dim for dim in port.shape] for port in graph.inputs]
    try:
        fixed = specialize(graph, sizes_of(graph, shapes))
        if any(
            math.prod(dim or 1 for dim in v.dims if type(dim) is int) > MAX_ELEMENTS
            for v in fixed.values
        ):
            return "loaded"
        if fixed.has_control:  # Damage may have made a loop endless, or a found size huge.
            xg.Session(graph, threads=1)
            return "loaded"
        arrays = [ramp(s, port.dtype.name) for s, port in zip(shapes, graph.inputs, strict=True)]
        for device in devices:
            results = xg.Session(graph, device=device, threads=1)(*arrays)
            results = results if isinstance(results, tuple) else [results]
            assert [(r.shape, r.dtype) for r in results] == [
                (port.shape, port.dtype) for port in fixed.outputs
            ]
    except xg.Error:
        return "loaded"
    return "ran"


def main(damaged, description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--device", action="append", help="default: cpu")
    parser.add_argument("--keep", type=Path, help="holds each input while it runs, for a crash")
    arguments = parser.parse_args()
    import resource  # Tests import this file on Windows too, which lacks it.

    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    faulthandler.enable()
    outcomes = collections.Counter()
    for seed in range(arguments.first, arguments.first + arguments.count):
        data = damaged(seed)
        if arguments.keep:
            arguments.keep.write_bytes(data)
        faulthandler.dump_traceback_later(20, exit=True)
        try:
            outcomes[exercise(data, arguments.device or ["cpu"])] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}: {place.filename}:{place.lineno}: {error!r:.200}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    print(dict(outcomes))
    return "FAILED" in outcomes


if __name__ == "__main__":
    sys.exit(main(damaged, __doc__))
