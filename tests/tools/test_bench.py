import csv
import json
import time

import attrs
import numpy as np
import pytest
from small_models import dense, graph_of, normal

import xgraph as xg
from xgraph.tools import display
from xgraph.tools.sampling import sample

QUICK = {"seconds": 0.002}


@pytest.fixture(scope="module")
def sweep():
    return xg.bench(dense, n=[16, 32, 256], sizes={"batch": [1, 4]}, **QUICK)


def test_counts_the_work_of_a_product(native_device):
    device = native_device
    options = {"device": device.kind, "isa": device.name if device.kind == "cpu" else None}
    (result,) = xg.bench(dense(64), batch=8, cold=device.kind == "vulkan", **options, **QUICK)
    assert (result.flops, result.bytes) == (2 * 8 * 64 * 64, 4 * (64 * 64 + 2 * 8 * 64))
    assert 0 < result.low_seconds <= result.seconds <= result.high_seconds
    assert result.gflops == pytest.approx(result.flops / result.seconds / 1e9)
    assert min(result.load_seconds, result.first_run_seconds, result.roofline_share) > 0
    assert device.name in result.device


def test_sweeps_every_combination(sweep):
    wanted = [(n, batch) for n in (16, 32, 256) for batch in (1, 4)]
    assert [(r.settings["n"], r.settings["batch"]) for r in sweep] == wanted
    assert [r.flops for r in sweep] == [2 * batch * n * n for n, batch in wanted]
    assert len(str(sweep).splitlines()) == 1 + len(wanted)


def test_random_sizes_are_drawn_together_and_repeat():
    def drawn(seed):
        sizes = {"batch": xg.random_sizes(1, 255, 8, seed=seed)}
        results = xg.bench(dense, n=xg.random_sizes(20, 40, 8), sizes=sizes, **QUICK)
        assert all(r.flops == 2 * r.settings["batch"] * r.settings["n"] ** 2 for r in results)
        return [(r.settings["n"], r.settings["batch"]) for r in results]

    pairs = drawn(0)
    assert pairs == drawn(0) != drawn(1) and all(20 <= n <= 40 for n, _ in pairs)
    assert sorted(batch.bit_length() for _, batch in pairs) == list(range(1, 9))
    for bad in (0, 5), (5, 4), (1, 5, 0), (1, 2.5):
        with pytest.raises(xg.Error, match="random_sizes"):
            xg.random_sizes(*bad)


def test_optimize_is_swept():
    graph = graph_of(lambda x: x.exp().tanh())
    fused, apart = xg.bench(graph, optimize=[True, False], **QUICK)
    assert apart.settings["optimize"] is False and apart.bytes > fused.bytes


def test_all_sweeps_each_algorithm_with_its_own_tiles():
    graph = graph_of(lambda x: x.conv2d(normal(128, 3, 3, 16)), (1, 18, 18, 16))
    results = xg.bench(graph, force={"tile": "all", "algorithm": "all"}, **QUICK)

    def offered(kind, **force):
        steps = xg.Session(graph, force=force).plan(xg.random_inputs(graph)).steps
        return steps[-1].alternatives.get(f"{kind}@conv2d:4", [None])

    assert [(r.settings["algorithm"], r.settings.get("tile")) for r in results] == [
        (name, tile) for name in offered("algorithm") for tile in offered("tile", algorithm=name)
    ]


def test_threads_are_swept_on_the_cpu_alone():
    results = xg.bench(dense(), device=["cpu", "reference"], threads=np.array([1, 2]), **QUICK)
    assert [(r.settings["device"], r.settings["threads"]) for r in results] == [
        *(("cpu", 1), ("cpu", 2), ("reference", None))
    ]


def test_parameters_are_passed_as_given_and_labelled_as_text():
    def negate(shape, dtype):
        return graph_of(lambda x: -x, shape, dtype)

    results = xg.bench(negate, shape=(2, 8), dtype=[np.float32, np.dtype("int8")], **QUICK)
    assert [(r.settings["shape"], r.settings["dtype"], r.bytes) for r in results] == [
        *(("(2, 8)", "float32", 128), ("(2, 8)", "int8", 32))
    ]


