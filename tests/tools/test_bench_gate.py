"""The regression gate, on results whose times are set by hand."""

from pathlib import Path

import attrs
import pytest
from small_models import dense, graph_of, normal

import xgraph as xg
from xgraph.cli import main

RELEASED = Path(__file__).with_name("bench_0_1_0.json")


def run(graph, inputs=None, **options):
    options = {"threads": 1, "isa": "generic", "seconds": 0.002} | options
    times = dict.fromkeys(["low_seconds", "seconds", "high_seconds"], 1.0)
    return xg.Results(attrs.evolve(r, **times) for r in xg.bench(graph, inputs, **options))


@pytest.fixture(scope="module")
def before():
    return run(dense(), batch=[1, 8])


def failures(changes):
    return [[x.kind for x in change.mismatches if x.fails] for change in changes]


def test_a_run_records_what_it_measured(before):
    assert (before[1].digest, before[1].version) == (dense().digest, xg.__version__)
    assert before[1].shapes == "[8, 64]" and before[1].hardware
    changes = run(dense(), batch=[1, 8, 9]).compare(before)
    assert changes.passed and not any(change.mismatches for change in changes)


def test_a_larger_graph_with_a_case_missing_fails(before):
    after = run(dense(96), batch=1)
    changes = after.compare(before)
    assert failures(changes) == [["graph", "graph"], ["missing"]] and not changes.passed
    assert "8.19 kFLOP, and is 18.4 kFLOP" in str(changes)
    assert not after.compare(before, allow="graph").passed
    assert after.compare(before, allow=["graph", "missing"]).passed
    with pytest.raises(xg.Error, match="allow takes 'device'"):
        after.compare(before, allow="slower")


@pytest.mark.parametrize(
    ("field", "text", "passes"),
    [("device", "cpu (sse, 1 thread)", False), ("hardware", "Z80", False), ("version", "0", True)],
)
def test_a_mismatch_is_reported(before, field, text, passes):
    baseline = xg.Results(attrs.evolve(r, **{field: text}) for r in before)
    changes = before.compare(baseline)
    assert changes.passed == changes.record()["passed"] == passes and text in str(changes)
    assert before.compare(baseline, allow="device").passed


def test_other_weights_pass_but_other_inputs_fail(before):
    retrained = graph_of(lambda x: x.fully_connected(normal(64, 64, seed=1)))
    changes = run(retrained, batch=[1, 8]).compare(before)
    assert changes.passed and "digest differs" in str(changes)
    few, many = (run(dense(), {"x": normal(rows, 64)}) for rows in (2, 3))
    assert failures(many.compare(few)) == [["graph"]]


def test_results_that_version_0_1_0_saved_are_a_baseline(before):
    saved = xg.Results.load(RELEASED)
    assert [(r.settings["batch"], r.flops, r.digest) for r in saved] == [
        *((1, 8192, ""), (8, 65536, ""))
    ]
    changes = before.compare(RELEASED)
    assert len(changes.slower) == 2 and failures(changes) == [[], []]
    assert "recorded neither" in str(changes)
    assert failures(run(dense(96), batch=[1, 8]).compare(saved)) == [["graph"], ["graph"]]


@pytest.mark.parametrize(("seconds", "status", "kept"), [(2.0, 1, 1.0), (0.5, 0, 0.5)])
def test_only_a_run_that_passes_replaces_its_baseline(before, tmp_path, seconds, status, kept):
    times = dict.fromkeys(["low_seconds", "seconds", "high_seconds"], seconds)
    xg.Results(attrs.evolve(r, **times) for r in before).save(new := tmp_path / "new.json")
    before.save(old := tmp_path / "old.json")
    with pytest.raises(SystemExit) as ended:
        main(["bench", str(new), "--baseline", str(old), "--save", str(old)])
    assert ended.value.code == status and xg.Results.load(old)[0].seconds == kept


def test_a_model_is_timed_beside_itself(tmp_path, capsys):
    dense().save(path := str(tmp_path / "m.xg"))
    with pytest.raises(SystemExit) as ended:
        main(["bench", path, path, "--versus", "graph", "--seconds", "0.002"])
    assert ended.value.code == 0 and "m.xg (2)" in capsys.readouterr().out
