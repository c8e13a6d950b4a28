"""Changes fields in programs' files and mends the checksum, then loads and runs them from C.

Each must be refused with a message, or else run. The programs are for the CPU, since drivers trust
their shaders. fuzz_programs.py goes deeper into the kernels' own fields.

python tests/scripts/fuzz_program_files.py --count 200000
"""

import collections
import contextlib
import functools
import random
import struct
import sys

import c_library as c
import numpy as np
from fuzz_cache import main
from fuzz_programs import HUGE, REALS
from program_files import changed, fields_of

import xgraph as xg

#: A changed program may loop for ever.
_STOP = c.ShouldStop(lambda _: True)


def layer(b, x):
    b.output("y", x.fully_connected(np.ones((5, 4), np.float32)).relu()).output("z", x.sum(0))


def states(b, x):
    seen, total, ring = (
        b.state("seen", (2, "past")),
        b.state("total", ("n",)),
        b.state("ring", (3,)),
    )
    joined = b.concatenate([seen, x[:, :2].transpose(1, 0)], axis=1)
    b.update(seen, joined).update(total, total + x[:, 0]).update(ring, ring.at[1].add(x[0, 0]))
    b.output("y", joined.sum(1))


def flow(b, x):
    kept, count = b.state("kept", ("past",)), b.state("count", ())
    halved = b.while_loop(lambda v: v.max() > 1, lambda v: v / 2, x)
    joined = kept.concatenate(halved[halved > 0.3])
    b.update(kept, joined).update(count, b.cond(count > 0, lambda: count * 2, lambda: count + 1))
    b.output("y", joined).output("z", halved)


@functools.cache
def original(record):
    """A file, and its fields by record."""
    b = xg.Builder()
    record(b, b.input("x", ("n", 4)))
    graph = b.build()
    sizes = {"n": (2, 3)} | dict.fromkeys(graph.state_dims, (0, 30))
    file = c.compiled_bytes(graph, sizes=sizes, most_found=12, threads=2)
    by_record = collections.defaultdict(list)
    for field in fields_of(file):
        by_record[field.record].append(field)
    # The code starts with the program for the whole graph.
    return file, [*by_record.values(), by_record["Code"][:300], *[by_record["Layout"]] * 2]


def _other_value(rng, file, field):
    if field.format == "d":
        return rng.choice(REALS)
    (old,) = struct.unpack_from("q", file, field.offset)
    if rng.random() < 0.1 or abs(old) > 1 << 20:
        return rng.choice([*HUGE, 0])
    step = rng.choice([1, 1, 1, 2, 8, 64])
    return rng.choice([old + step, old - step, 2 * old, old // 2, -old, 0, -1, rng.randrange(20)])


def _use(program):
    x, about = np.arange(12, dtype=np.float32).reshape(3, 4), program.about
    for port in (about.inputs[i] for i in range(about.input_count + about.output_count)):
        assert port.name is not None and len(port.size_names[: port.rank]) == port.rank
    state = program.new_state() if about.state_count else None
    program(x, state=state)
    if state:
        with contextlib.suppress(c.Failure):
            state.truncate("past", 2)
            state.write(*state.read())
        program(x, state=state.copy())
    program(x, state=state)
    if state:
        state.read()


def exercise(seed, _=None):
    """Returns what became of the program."""
    rng = random.Random(seed)
    file, groups = original(rng.choice([layer, states, flow]))
    groups = list(filter(None, groups))
    fields = [rng.choice(rng.choice(groups)) for _ in range(rng.choice([1, 1, 1, 2, 3]))]
    file = changed(file, {field: _other_value(rng, file, field) for field in fields})
    stage = "loading"
    try:
        program, stage = c.Program(file, should_stop=_STOP), "running"
        _use(program)
    except c.Failure as failure:
        assert len(str(failure).partition(": ")[2]) > 8
        return f"refused on {stage}"
    return "ran"


if __name__ == "__main__":
    sys.exit(main(exercise, __doc__))
