"""`~` means the home folder in every path that a user gives."""

import os

import numpy as np
import pytest
from click.testing import CliRunner
from specimens import specimen

import xgraph as xg
from xgraph.cli import main


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in "home", "work":
        (tmp_path / name).mkdir()
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    assert not os.listdir(tmp_path / "work")


def test_graphs_and_results(home):
    specimen("abs").save("~/m.xg")
    assert xg.load("~/m.xg") == xg.load(home / "m.xg") == specimen("abs")
    xg.Results().save("~/r.json")
    assert xg.Results.load("~/r.json") == xg.Results.load(home / "r.json") == ()


def test_the_command(home):
    b = xg.Builder()
    b.output("y", -b.input("x", (2,))).build().save(home / "m.xg")
    np.save(home / "x.npy", np.ones(2, np.float32))
    for line in "convert ~/m.xg ~/m.xgt --json", "run ~/m.xgt -i x=~/x.npy --output=~/y.npy":
        assert CliRunner().invoke(main, line).exit_code == 0
    assert np.load(home / "y.npy").tolist() == [-1, -1]


def test_a_cache(home):
    b = xg.Builder()
    xg.Session(b.output("y", -b.input("x", (2,))).build(), cache="~/caches/m")
    assert (home / "caches" / "m").is_file()
