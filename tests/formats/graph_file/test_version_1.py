"""The files in version_1/ were written by release 0.1.0. They are never written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from specimens import RECIPES, inputs_for, specimen

import xgraph as xg
from xgraph.pytest_plugin import Golden

FOLDER = Path(__file__).parent / "version_1"
SPECIMENS = sorted(FOLDER.glob("test_*-*.xg"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("path", SPECIMENS, ids=lambda path: path.stem)
def test_a_graph_file_opens_whole(path):
    assert path.read_bytes()[8] == 1
    name = path.stem.partition("-")[2]
    assert name in RECIPES
    assert xg.load(path) == specimen(name)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_text_gives_the_results_that_it_gave():
    graph = xg.load(FOLDER / "test_text_and_outputs.xgt")
    results = xg.Session(graph, device="reference").run(inputs_for(graph))
    recorded = xg.load(FOLDER / "test_text_and_outputs.outputs.xgt").outputs
    assert list(results) == [port.name for port in recorded]
    for port in recorded:
        actual, expected = (a.astype(np.float64) for a in (results[port.name], port.value.data))
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-6, err_msg=port.name)


def loop(bias=0.5):
    """The graph in test_loop.*, which hold the weights once for each use."""
    b = xg.Builder()
    x, weights = b.input("x", (1, 16)), np.arange(256, dtype=np.float32).reshape(16, 16) / 4096
    for _ in range(3):
        x = x @ weights + bias
    return b.output("y", x).build()


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize("format", ["xgraph", "text"])
def test_golden_files_pass_and_are_not_rewritten(tmp_path, format, update):
    for path in FOLDER.glob("test_loop.*"):
        shutil.copy(path, tmp_path)
    before = contents(tmp_path)
    Golden(tmp_path, "test_loop", update)(loop(), {"x": np.ones((1, 16), "f")}, format=format)
    assert contents(tmp_path) == before
    with pytest.raises(pytest.fail.Exception, match=r"0\.5 -> 0\.75"):
        Golden(tmp_path, "test_loop", False)(loop(0.75), format=format)


def test_the_brief_form_has_the_digests_that_it_had():
    _, *lines, _ = loop().to_text(brief=True).splitlines()
    assert lines == (FOLDER / "test_loop.brief.xgt").read_text().splitlines()[1:]


def test_damage_to_the_nodes_is_refused():
    data = bytearray((FOLDER / "test_loop.xg").read_bytes())
    data[100] ^= 1
    with pytest.raises(xg.Error, match="checksum"):
        xg.load(data)
