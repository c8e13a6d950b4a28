"""`versus=` and `against=`. No test depends on how long anything really takes."""

import csv
import importlib.util
import os
import sys
import time
from collections import Counter

import numpy as np
import pytest
from small_models import cnn, dense, graph_of, mlp, normal

import xgraph as xg
from xgraph.tools import sampling
from xgraph.tools.ratios import TRIALS, ratio_of
from xgraph.tools.step_changes import TimedPlan, step_changes

QUICK = {"seconds": 0.002, "threads": 1}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_PAUSES", 0)


def noisy_trials(generator, factor):
    """Both sides drift together; each session has a bias, and one sample in ten is interrupted."""
    shape = TRIALS, 9
    drift = np.exp(generator.normal(0, 0.1, shape).cumsum().reshape(shape))

    def side():
        logs = generator.normal(0, 0.02, (TRIALS, 1)) + generator.normal(0, 0.03, shape)
        return drift * np.exp(logs) * np.where(generator.random(shape) < 0.1, 5, 1)

    return (factor * side()).tolist(), side().tolist()


@pytest.mark.parametrize(("factor", "verdict"), [(1, "same"), (1.1, "slower"), (0.9, "faster")])
def test_intervals_hold_the_truth_and_find_a_tenth(factor, verdict):
    generator = np.random.default_rng(0)
    ratios = [ratio_of(*noisy_trials(generator, factor), "base") for _ in range(300)]
    assert sum(ratio.low <= factor <= ratio.high for ratio in ratios) >= 297
    assert Counter(ratio.verdict for ratio in ratios)[verdict] >= (297 if factor == 1 else 270)


def test_the_interval_is_that_of_a_trimmed_mean():
    stats = pytest.importorskip("scipy.stats")
    logs = np.random.default_rng(1).normal(0.1, 0.2, TRIALS)
    ratio = ratio_of(np.exp(logs)[:, None].tolist(), [[1.0]] * TRIALS, "base")
    yuen = stats.ttest_ind(logs, np.zeros(TRIALS), equal_var=False, trim=0.2)
    low, high = yuen.confidence_interval(0.99)
    assert np.log([ratio.low, ratio.high]) == pytest.approx([low - 0.01, high + 0.01], abs=1e-4)


@pytest.mark.parametrize("settles", [False, True])
def test_turns_cancel_a_machine_that_slows_down(monkeypatch, settles):
    now, openings = [0.0], Counter()
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Simulated:
        def __init__(self, seconds):
            self.seconds = seconds

        def open(self):
            openings[self] += 1

        def close(self):
            pass

        def time(self, runs):
            now[0] += (took := runs * self.seconds * (1 + now[0]))
            return took

    trials = sampling.in_turns([Simulated(1.1e-5), Simulated(1e-5)], 0.5, settles=settles)
    assert ratio_of(*trials, "base").ratio == pytest.approx(1.1, abs=0.01)
    assert list(openings.values()) == [TRIALS] * 2 and 1 <= now[0] < 2.5


def timed_plan(graph, seconds, **options):
    plan = xg.Session(graph, **options).plan(xg.random_inputs(graph))
    return TimedPlan(graph, plan, [seconds] * len(plan.steps))


def test_steps_are_matched_across_fusion():
    graph = cnn()
    apart, fused = timed_plan(graph, 1, optimize=False), timed_plan(graph, 1)
    changes = step_changes(apart, fused)
    assert sum(x.added_seconds for x in changes) == len(apart.seconds) - len(fused.seconds)
    assert all(x.kernels and x.baseline_kernels for x in changes)
    assert changes[0].nodes[0] == "conv2d:4" and len(changes[0].kernels) > 3


def test_an_added_step_accounts_for_the_change():
    def layers(middle):
        return graph_of(lambda x: middle(x @ normal(64, 32)) @ normal(32, 8))

    longer, shorter = (timed_plan(layers(op), 1) for op in (xg.Value.softmax, xg.Value.relu))
    first, *rest = step_changes(longer, shorter)
    assert [node.split(":")[0] for node in first.nodes][-1] == "softmax"
    assert [x.added_seconds for x in (first, *rest)] == [1] + [0] * len(rest)


def test_versus_gives_each_group_a_ratio_to_its_first(tmp_path):
    results = xg.bench({"a": dense(), "b": mlp()}, batch=[1, 4], versus="graph", **QUICK)
    assert [(r.settings["graph"], r.settings["batch"], len(r.ratios)) for r in results] == [
        *(("a", 1, 0), ("b", 1, 1), ("a", 4, 0), ("b", 4, 1))
    ]
    ratio = results.ratios[1]
    assert (ratio.baseline, ratio.baseline_seconds) == ("graph=a", results[2].seconds)
    assert ratio.low < ratio.ratio < ratio.high and "99% interval" in str(results)
    assert any(not step.baseline_kernels for step in ratio.steps)
    assert "baseline's kernels" in ratio.explanation()
    results.save(tmp_path / "run.json")
    assert xg.Results.load(tmp_path / "run.json") == results
    cells = [row["ratio to graph=a"] for row in csv.DictReader(results.to_csv().splitlines())]
    assert cells[2:] == ["", str(ratio.ratio)]
    axes = results.plot(tmp_path / "ratios.png", x="batch", y="ratio").axes[0]
    assert axes.collections[0].get_segments()[1].tolist() == [[4, ratio.low], [4, ratio.high]]


def test_devices_are_compared_although_only_one_has_threads():
    results = xg.bench(dense(), device=["cpu", "reference"], versus="device", **QUICK)
    assert [ratio.baseline for ratio in results.ratios] == ["device=cpu, threads=1"]


def test_against_callables():
    def scribble(x):
        y = x @ normal(64, 64).T
        x[...] = 0
        return {"y": y}

    graph, inputs = dense(), {"x": normal(3, 64)}
    (result,) = xg.bench(graph, inputs, against=[scribble, xg.Session(graph)], **QUICK)
    assert [ratio.baseline for ratio in result.ratios] == ["scribble", "Session"]
    assert inputs["x"].all() and min(ratio.baseline_seconds for ratio in result.ratios) > 0


@pytest.mark.parametrize("library", ["onnxruntime", "openvino"])
def test_against_libraries(library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    (ratio,) = xg.bench(mlp(), batch=3, against=library, **QUICK).ratios
    assert ratio.baseline == library and 0 < ratio.low < ratio.high
    assert os.environ["ORT_DISABLE_TELEMETRY"] and sys.modules["openvino_telemetry"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"against": {"mine": lambda x: x}}, "mine's 'y' differs from xgraph's"),
        ({"against": lambda x: x * np.nan}, "differs from xgraph's by inf"),
        ({"against": lambda x: x[0]}, r"float32\[64\], and xgraph's is float32\[1, 64\]"),
        ({"against": lambda x: (x, x)}, "gave 2 of the graph's 1 outputs"),
        ({"against": lambda: 0}, "failed with TypeError"),
        ({"against": "tvm"}, "'openvino' or a callable, not 'tvm'"),
        ({"against": "openvino"}, "pip install openvino"),
        ({"against": abs, "cold": True}, "cannot be used with cold"),
        ({"versus": "threads", "batch": [1, 2]}, r"is swept \(batch\), not 'threads'"),
    ],
)
def test_what_cannot_be_compared_is_refused(options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(xg.Error, match=message):
        xg.bench(dense(), **options, **QUICK)
