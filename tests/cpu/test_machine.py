"""The choice of an instruction set."""

import ctypes
import mmap

import numpy as np
import pytest
from small_models import graph_of, normal

import xgraph as xg
from xgraph import system
from xgraph.cpu import machine


@pytest.mark.parametrize(
    ("architecture", "highest", "foreign"), [("x86_64", "amx", "neon"), ("aarch64", "neon", "avx2")]
)
def test_a_cap_must_be_of_this_architecture(monkeypatch, architecture, highest, foreign):
    generic = machine.isas()["generic"]
    monkeypatch.setattr(machine, "isas", lambda: {"generic": generic})
    monkeypatch.setattr(system, "architecture", lambda: architecture)
    assert machine.choose_isa(highest) is generic
    with pytest.raises(xg.Error, match=f"on {architecture}, .* not '{foreign}'"):
        machine.choose_isa(foreign)
    monkeypatch.setenv("XGRAPH_ISA", foreign)
    with pytest.raises(xg.Error, match=foreign):
        machine.choose_isa()


@pytest.mark.skipif("amx" not in machine.isas(), reason="needs AMX")
@pytest.mark.parametrize(("rows", "threads"), [(16, 1), (4096, 1), (4096, 2)])
def test_a_run_releases_the_matrix_registers(rows, threads):
    code = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(bytes.fromhex("c4e2794907c3"))  # sttilecfg (%rdi); ret
    address = ctypes.addressof(ctypes.c_char.from_buffer(code))
    graph = graph_of(lambda x: x.fully_connected(normal(64, 64)), (rows, 64))
    session = xg.Session(graph, threads=threads, precision="bfloat16")
    session(normal(rows, 64))
    configuration = np.ones(64, np.uint8)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(configuration.ctypes.data)
    assert not configuration.any()
