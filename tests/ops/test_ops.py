"""Every op case, on every device, against the reference. Select with `-k "avx2 and conv2d"`."""

import functools
import re

import pytest
import sampling
from devices import NATIVE
from guard_pages import run_guarded
from op_cases import CASES
from promises import assert_kept, expect, results_of

import xgraph as xg
from xgraph.ir.node import OPS
from xgraph.ops.control import CONTROL_OPS


@functools.lru_cache(1)
def prepared(name, fewer_outputs):
    graph, arrays = CASES[name].build()
    if fewer_outputs:
        kept = sampling.sample([port.name for port in graph.outputs], 8)
        graph = xg.Graph.of(graph.inputs, [port for port in graph.outputs if port.name in kept])
    return graph, arrays, expect(graph, arrays)


def _family(name):
    """The cases of tails count as one family. Each has 65 shapes, of which a sampled device
    compiles only some.
    """
    family = name.split("-")[0]
    return "tails" if family.endswith("tails") else family


EDGES = {name for name in CASES if re.fullmatch(r"(un|bin)ary_edges-\w+-float32", name)}
SHARES = {device: EDGES.union(device.share(CASES, _family)) for device in NATIVE}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "native_device"),
    [(name, d) for name in CASES for d in NATIVE if name in SHARES[d]],
    indirect=["native_device"],
    ids=str,
)
def test_op(name, native_device):
    fewer_outputs = native_device.sampled and _family(name) == "tails"
    case, (graph, arrays, expected) = CASES[name], prepared(name, fewer_outputs)
    untouched = [array.tobytes() for array in arrays]
    # Three threads split work unevenly. The second run has a used arena, and must repeat the first.
    for threads in (1, 3) if native_device.kind == "cpu" else (None,):
        session = native_device(graph, threads=threads)
        results = results_of(session, arrays)
        assert_kept(results, expected, case.tolerance, case.pointwise)
        again = run_guarded(session, graph, arrays, results, at_end=threads != 3)
        assert all(a.tobytes() == b.tobytes() for a, b in zip(results, again, strict=True))
    assert untouched == [array.tobytes() for array in arrays], "an input was written to"


def test_the_table_covers_every_core_op():
    covered = {node.op.name for case in CASES.values() for node in case.build()[0].nodes}
    covered |= {op.name for op in CONTROL_OPS}  # See runtime/test_control_flow.py.
    assert {
        op.name for op in OPS.values() if op.rule.__module__.startswith("xgraph.ops")
    } <= covered
