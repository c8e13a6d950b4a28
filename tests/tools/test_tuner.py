"""The tuner, on a clock that only runs advance, by times that each test makes up."""

import pickle
import threading
import time

import numpy as np
import pytest
from click.testing import CliRunner
from devices import NATIVE
from small_models import graph_of, normal

import xgraph as xg
from xgraph.cli import main
from xgraph.cpu import backend as cpu
from xgraph.runtime.programs import ProgramBackend, ProgramExecutable
from xgraph.tools import display
from xgraph.vulkan import backend as vulkan


class Clock:
    """A step takes 50 ms, times `factor(picks, executable)`. A compilation takes a second."""

    def __init__(self, monkeypatch):
        self.now, self.attempts, self.whole_factor = 0.0, [], lambda executable: 1
        self.factor = lambda picks, executable: 0.5 if picks.get("algorithm") == "gemm" else 1
        self.compile_seconds, attempt = 1, ProgramBackend.attempt

        def counted(backend, graph, sizes, winners):
            self.now += self.compile_seconds
            self.attempts.append([picks for picks in winners.values() if picks])
            return attempt(backend, graph, sizes, winners)

        def time_runs(executable, inputs, outputs, runs, cold):
            seconds = sum(self.time_steps(executable)) * self.whole_factor(executable)
            self.now += seconds * (runs - 1)
            return seconds * runs

        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(ProgramBackend, "attempt", counted)
        monkeypatch.setattr(ProgramExecutable, "time_steps", lambda x, *_: self.time_steps(x))
        monkeypatch.setattr(vulkan.VulkanBackend, "wake", lambda _: None)
        for device in cpu, vulkan:
            monkeypatch.setattr(device._Executable, "time", time_runs)

    def time_steps(self, executable):
        seconds = [0.05 * self.factor(picks_of(x), executable) for x in executable.steps()]
        self.now += sum(seconds)
        return seconds


def picks_of(step):
    return {choice.kind: choice.names[0] for choice in step.choices} | {"flops": step.flops}


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def layer(x, outputs=16):
    return x.conv2d(normal(outputs, 3, 3, x.shape[-1]), padding="same")


def one_layer(batch=1):
    return graph_of(layer, (batch, 8, 8, 16))


def in_use(session, inputs, kind="algorithm", **state):
    offers = (x for step in session.plan(inputs, **state).steps for x in step.alternatives.items())
    return [names[0] for key, names in offers if key.startswith(kind)]


def check_result(session, inputs):
    expected = xg.Session(session.graph, device="reference").run(inputs)["y"]
    np.testing.assert_allclose(session.run(inputs)["y"], expected, atol=1e-4)


def test_the_winner_runs_and_travels_in_a_cache_and_in_a_pickle(clock, tmp_path):
    graph, cache = one_layer(), tmp_path / "cache"
    inputs = xg.random_inputs(graph)
    usual = xg.Session(graph, cache=cache).run(inputs)["y"].tobytes()
    tuned = xg.Session(graph, tune=True, cache=cache)
    forced = xg.Session(graph, force={"algorithm": "gemm"}).run(inputs)["y"].tobytes()
    assert tuned.run(inputs)["y"].tobytes() == forced != usual
    tuned.close()
    clock.attempts.clear()
    later = [xg.Session(graph, cache=cache, tune=tune) for tune in (False, True)]
    cache.unlink()
    later.append(pickle.loads(pickle.dumps(tuned)))
    assert not clock.attempts
    for session in later:
        assert session.run(inputs)["y"].tobytes() == forced
        assert in_use(session, inputs) == ["gemm"]


def test_only_a_larger_budget_tunes_a_cache_again(clock, tmp_path):
    graph, cache = one_layer("n"), tmp_path / "cache"

    def algorithm(tune, size=1):
        session = xg.Session(graph, tune=tune, cache=cache)
        return in_use(session, xg.random_inputs(graph, {"n": size}))

    assert algorithm(1) == algorithm(1) == ["winograd"]  # There is no time for a trial.
    assert algorithm(True) == ["gemm"]
    algorithm(1, size=8), algorithm(False, size=32)  # Each adds a program to the file.
    clock.attempts.clear()
    assert algorithm(True) == algorithm(1) == ["gemm"]
    assert not clock.attempts


def test_a_tuning_is_not_lost_without_a_warning(clock, tmp_path):
    graph, cache = one_layer(), tmp_path / "cache"
    xg.Session(graph, tune=True, threads=1, cache=cache)
    with pytest.warns(RuntimeWarning, match="was tuned, but did not suit"):
        xg.Session(graph, threads=2, cache=cache)
    with pytest.warns(RuntimeWarning, match="could not be written"):
        xg.Session(graph, tune=True, cache=cache / "below a file")


def test_a_pickle_drops_its_winners_on_another_device(clock, monkeypatch):
    pickled = pickle.dumps(xg.Session(one_layer(), tune=True))
    monkeypatch.setattr(cpu.cores, "l2_size", lambda threads: 96 << 10)
    clock.factor = lambda picks, _: 1
    session = pickle.loads(pickled)
    assert in_use(session, xg.random_inputs(session.graph)) == ["winograd"]


