"""AVX-VNNI, which differs from AVX2 only in how it multiplies bytes."""

import re

import numpy as np
import pytest
import sampling
from guard_pages import run_guarded
from narrow_weights import FORMS, exact_inputs, prepared, weights
from op_cases import CASES
from promises import results_of

import xgraph as xg
from xgraph import system
from xgraph.cpu import machine

PRODUCTS = re.compile(r"(conv|matmul|fully_connected).*-(s8|u8|dyn_)")
needs_avxvnni = pytest.mark.skipif("avxvnni" not in machine.isas(), reason="no AVX-VNNI here")


@needs_avxvnni
@pytest.mark.parametrize(
    "name", sampling.sample(list(filter(PRODUCTS.search, CASES)), 5, lambda x: x.split("-")[0])
)
def test_bytes_give_the_bits_of_avx2(name):
    """tests/ops/test_ops.py holds AVX2 to the reference."""
    graph, arrays = CASES[name].build()
    expected = results_of(xg.Session(graph, isa="avx2", threads=3), arrays)
    session = xg.Session(graph, isa="avxvnni", threads=3)
    actual = run_guarded(session, graph, arrays, expected, at_end=True)
    assert [x.tobytes() for x in actual] == [x.tobytes() for x in expected]


@needs_avxvnni
@pytest.mark.parametrize("mode", ["row", 32, 8])
@pytest.mark.parametrize("form", [form for form in FORMS if "int" in form])
def test_blocks_of_bytes(form, mode):
    b = xg.Builder()
    w, real = weights(b, form, (27, 192))
    y = prepared(b.input("x", ("n", 192)), mode).fully_connected(w)
    session = xg.Session(b.output("y", y).build(), isa="avxvnni")
    for rows in range(1, 14):
        given = exact_inputs((rows, 192), mode)
        wanted = given @ real.T
        assert abs(session(given.astype(np.float32)) - wanted).max() <= 1e-5 * abs(wanted).max()


@pytest.mark.parametrize(
    ("present", "cap", "chosen"),
    [
        ("generic avx2 avxvnni", None, "avxvnni"),
        ("generic avx2 avxvnni", "avx512", "avxvnni"),
        ("generic avx2 avxvnni", "avx2", "avx2"),
        ("generic avx2 avx512 avxvnni", None, "avx512"),
        ("generic avx2 avx512", "avxvnni", "avx2"),
    ],
)
def test_it_ranks_between_avx2_and_avx512(monkeypatch, present, cap, chosen):
    monkeypatch.delenv("XGRAPH_ISA", raising=False)
    monkeypatch.setattr(machine, "isas", lambda: {name: name for name in present.split()})
    monkeypatch.setattr(system, "architecture", lambda: "x86_64")
    assert machine.choose_isa(cap) == chosen
