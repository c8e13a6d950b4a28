"""Runs random graphs on every device, and prints the smallest form of each that fails.

python tests/scripts/fuzz.py                      20,000 graphs
python tests/scripts/fuzz.py --first 7 --count 1  one seed again
"""

import argparse
import faulthandler
import itertools
import random
import sys
from unittest import mock

import dynamic_graphs
import numpy as np
from devices import NATIVE
from promises import WHOLE_MODEL, departure, describe, expect, results_of
from random_graphs import generate

import xgraph as xg
from xgraph import reference
from xgraph.compiler.specialize import sizes_of, specialize
from xgraph.cpu import cores
from xgraph.graph import Graph, Port
from xgraph.ir.quant import DYNAMIC

MOST_FAILURES = 10
#: For each precision: the tolerance, and the size of one rounding error.
ERRORS = {"float32": (WHOLE_MODEL, 3e-7), "bfloat16": (2e-2, 4e-3), "float16": (3e-3, 5e-4)}


def options_for(seed, device):
    pick = random.Random(f"options {seed}").choice
    return {
        "threads": pick([1, 1, 2, 2, 3, 4, 7, 16]) if device.kind == "cpu" else None,
        "optimize": pick([True, True, True, False]),
        "precision": pick(["float32"] * 7 + ["bfloat16" if device.kind == "cpu" else "float16"]),
    }


def l2_cache_of(size):
    """Plans as if for this cache: a tiny one makes small graphs take the paths of large ones."""
    return mock.patch.object(cores, "l2_size", lambda threads: size)


def failure(device, options, graph, runs, refused=()):
    """What goes wrong when one session takes these runs in turn; None if nothing does.

    After each, it must raise for one of those that are `refused`.
    """
    tolerance, noise = ERRORS[options.get("precision", "float32")]
    try:
        session = device(graph, **options)
        for arrays, bad in itertools.zip_longest(runs, refused[: len(runs)]):
            results = results_of(session, arrays)
            if bad and not _is_refused(session, bad):
                return f"it took shapes {[array.shape for array in bad]}"
            for index, expected in enumerate(expect(graph, arrays, results)):
                problem = departure(results[index], expected, tolerance)
                if problem and not _ill_conditioned(graph, arrays, results, index, noise):
                    return f"{describe(expected.value)}: {problem}"
    except Exception as error:
        return repr(error)
    return None


def _is_refused(session, arrays):
    """Or else the rewritten graph takes these sizes, since it no longer has the node at fault."""
    try:
        session(*arrays)
    except xg.Error as error:
        return "from input" in str(error)
    graph = session.backend._sets[0].graph
    return specialize(graph, sizes_of(graph, [array.shape for array in arrays]))


def _ill_conditioned(graph, arrays, results, index, noise):
    """Whether mere rounding errors move the reference about as far as the device."""
    expected = expect(graph, arrays, results)[index]
    if expected.array.dtype != np.float32 or results[index].shape != expected.array.shape:
        return False
    rng = np.random.default_rng(0)

    def disturb(array):
        size = np.linalg.norm(array) / np.sqrt(max(array.size, 1))
        return (array + noise * size * rng.standard_normal(array.shape)).astype(np.float32)

    def distance(array):
        return np.linalg.norm(array - expected.array)

    trials = [distance(expect(graph, arrays, results, disturb)[index].array) for _ in range(4)]
    return distance(results[index]) <= 5 * max(trials)


def shrink(fails, graph, runs):
    """A smaller graph that still fails: fewer outputs, and inputs in place of early nodes."""
    for arrays in runs:
        fixed = specialize(graph, sizes_of(graph, [array.shape for array in arrays]))
        if fails(fixed, [arrays]):
            break
    else:
        return graph, runs
    contents = dict(reference.trace(fixed, arrays))
    outputs, cuts = [port.value for port in fixed.outputs], set()
    for value in outputs[::-1]:
        fewer = [output for output in outputs if output is not value]
        if fewer and fails(*_part(fixed, contents, fewer, cuts)):
            outputs = fewer
    for value in fixed.nodes[::-1]:
        if value.quant is not DYNAMIC and fails(*_part(fixed, contents, outputs, cuts | {value})):
            cuts.add(value)
    return _part(fixed, contents, outputs, cuts)


def _part(graph, contents, outputs, cuts):
    """The graph from `cuts` and the inputs to `outputs`, and its one run."""
    new, fed = {}, {}
    for value in graph.values:
        if value.data is not None:
            new[value] = value
        elif value in cuts or value.op.name == "input":
            new[value] = xg.Value.new_input(value.dims, value.dtype, value.quant, graph)
            fed[new[value]] = np.array(contents[value], order="C")
        else:
            new[value] = value.with_inputs(*(new[operand] for operand in value.inputs))
    ends = [Port(f"y{i}", new[value], len(fed) + i) for i, value in enumerate(outputs)]
    whole = Graph.of([Port(f"x{i}", value, i) for i, value in enumerate(fed)], ends)
    used = {operand for value in whole.values for operand in value.inputs}
    used.update(port.value for port in ends)
    part = Graph.of([port for port in whole.inputs if port.value in used], ends)
    return part, [[fed[port.value] for port in part.inputs]]


def report(seed, device, dynamic=False):
    """An account of how this seed fails on this device; None if it passes."""
    with l2_cache_of(4096 << 3 * (seed % 4)):
        return _report(seed, device, *(dynamic_graphs.generate if dynamic else generate)(seed))


def _report(seed, device, graph, runs, refused=()):
    options = options_for(seed, device)
    if not (problem := failure(device, options, graph, runs, refused)):
        return None

    def fails(*trial):
        return (failure(device, options, *trial) or "")[:12] == problem[:12]

    graph, runs = shrink(fails, graph, runs)
    shapes = [[array.shape for array in arrays] for arrays in runs]
    problem = failure(device, options, graph, runs) or problem
    text = graph.to_text(brief=True)
    return f"seed {seed} on {device}, {options}, inputs {shapes}:\n{text}{problem}"


def main():
    usable = {device.name: device for device in NATIVE if not device.missing()}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--device", choices=usable, action="append", help="default: all of them")
    parser.add_argument("--dynamic", action="store_true", help="many sizes in each session")
    arguments = parser.parse_args()
    faulthandler.enable()
    names, failures = arguments.device or list(usable), 0
    for seed in range(arguments.first, arguments.first + arguments.count):
        for name in names:
            # After a crash, the last of these lines names the graph.
            print(f"seed {seed} on {name:8}", end="\r", file=sys.stderr, flush=True)
            if account := report(seed, usable[name], arguments.dynamic):
                failures += 1
                print(account, end="\n\n", flush=True)
        if failures >= MOST_FAILURES:
            return f"stopped at seed {seed}, after {failures} failures"
    print(f"{arguments.count} graphs on {', '.join(names)}: {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
