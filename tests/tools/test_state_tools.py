"""The tools, on a graph with state."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import xgraph as xg
from xgraph.cli import main
from xgraph.pytest_plugin import Golden

WEIGHTS = np.random.default_rng(0).standard_normal((16, 16), np.float32)


def stream(decay=0.5, name="level"):
    b = xg.Builder()
    x = b.input("x", ("batch", 16))
    level, seen = b.state(name, ("batch", 16)), b.state("seen", ("past", 16))
    rows = seen.concatenate(x.fully_connected(WEIGHTS))
    b.update(seen, rows).update(level, level * decay + x)
    return b.output("y", rows.sum(0) + level).build()


def test_diff_reports_states_and_updates():
    assert [d.kind for d in xg.diff(stream(), stream(decay=0.25))] == ["constant"]
    changes = {(d.kind, d.where) for d in xg.diff(stream(), stream(name="other"))}
    assert {("removed", "state 'level'"), ("inserted", "state 'other'")} <= changes
    rewired = stream().to_text().replace("update(level, ", "update(level, x)  # ")
    assert {d.kind for d in xg.diff(stream(), rewired)} == {"removed"}


def test_bench_sweeps_the_size_of_a_state():
    short, long = xg.bench(stream(), past=[0, 999], seconds=0.01, threads=1, progress=False)
    assert (short.settings["past"], long.settings["past"]) == (0, 999)
    assert long.flops - short.flops == 999 * 16


def test_profile_and_compare_leave_the_state_alone(device):
    session, inputs = device(stream()), {"x": WEIGHTS[:2]}
    state = session.new_state()
    session.run(inputs, state=state)
    assert "float32[16]" in [step.result for step in session.profile(inputs, state=state).steps]
    for start in state, None:
        found = xg.compare(stream(), inputs, state=start, device=device.kind)
        assert not found and list(found.outputs) == ["y", "next level", "next seen"]
    assert state.sizes == {"past": 2, "batch": 2}
    np.testing.assert_array_equal(state["level"], WEIGHTS[:2])


def test_golden_files_follow_a_state_through_runs(tmp_path):
    runs = [{"x": WEIGHTS[i : i + 1]} for i in range(3)]
    Golden(tmp_path, "test", update=True)(stream(), runs)
    Golden(tmp_path, "test", update=False)(stream(), runs)
    recorded = {
        port.name: port.value.data for port in xg.load(tmp_path / "test.outputs.xg").outputs
    }
    assert list(recorded) == ["run 0: y", "run 1: y", "run 2: y", "state: level", "state: seen"]
    np.testing.assert_allclose(recorded["state: level"][0], [0.25, 0.5, 1] @ WEIGHTS[:3], 1e-5)
    with pytest.raises(pytest.fail.Exception, match="run 2: y"):
        Golden(tmp_path, "test", update=False)(stream(), runs[::-1])


def test_quantizing_keeps_the_state():
    graph = xg.quantize(stream(), "int8", [{"x": WEIGHTS}], progress=False)
    results = []
    for session in map(xg.Session, (graph, stream())):
        state = session.new_state()
        results.append([session(WEIGHTS[i : i + 2], state=state) for i in (0, 2)])
    assert graph != stream()
    np.testing.assert_allclose(*results, atol=1)


def test_the_command_line(tmp_path, monkeypatch):
    def xgraph(line):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(tmp_path)
    stream().save("net.xg")
    np.save("x.npy", WEIGHTS[:1])
    y = json.loads(xgraph("run net.xg -i x.npy --dim past=5 --json"))["outputs"]["y"]["values"]
    np.testing.assert_allclose(y, WEIGHTS[:1] @ WEIGHTS.T, atol=1e-5)
    assert [s["name"] for s in json.loads(xgraph("inspect net.xg --json"))["states"]] == [
        "level",
        "seen",
    ]
    assert "style=dashed" in xgraph("inspect net.xg --dot")
    assert "agree" in xgraph("compare net.xg --dim past=3")
    assert "float32[16]" in xgraph("profile net.xg --dim past=3 --plan")
    xgraph("convert net.xg fixed.xg --dim batch=2")
    assert xg.load("fixed.xg").dynamic_dims == ("past",)
