"""The choice of an instruction set."""

import pytest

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
