"""Changes fields in the bytes of real CPU programs, then loads them and runs them at several sizes.

Each must be refused, or else run without leaving its memory. Inputs, outputs and constants lie
beside pages that fault. Under AddressSanitizer, a run's workspace is watched too.

python tests/scripts/fuzz_programs.py --count 200000
"""

import collections
import functools
import math
import random
import sys

import dynamic_graphs
import numpy as np
import random_graphs
from fuzz import l2_cache_of
from fuzz_cache import main, random_options
from guard_pages import guarded
from op_cases import CASES
from program_bytes import recorded_programs

import xgraph as xg
from xgraph.compiler.specialize import sizes_of

SEEDS_FOR_A_GRAPH = 100
#: A changed program may be sound and still vast. Those are not run.
MOST_BYTES = 32 << 20
#: Nothing lies between these and small numbers, so that a window is either small or refused.
HUGE = 1 << 45, -1 << 45, 1 << 62, (1 << 63) - 1, -1 << 63
REALS = 0, -1, 1, 1e12, 1e300, math.inf, math.nan


@functools.cache
def _families():
    families = collections.defaultdict(list)
    for name in CASES:
        families[name.split("-")[0]].append(name)
    return list(families.values())


def _graph(rng, number):
    if number % 2:
        graph, arrays = CASES[rng.choice(rng.choice(_families()))].build()
        return graph, [arrays]
    return rng.choice([random_graphs, dynamic_graphs]).generate(rng.randrange(1 << 30))[:2]


@functools.lru_cache(1)
def _originals(number):
    """A graph's programs, each with its fields by record, and the sizes and inputs to run it on."""
    rng = random.Random(number)
    graph, runs = _graph(rng, number)
    with l2_cache_of(rng.choice([4 << 10, 1 << 20])), recorded_programs() as programs:
        session = xg.Session(graph, **random_options(rng))
        for arrays in runs:
            session.prepare({p.name: a for p, a in zip(graph.inputs, arrays, strict=True)})
    at_end = rng.random() < 0.7
    calls = [
        (
            tuple(sizes_of(graph, [array.shape for array in arrays]).values()),
            [guarded(array, at_end) for array in arrays],
        )
        for arrays in runs
    ]
    originals = []
    for program in programs:
        by_record = collections.defaultdict(list)
        for field in program.fields():
            by_record[field.record].append(field)
        packs_weights = not any(f.name == "inputs" and program.read(f) for f in by_record["Header"])
        program = program._replace(constants=tuple(guarded(c, at_end) for c in program.constants))
        # Most fields that a kernel relies on are in these.
        groups = [*by_record.values(), *[by_record["Operand"], by_record["Task"]] * 4]
        groups += [fields for fields in by_record.values() if fields and fields[0].kernel] * 3
        original = program, list(filter(None, groups)), [((), [])] if packs_weights else calls
        originals += [original] * (1 if packs_weights else 10)
    return originals


def _other_value(rng, program, field, neighbours):
    if field.format == "d":
        return rng.choice(REALS)
    old, other = program.read(field), int(program.read(rng.choice(neighbours)) % 4096)
    if rng.random() < 0.1 or abs(old) > 1 << 20:
        return rng.choice([*HUGE, 0])
    step = rng.choice([1, 1, 1, 2, 4, 8, 16, 64])
    return rng.choice(
        [old + step, old - step, 2 * old, old // 2, -old, 0, other, rng.randrange(20)]
    )


def _run(program, dtypes, sizes, inputs, at_end):
    if (measured := program.measure(sizes)) is None:
        return "other sizes"
    shapes, arena = measured
    if any(not 0 <= size < MOST_BYTES for s in shapes for size in (*s, 8 * math.prod(s), arena)):
        return "too large"
    outputs = [
        guarded(np.zeros(shape, dtype), at_end)
        for shape, dtype in zip(shapes, dtypes[len(inputs) :], strict=True)
    ]
    program.bind(sizes, (*inputs, *outputs))()
    return "ran"


def exercise(seed, _=None):
    """Returns what became of the program."""
    rng = random.Random(seed)
    if not (originals := _originals(seed // SEEDS_FOR_A_GRAPH)):
        return "no program"
    original, groups, calls = rng.choice(originals)
    changed, fields = original, rng.choice(groups)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        fields = rng.choice([fields, rng.choice(groups)])
        field = rng.choice(fields)
        integers = [neighbour for neighbour in fields if neighbour.format == "q"]
        changed = changed.changed(field, _other_value(rng, original, field, integers))
    try:
        program = changed.load()
    except xg.Error:
        return "refused on loading"
    outcomes = set()
    for sizes, inputs in calls:
        try:
            outcomes.add(_run(program, changed.dtypes, sizes, inputs, rng.random() < 0.7))
        except (xg.Error, ValueError):  # The second says that the arrays do not fit the ports.
            outcomes.add("refused at a size")
    return min(
        outcomes,
        key=["ran", "refused at a size", "too large", "other sizes"].index,
        default="no run",
    )


if __name__ == "__main__":
    sys.exit(main(exercise, __doc__))
