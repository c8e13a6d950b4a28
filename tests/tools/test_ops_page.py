import ops_page
import pytest

import xgraph as xg


def test_the_page_is_current():
    current = ops_page.PAGE.read_text("utf-8") == ops_page.page()
    assert current, "docs/ops.md is out of date; run python tests/scripts/ops_page.py"


@pytest.mark.parametrize("kind", ops_page.TYPES)
def test_what_the_page_lists_runs(kind):
    graph = ops_page.graph_with(ops_page.LISTED, kind)
    outputs = xg.Session(xg.load(graph.to_bytes())).run(xg.random_inputs(graph))
    assert [(a.shape, a.dtype) for a in outputs.values()] == [
        (port.shape, port.dtype) for port in graph.outputs
    ]
