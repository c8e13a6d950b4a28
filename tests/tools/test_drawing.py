import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from small_models import cnn, graph_of, normal

import xgraph as xg

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def test_dot_has_a_box_for_each_node_and_port():
    dot = graph_of(lambda x: x.fully_connected(normal(8, 64)) * 2).to_dot()
    assert dot.count("[label=") == 4 and '"fully_connected:4" -> "multiply:6"' in dot
    assert "float32[8, 64]" in dot and "float32[batch, 8]" in dot


@needs_graphviz
def test_graphviz_reads_the_graph_that_we_meant():
    graph = cnn()
    laid_out = subprocess.check_output(["dot", "-Tjson"], input=graph.to_dot().encode())
    edges = sum(operand.data is None for node in graph.nodes for operand in node.inputs)
    parsed = json.loads(laid_out)
    assert (len(parsed["objects"]), len(parsed["edges"])) == (len(graph.nodes) + 2, edges + 1)


@needs_graphviz
@pytest.mark.parametrize("name", ['a"] x [URL="b', "<script>&amp;", "back\\N\\", "größe"])
def test_names_stay_text(name):
    b = xg.Builder()
    graph = b.output(name, b.input(name, (name,)).relu()).output("c", normal(2)).build()
    picture = ElementTree.fromstring(graph._repr_mimebundle_()["image/svg+xml"])
    assert [text.text for text in picture.iterfind(".//{*}text")].count(name) == 2


def test_without_graphviz_a_notebook_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    bundle = cnn()._repr_mimebundle_()
    assert list(bundle) == ["text/plain"] and "Install Graphviz" in bundle["text/plain"]


@needs_graphviz
def test_a_huge_graph_is_not_laid_out():
    graph = graph_of(lambda x: sum([x] * 2000, x))
    assert "too large" in graph._repr_mimebundle_()["text/plain"]