def test_a_choice_that_only_a_winner_offers_is_tuned_too(clock):
    graph = graph_of(lambda x: layer(x, 64), (1, 8, 8, 16))
    inputs = xg.random_inputs(graph)
    steps = xg.Session(graph, force={"algorithm": "gemm"}).plan(inputs).steps
    tile = next(x[-1] for step in steps for key, x in step.alternatives.items() if "tile" in key)
    clock.factor = lambda x, _: 0.5 ** ((x["algorithm"] == "gemm") * (1 + (x.get("tile") == tile)))
    session = xg.Session(graph, tune=True)
    assert in_use(session, inputs) + in_use(session, inputs, "tile") == ["gemm", tile]
    check_result(session, inputs)


@pytest.mark.parametrize("fault", ["small", "whole program", "other size", "luck", "forced"])
def test_the_default_stays_without_a_sure_gain(clock, fault):
    def factor(picks, executable):
        if picks["algorithm"] != "gemm":
            return 1
        slower = {"other size": executable.sizes != (8,), "luck": len(clock.attempts) > 2}
        return 0.99 if fault == "small" else 1.1 if slower.get(fault) else 0.5

    clock.factor = factor
    if fault == "whole program":
        clock.whole_factor = lambda x: 3 if picks_of(x.steps()[0])["algorithm"] == "gemm" else 1
    force = {"algorithm": "winograd"} if fault == "forced" else None
    session = xg.Session(one_layer("n"), tune=True, force=force)
    assert in_use(session, xg.random_inputs(session.graph, {"n": 8})) == ["winograd"]
    assert any({"algorithm": "gemm"} in picks for picks in clock.attempts) == (fault != "forced")


def test_a_gain_that_noise_hides_is_timed_again(clock, monkeypatch):
    budgets = []

    def in_turns(pair, budget, **_):
        budgets.append(budget)
        noise = 0.5 if len(budgets) == 1 else 0.01
        return [[1.0]] * 12, [[0.9 + noise * (-1) ** trial] for trial in range(12)]

    monkeypatch.setattr("xgraph.tools.tuner.in_turns", in_turns)
    session = xg.Session(one_layer(), tune=True)
    assert in_use(session, xg.random_inputs(session.graph)) == ["gemm"]
    assert budgets[1] > budgets[0]


def test_equal_steps_are_tuned_once_and_the_most_costly_first_within_the_budget(clock):
    graph = graph_of(lambda x: layer(layer(layer(x, 32), 32), 32), (1, 8, 8, 16))
    large = 2 * 64 * 9 * 32 * 32
    clock.factor = lambda x, _: (3 if x["flops"] >= large else 1) / (1 + (x["algorithm"] == "gemm"))
    session = xg.Session(graph, tune=25)
    assert clock.now <= 25
    assert clock.attempts[1] == [{"algorithm": "gemm"}]
    assert in_use(session, xg.random_inputs(graph)) == ["winograd", "gemm", "gemm"]
    assert in_use(xg.Session(graph, tune=100), xg.random_inputs(graph)) == ["gemm"] * 3


def test_a_short_budget_suffices_for_a_quick_program(clock):
    clock.compile_seconds = 0.01
    clock.factor = lambda picks, _: 1e-3 / (1 + (picks["algorithm"] == "gemm"))
    session = xg.Session(one_layer(), tune=0.3)
    assert clock.now <= 0.3
    assert in_use(session, xg.random_inputs(session.graph)) == ["gemm"]


def test_ctrl_c_loses_no_trial(clock, tmp_path):
    usual = clock.factor

    def interrupting(picks, executable):
        if len(clock.attempts) == 3:
            raise KeyboardInterrupt
        return usual(picks, executable)

    xg.Session(one_layer(), tune=True)
    whole, clock.attempts, clock.factor = clock.attempts, [], interrupting
    with pytest.raises(KeyboardInterrupt):
        xg.Session(one_layer(), tune=True, cache=tmp_path / "cache")
    clock.attempts, clock.factor = [], usual
    session = xg.Session(one_layer(), tune=True, cache=tmp_path / "cache")
    assert clock.attempts[1:] == whole[2:]
    assert in_use(session, xg.random_inputs(session.graph)) == ["gemm"]


def test_each_class_of_sizes_has_its_winner_for_good(clock):
    clock.factor = lambda x, run: 0.5 if x["algorithm"] == "gemm" and run.sizes[0] < 8 else 1
    graph = one_layer("n")
    session = xg.Session(graph, tune=1000, sizes={"n": (2, 31)})
    clock.attempts.clear()
    for size, algorithm in (2, "gemm"), (7, "gemm"), (8, "winograd"), (31, "winograd"):
        inputs = xg.random_inputs(graph, {"n": size})
        forced = xg.Session(graph, force={"algorithm": algorithm})
        assert session.run(inputs)["y"].tobytes() == forced.run(inputs)["y"].tobytes()
    assert not clock.attempts


