import json

import pytest
from small_models import cnn, graph_of, line_of, normal, samples

import xgraph as xg
from xgraph.tools import profile


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr(profile, "_SECONDS", 0)


def test_every_node_is_in_a_step(device):
    graph = cnn()
    steps = device(graph).profile(samples(graph)[0]).steps
    names = {name for step in steps for name in step.nodes}
    assert len(names) == len(graph.nodes)
    assert all(f"= {name.partition(':')[0]}(" in line_of(graph, name) for name in names)


def test_folded_and_fused_nodes_are_in_the_step_of_their_layer(native_device):
    graph = graph_of(lambda x: (x @ normal(64, 32) * normal(32) + normal(32)).relu().softmax())
    plan = native_device(graph).plan({"x": normal(5, 64)})
    layer = next(step for step in plan.steps if step.nodes)
    assert layer.nodes[:4] == ("matmul:4", "multiply:6", "add:8", "clamp:9")
    assert layer.flops >= 2 * 5 * 64 * 32 and layer.result == "float32[5, 32]"
    assert "arena" in str(plan) and json.loads(plan.to_json())["arena_size"] == plan.arena_size


def test_an_epilogue_that_runs_apart_names_its_nodes():
    graph = graph_of(lambda x: abs(x @ normal(64, 32)))
    steps = xg.Session(graph).plan(xg.random_inputs(graph)).steps
    assert all(step.nodes and step.bytes for step in steps)


def test_without_optimization_each_node_is_a_step():
    graph = graph_of(lambda x: x.exp().tanh().abs())
    plan = xg.Session(graph, optimize=False).plan({"x": normal(5, 64)})
    assert [s.nodes for s in plan.steps][:3] == [("exp:3",), ("tanh:4",), ("abs:5",)]
    assert plan.arena_size >= 5 * 64 * 4


def test_table_json_and_trace_agree(tmp_path):
    timed = xg.Session(cnn()).profile(samples(cnn())[0])
    assert timed.total.seconds == pytest.approx(sum(step.seconds for step in timed.steps))
    assert len(str(timed).splitlines()) == len(timed.steps) + 5 and "measured GB/s" in str(timed)
    slowest = max(range(len(timed.steps)), key=lambda index: timed.steps[index].seconds)
    assert timed.table(top=1).splitlines()[1].split()[0] == str(slowest)

    timed.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert [span["args"] for span in spans] == json.loads(timed.to_json())["steps"]
    assert [s["dur"] for s in spans] == pytest.approx(
        [s.seconds * 1e6 for s in timed.steps], abs=1e-3
    )
    assert [s["ts"] for s in spans[1:]] == pytest.approx([s["ts"] + s["dur"] for s in spans[:-1]])


def test_a_graph_with_nothing_to_do(device):
    timed = device(graph_of(lambda x: x.relu())).profile({"x": normal(0, 64)})
    assert timed.total.flops == 0 and "steps on" in str(timed)
