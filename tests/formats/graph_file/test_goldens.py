"""Pins the bytes of our own formats. After an intended change: pytest --xgraph-update."""

import pytest
from specimens import OP_RECIPES, RECIPES, TYPE_RECIPES, inputs_for, specimen

from xgraph.ir.dtypes import BY_NAME
from xgraph.ir.node import OPS


@pytest.mark.parametrize("name", OPS)
def test_op(xgraph_golden, name):
    assert name in OP_RECIPES, "add a recipe for this op to tests/support/specimens.py"
    graph = specimen(name)
    assert OPS[name] in {node.op for node in graph.nodes}
    xgraph_golden(graph)


@pytest.mark.parametrize("name", TYPE_RECIPES)
def test_datatype(xgraph_golden, name):
    xgraph_golden(specimen(name))


def test_every_dtype_has_a_golden():
    assert {value.dtype.name for value in specimen(*TYPE_RECIPES).values} == set(BY_NAME)


def test_text_and_outputs(xgraph_golden):
    graph = specimen(*sorted(RECIPES))
    xgraph_golden(graph, inputs_for(graph), format="text", device="reference")