def test_weights_are_one_value_and_a_parameter_may_share_a_dimensions_name():
    def product(weights, batch):
        return graph_of(lambda x: x @ weights * batch)

    results = xg.bench(product, weights=normal(64, 8), batch=[2, 3], **QUICK)
    assert [r.settings for r in results] == [
        {"weights": "float32[64, 8]", "batch": batch, "sizes.batch": 1} for batch in (2, 3)
    ]


@pytest.mark.parametrize("make", [xg.Session, lambda graph: [graph], lambda _: xg.Builder()])
def test_what_is_no_graph_is_refused(make):
    for tool in xg.bench, xg.random_inputs:
        with pytest.raises(xg.Error, match="takes a Graph"):
            tool(make(dense()))


def test_takes_files_by_name_and_given_inputs(tmp_path):
    dense().save(tmp_path / "a.xg")
    results = xg.bench({"a": tmp_path / "a.xg", "b": dense()}, {"x": normal(3, 64)}, **QUICK)
    assert [(r.settings["graph"], r.flops) for r in results] == [("a", 24576), ("b", 24576)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bach": 2}, "no dynamic dimension 'bach'; it has 'batch'"),
        ({"batch": []}, "empty list"),
        ({"batch": 1.5}, "must be an integer"),
        ({"batch": -1}, "negative"),
        ({"batch": 2, "inputs": {"x": normal(3, 64)}}, "inputs fix every size"),
        ({"seconds": 0}, "seconds must be positive"),
        ({"force": {"tile": ["1x1"]}}, "no step offers tile"),
        ({"force": {"splits": "all"}}, "no step offers splits"),
        ({"device": "gpu"}, "device=gpu"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(xg.Error, match=message):
        xg.bench(dense(), **options)


@pytest.mark.parametrize("run_seconds", [1e-7, 1e-3, 5.0])
def test_sampling_warms_up_and_fills_its_budget(run_seconds, monkeypatch):
    now = [0.0]

    def seconds_for(count):
        took = count * run_seconds * (3 if now[0] < 0.1 else 1)
        now[0] += took
        return took

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    samples = sample(seconds_for, 1.0)
    assert 5 <= len(samples) < 100 and samples == pytest.approx([run_seconds] * len(samples))
    assert 1 <= now[0] <= max(1.1, 8 * run_seconds)


def test_json_reads_back(sweep, tmp_path):
    sweep.save(tmp_path / "run.json")
    assert xg.Results.load(tmp_path / "run.json") == sweep
    text = (tmp_path / "run.json").read_text()
    assert json.loads(text)["results"][0]["spread"] == sweep[0].spread
    (tmp_path / "run.json").write_text(text, "utf-16")  # As PowerShell redirects it.
    assert xg.Results.load(tmp_path / "run.json") == sweep


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace("xgraph-bench 1", "xgraph-bench 2"),
        lambda text: text.replace('"seconds"', '"second"'),
        lambda text: text.replace('"samples": ', '"samples": -'),
        lambda text: text.replace('"n": 16', '"n": [16]'),
    ],
)
def test_a_damaged_baseline_is_refused(damage, sweep, tmp_path):
    (tmp_path / "run.json").write_text(damage(sweep.to_json()))
    with pytest.raises(xg.Error, match=r"run\.json' is not the JSON of a benchmark"):
        sweep.compare(tmp_path / "run.json")


