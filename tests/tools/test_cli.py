import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from small_models import graph_of, mlp, normal

import xgraph as xg
from xgraph.cli import main

X = normal(3, 64)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mlp().save("mlp.xg")
    b = xg.Builder()
    p, q = b.input("p", (2,)), b.input("q=r", (2,))
    b.output("file", p - q).output("a/b", (p * q).log()).build().save("two.xg")
    np.save("x.npy", X)


def xgraph(line, status=0):
    result = CliRunner().invoke(main, line.split(), "xgraph", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def json_of(line, status=0):
    return json.loads(xgraph(f"{line} --json", status).stdout, parse_constant=pytest.fail)


def test_run_saves_what_a_session_gives():
    assert "float32[3, 10]" in xgraph("run mlp.xg -i x.npy -o y.npy").stdout
    np.testing.assert_array_equal(np.load("y.npy"), xg.Session(mlp())(X))


@pytest.mark.parametrize(
    "inputs",
    [
        "p.npy -i q.npy",
        "q=r=q.npy -i p.npy",
        "named.npz",
        "plain.npz",
        "p=p.npz -i q.npy",
        "p.npz -i q=r=named.npz",
    ],
)
def test_run_takes_inputs_by_name_or_in_order(inputs):
    p, q = np.float32([5, -1]), np.float32([2, 1])
    np.save("p.npy", p)
    np.save("q.npy", q.astype(">f8"))
    np.savez("p.npz", data=p)
    np.savez("plain.npz", p, q)
    np.savez_compressed("named.npz", **{"q=r": q, "labels": np.array(["cat", None]), "p": p})
    outputs = json_of(f"run two.xg -i {inputs}")["outputs"]
    assert outputs["file"] == {"dtype": "float32", "shape": [2], "values": [3, -2]}
    assert outputs["a/b"]["values"] == [pytest.approx(np.log(10)), "NaN"]
    xgraph(f"run two.xg -i {inputs} -o out.npz")
    assert list(np.load("out.npz")) == ["file", "a/b"]


def test_random_inputs_follow_the_dimensions_and_seed():
    first, again, other = (json_of(f"run mlp.xg --dim batch=4 --seed {seed}") for seed in (1, 1, 2))
    assert first == again != other and first["outputs"]["y"]["shape"] == [4, 10]


def test_bench_sweeps_saves_and_checks_a_baseline():
    line = "bench mlp.xg --dim batch=1,8 --threads 1 --threads 2 --seconds 0.002"
    table = xgraph(f"{line} --save a.json --save a.csv --plot a.png --roofline a.svg").stdout
    assert len(table.splitlines()) == 5 and len(list(Path().glob("a.*"))) == 4
    saved = json.loads(Path("a.json").read_text())
    for seconds, status in (1e3, 0), (1e-12, 1):
        for result in saved["results"]:
            result.update(dict.fromkeys(["seconds", "low_seconds", "high_seconds"], seconds))
        Path("a.json").write_text(json.dumps(saved))
        printed = json_of(f"{line} --baseline a.json", status)
        assert (len(printed["results"]), printed["passed"]) == (4, not status)
        assert {x["verdict"] for x in printed["changes"]} == {"slower" if status else "faster"}
    Path("b.json").write_text(json.dumps(saved | {"results": saved["results"][1:]}))
    assert "missing" in xgraph("bench b.json --baseline a.json", 1).stdout
    assert "The gate passes" in xgraph("bench b.json --baseline a.json --allow missing").stdout


def test_bench_draws_sizes_and_gives_ratios():
    line = "bench mlp.xg --dim batch=5..50 --draws 1 --optimize on,off --versus optimize"
    line += " --force algorithm=gemm --against onnxruntime --threads 1 --seconds 0.002 --plot a.svg"
    fused, apart = json_of(line)["results"]
    assert 5 <= fused["settings"]["batch"] == apart["settings"]["batch"] <= 50
    assert [x["baseline"] for x in apart["ratios"]] == ["optimize=True", "onnxruntime"]


@pytest.mark.linux
def test_bench_saves_a_file_name_that_is_not_utf8():
    mlp().save("caf\udce9.xg")
    xgraph("bench caf\udce9.xg mlp.xg --seconds 0.002 --save a.csv")
    assert Path("a.csv").read_text().splitlines()[1].startswith("caf")


def test_profile_and_compare():
    steps = json_of("profile mlp.xg -i x.npy --trace trace.json")["steps"]
    assert [s["nodes"] for s in json_of("profile mlp.xg -i x.npy --plan")["steps"]] == [
        step["nodes"] for step in steps
    ]
    assert "traceEvents" in Path("trace.json").read_text()
    assert "agree" in xgraph("compare mlp.xg").stdout
    np.savez("bad.npz", np.float32([1, 1]), np.float32([1, -1]))
    assert json_of("compare two.xg -i bad.npz", 1)["findings"][0]["node"].startswith("log:")


def test_inspect():
    facts = json_of("inspect mlp.xg")
    assert facts["inputs"][0]["shape"] == ["batch", 64] and facts["ops"]["matmul"] == 1
    assert facts["constant_bytes"] == 4 * (96 * 65 + 10 * 97)
    assert "float32[batch, 10]" in xgraph("inspect mlp.xg").stdout
    assert xgraph("inspect mlp.xg --text").stdout == mlp().to_text(brief=True)
    assert xgraph("inspect mlp.xg --dot").stdout == xg.load("mlp.xg").to_dot()


def test_a_name_cannot_steer_the_terminal():
    b, name = xg.Builder(), "\x1b]0;title\x07"
    b.output(name, b.input(name, (name,)).relu()).build().save("odd.xg")
    for line in "run", "inspect", "inspect --text", "bench --seconds 0.002", "diff mlp.xg":
        result = CliRunner().invoke(main, [*line.split(), "odd.xg"], color=True)
        assert "title" in result.output and "\x1b" not in result.output


def test_convert_and_diff():
    xgraph("convert mlp.xg mlp.xgt")
    assert Path("mlp.xgt").read_text() == mlp().to_text()
    assert xgraph("diff mlp.xg mlp.xgt").output == ""
    assert "'q=r'" in xgraph("diff mlp.xg two.xg", 1).stdout and json_of("diff mlp.xg two.xg", 1)
    xgraph("convert mlp.xg mlp.bin --format executorch-xnnpack --dim batch=3")
    xgraph("run mlp.bin -i x.npy -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), xg.Session(mlp())(X), atol=1e-5)


def test_commands_read_onnx():
    source = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(source), "neg.onnx")
    assert json_of("convert neg.onnx neg.xg")["nodes"] == 1
    assert json_of("run neg.onnx --dim n=5") == json_of("run neg.xg --dim n=5")


@pytest.mark.parametrize("layout", ["folder", "stacked", "rows"])
def test_quantize_takes_samples_as_users_keep_them(layout):
    graph = graph_of(lambda x: x @ normal(64, 8), (1, 64))
    graph.save("one.xg")
    Path("folder").mkdir()
    for index, row in enumerate(X):
        np.savez(f"folder/{index}.npz", x=row[None])
    np.save("stacked.npy", X[:, None])
    np.save("rows.npy", X)
    source = layout if layout == "folder" else f"{layout}.npy"
    report = json_of(f"quantize one.xg q.xg -c {source} --report")["sensitivity"]
    assert xg.load("q.xg") == xg.quantize(graph, "int8", [{"x": row[None]} for row in X])
    assert list(report["layers"]) == ["matmul:4"]


def test_the_report_is_on_the_graph_that_is_saved():
    whole = json_of("quantize mlp.xg q.xg -c x.npy --report")["sensitivity"]
    worst, other = whole["layers"]
    rest = json_of(f"quantize mlp.xg q.xg -c x.npy --report --exclude {worst}")["sensitivity"]
    assert list(rest["layers"]) == [other] and rest["total"] < whole["total"]


def test_devices():
    names = [entry["device"] for entry in json_of("devices")]
    assert (names[0], names[-1]) == ("cpu", "reference")
    assert all(name in xgraph("devices").stdout for name in names)


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("run absent.xg", 1, "No such file"),
        ("run x.npy", 1, "no format"),
        ("run .", 1, "directory"),
        ("run mlp.xg -i absent.npy", 1, "No such file"),
        ("run mlp.xg -i mlp.xg", 1, "no .npy or .npz"),
        ("run mlp.xg -i cut.npy", 1, "damaged"),
        ("run mlp.xg -i objects.npy", 1, "of numbers"),
        ("run mlp.xg -i double.npy", 1, "lose precision"),
        ("run mlp.xg -i z=x.npy", 1, "the inputs are ['x']"),
        ("run mlp.xg -i x=x.npy -i x=x.npy", 1, "twice"),
        ("run two.xg -i x.npy", 1, "give 1 of them"),
        ("run mlp.xg -i other.npz", 1, "give 0 of them, and ['images', 'labels']"),
        ("run mlp.xg -i x=other.npz", 1, "but no 'x'"),
        ("run two.xg -i x.npy -i x.npy", 1, "shape"),
        ("run two.xg -o y.npy", 1, "use .npz"),
        ("run mlp.xg -o absent/y.npy", 1, "cannot save"),
        ("run mlp.xg --dim n=2", 1, "it has 'batch'"),
        ("run mlp.xg --dim batch", 2, "batch=8"),
        ("run mlp.xg --dim batch=x", 2, "integer"),
        ("run mlp.xg --device tpu", 1, "tpu"),
        ("bench mlp.xg --threads 1,0", 2, "--threads"),
        ("bench mlp.xg --dim batch=9..2", 1, "low <= high"),
        ("bench mlp.xg --draws 3", 2, "range of sizes"),
        ("bench mlp.xg --force gemm", 2, "tile=all"),
        ("bench a.json b.json", 2, "--baseline OLD.json"),
        ("bench mlp.xg --baseline mlp.xg", 1, "JSON"),
        ("convert mlp.xg mlp.bin", 2, "--format"),
        ("convert mlp.xg mlp.tflite", 1, "does not write .tflite"),
        ("diff mlp.xg absent.xg", 2, "No such file"),
        ("quantize mlp.xg q.xg", 2, "--calibration"),
        ("quantize two.xg q.xg --scheme int4", 1, "fully connected"),
        ("walk mlp.xg", 2, "No such command"),
        ("--walk", 2, "No such option"),
        ("bench --save mlp.xg two.xg", 2, ".json or .csv"),
        ("run two.xg -o mlp.xg", 2, ".npz or .npy"),
        ("profile two.xg --trace mlp.xg", 2, ".json"),
    ],
)
def test_errors_take_one_line(line, status, cause):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:200])
    np.save("double.npy", X.astype(np.float64) / 3)
    np.save("objects.npy", np.array([None]))
    np.savez("other.npz", images=X, labels=X)
    result = xgraph(line, status)
    assert xg.load("mlp.xg") == mlp()
    assert cause in result.stderr and result.stderr.count("\n") == 1 and not result.stdout


@pytest.mark.parametrize(
    ("line", "label"), [("bench mlp.xg --seconds 100", b"Timing"), ("run long.xgt", b"Running")]
)
@pytest.mark.posix
def test_ctrl_c_ends_a_long_benchmark_or_load(line, label):
    nodes = "x = abs(x)\n" * 500_000
    Path("long.xgt").write_text(f"xgraph 1\nx: float32 = input('x')\n{nodes}output('y', x)\n")
    terminal, child_end = os.openpty()
    command = [sys.executable, "-m", "xgraph", *line.split()]
    with subprocess.Popen(command, stderr=child_end, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(child_end)
        shown = b""
        while label not in shown:
            shown += os.read(terminal, 1000)
        process.send_signal(signal.SIGINT)
        assert process.wait(50) == 130
    os.close(terminal)