def test_threads_that_share_a_session_tune_it_once(clock):
    session, results = xg.Session(one_layer("n"), tune=True), []
    x = normal(3, 8, 8, 16)
    threads = [threading.Thread(target=lambda: results.append(session(x))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 4
    assert len({result.tobytes() for result in results}) == clock.attempts.count([]) == 1


def test_state_indices_and_random_numbers_are_as_without_tuning(clock):
    b = xg.Builder()
    past = b.state("past", ("length", 8, 8, 16))
    rows = b.constant(normal(5, 8, 8, 16))[b.input("ids", (1,), np.int32) - 100]
    whole = b.concat([past, layer(rows) + b.fresh_seed(1).random_normal((16,))], 0)
    b.update(past, whole)
    graph = b.output("y", whole.sum(0)).build()
    usual, tuned = xg.Session(graph), xg.Session(graph, tune=1000)
    states, ids = (usual.new_state(), tuned.new_state()), np.array([103], np.int32)
    for _ in range(3):
        expected = usual(ids, state=states[0])
        np.testing.assert_allclose(tuned(ids, state=states[1]), expected, atol=1e-4)
    assert states[1].sizes == {"length": 3}
    assert in_use(tuned, {"ids": ids}, state=states[1]) == ["gemm"]


def test_a_loop_is_tuned(clock):
    b = xg.Builder()
    start = b.input("x", (1, 8, 8, 16)), b.constant(np.int32(0))
    y, _ = b.while_loop(lambda x: x[1] < 3, lambda x: (layer(x[0]), x[1] + 1), start)
    session = xg.Session(b.output("y", y).build(), tune=True)
    check_result(session, inputs := xg.random_inputs(session.graph))
    assert in_use(session, inputs) == ["gemm"]


@pytest.mark.parametrize("native_device", [x for x in NATIVE if x.kind == "vulkan"], indirect=True)
def test_vulkan_is_tuned_with_state(native_device, clock, tmp_path):
    clock.factor = lambda picks, _: 0.5 if picks.get("algorithm") == "direct" else 1
    b = xg.Builder()
    past = b.state("past", ("length", 8))
    whole = b.concat([past, b.input("x", (9, 32)).fully_connected(normal(8, 32))], 0)
    b.update(past, whole)
    graph, x = b.output("y", whole).build(), normal(9, 32)
    for tune in 30, False:
        session = xg.Session(graph, device="vulkan", tune=tune, cache=tmp_path / "cache")
        y = session(x, state=session.new_state())
        np.testing.assert_allclose(y, x @ normal(8, 32).T, atol=1e-5)
        assert in_use(session, {"x": x}) == ["direct"]


def test_bench_shows_the_gain_and_keeps_the_winners(clock, tmp_path, monkeypatch):
    monkeypatch.setattr("xgraph.tools.measuring.sample", lambda *_: [0.0])
    monkeypatch.setattr(
        cpu.CpuBackend, "roofline", lambda _: cpu.Roofline({"float32": 1}, ((1, 1),))
    )
    graph, cache = one_layer(), tmp_path / "cache"
    graph.save(path := tmp_path / "net.xg")
    result = CliRunner().invoke(main, ["bench", str(path), "--tune", "--cache", str(cache)])
    assert result.exit_code == 0, result.output
    assert "0.500" in result.output
    assert "faster" in result.output
    assert in_use(xg.Session(graph, cache=cache), xg.random_inputs(graph)) == ["gemm"]


def test_compile_keeps_to_its_budget(clock, tmp_path):
    one_layer().save(path := tmp_path / "net.xg")

    def compiled(*options):
        clock.attempts.clear()
        return CliRunner().invoke(main, ["compile", str(path), str(tmp_path / "net.xgp"), *options])

    assert compiled("--tune").exit_code == 0
    assert [{"algorithm": "gemm"}] in clock.attempts
    assert compiled("--tune", "--tune-seconds", "1").exit_code == 0
    assert clock.attempts == [[]]  # There is no time for a trial.
    assert "needs --tune" in compiled("--tune-seconds", "1").output


def test_bench_refuses_a_cache_that_it_would_not_use(tmp_path):
    with pytest.raises(xg.Error, match="tuning_cache needs tune="):
        xg.bench(one_layer(), tuning_cache=tmp_path / "cache")


def test_progress_shows_only_on_a_terminal(clock, capsys, monkeypatch):
    from rich.console import Console

    xg.Session(one_layer(), tune=True)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(display, "_screen", lambda: Console(stderr=True, force_terminal=True))
    xg.Session(one_layer(), tune=True)
    assert "Tuning" in capsys.readouterr().err


@pytest.mark.parametrize("tune", ["yes", 0, -1.0, float("inf"), float("nan")])
def test_a_bad_budget_is_refused(tune):
    with pytest.raises(xg.Error, match="tune must be"):
        xg.Session(one_layer(), tune=tune)