def test_names_stay_text_in_csv_tables_and_plots(sweep, tmp_path):
    name = '=1+1,"$\\oops$\x1b[2J'
    results = xg.Results(attrs.evolve(r, settings=r.settings | {"graph": name}) for r in sweep)
    results.save(tmp_path / "run.csv")
    with open(tmp_path / "run.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["seconds"]) for row in rows] == [r.seconds for r in sweep]
    assert (rows[0]["graph"], rows[0]["n"]) == (f"'{name}", "16")
    assert "\x1b" not in str(results)
    assert results.plot(tmp_path / "run.png", x="graph").axes[0].get_xlabel() == "graph"


def test_comparison_allows_for_noise(sweep):
    def run(*cases):
        return xg.Results(
            attrs.evolve(sweep[0], settings={"n": n}, low_seconds=a, seconds=b, high_seconds=c)
            for n, a, b, c in cases
        )

    before = run(*((n, 0.99, 1, 1.01) for n in range(5)))
    after = run(
        (0, 1.19, 1.2, 1.21), (1, 0.9, 1.2, 1.5), (2, 1.03, 1.03, 1.03), (3, 0.5, 0.5, 0.5),
        (9, 1, 1, 1),
    )  # fmt: skip
    changes = after.compare(before)
    assert [c.verdict for c in changes] == ["slower", "same", "same", "faster", "new", "missing"]
    assert [c.settings for c in changes.slower] == [{"n": 0}] and "+20.0%" in str(changes)
    assert after.compare(before, tolerance=0.01)[2].verdict == "slower"
    with pytest.raises(xg.Error, match="no case with these settings"):
        sweep.compare(before)


def test_comparison_loses_no_case(sweep):
    def run(settings, *times):
        figures = (dict.fromkeys(["low_seconds", "seconds", "high_seconds"], t) for t in times)
        return xg.Results(attrs.evolve(sweep[0], settings=settings, **f) for f in figures)

    changes = run({}, 2, 1).compare(run({"device": "cpu", "threads": None}, 1, 1))
    assert [change.verdict for change in changes] == ["slower", "same"]


def test_plots_show_the_results(sweep, tmp_path):
    axes = sweep.plot(tmp_path / "sweep.png").axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["batch=1", "batch=4"]
    assert axes.lines[1].get_xydata().tolist() == [[r.settings["n"], r.gflops] for r in sweep[1::2]]
    case = sweep[1]
    bar = [[16, case.flops / time / 1e9] for time in (case.high_seconds, case.low_seconds)]
    assert axes.collections[2].get_segments()[0].tolist() == bar
    assert axes.get_legend().get_window_extent().x0 > axes.get_window_extent().x1
    measured, roof = sweep.plot_roofline(tmp_path / "roof.svg").axes[0].lines[:2]
    shares = [r.roofline_share for r in sweep[::2]]
    assert measured.get_ydata() / roof.get_ydata() == pytest.approx(shares)
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in (tmp_path / "roof.svg").read_text()
    for bad in {"x": "m"}, {"y": "speed"}, {"y": "ratio"}, {"path": tmp_path / "plot.doc"}:
        with pytest.raises(xg.Error):
            sweep.plot(**bad)


def test_units():
    times = [display.duration(s) for s in (0, 4.2e-8, 1.234e-6, 0.0567, 1234)]
    assert times == ["0 ns", "42 ns", "1.23 us", "56.7 ms", "1234 s"]
    assert [display.size(n) for n in (1000, 1536, 3 << 30)] == ["1000 B", "1.50 KiB", "3.00 GiB"]


def test_random_indices_span_the_shortest_table():
    b = xg.Builder()
    ids, mask = b.input("ids", ("n", 50), np.int32), b.input("mask", ("n", 50), np.int64)
    rows = b.take(normal(90, 2), ids.flatten(), axis=0) + b.take(
        normal(7, 2), ids.flatten(), axis=0
    )
    inputs = xg.random_inputs(b.output("y", rows).output("z", mask).build(), {"n": 4})
    assert (set(inputs["ids"].flat), set(inputs["mask"].flat)) == (set(range(7)), {0, 1})
    assert (inputs["ids"].dtype, inputs["ids"].shape) == (np.int32, (4, 50))


def test_a_keyword_that_the_function_lacks_is_a_size():
    results = xg.bench(dense, n=16, batch=[1, 4], **QUICK)
    assert [r.settings for r in results] == [{"n": 16, "batch": 1}, {"n": 16, "batch": 4}]
    with pytest.raises(xg.Error, match="missing 1 required positional argument: 'width'"):
        xg.bench(lambda width: dense(width), widht=16, **QUICK)


def test_a_time_that_rounds_up_takes_the_next_unit():
    assert [display.duration(x) for x in (999.4e-6, 999.7e-6)] == ["999 us", "1.00 ms"]
