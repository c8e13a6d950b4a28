"""A cache changes speed and nothing else."""

import collections
import os
import subprocess
import sys
import threading
from unittest import mock

import dynamic_graphs
import fuzz_cache
import numpy as np
import pytest
from devices import CPUS
from promises import results_of
from random_graphs import generate
from sketch import SCHEMES, Sketch

import xgraph as xg
from xgraph import _native
from xgraph.cpu import compiler, cores
from xgraph.runtime import cache


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache"


def network(batch=2, seed=0, high=6.0):
    t = Sketch(seed)
    t.sizes["n"] = 2
    x = t.conv(t.input((batch, 8, 8, 16)), 24, 3, padding=1).clamp(-0.0, high)
    return t.build(t.dense(x.mean((1, 2)), 5))


IMAGES = np.random.default_rng(1).standard_normal((3, 8, 8, 16), np.float32)


def answer(graph, batch=2, **options):
    return xg.Session(graph, **options)(IMAGES[:batch]).tobytes()


def forbidden(name):
    return mock.patch.object(compiler, name, side_effect=AssertionError(f"{name} was called"))


def identity(path):
    return path.stat().st_ino, path.stat().st_mtime_ns


def test_a_cache_is_filled_once_and_then_nothing_is_compiled(tmp_path):
    path, expected = tmp_path / "new" / "cache", answer(network())
    assert answer(network(), cache=path) == expected
    written = identity(path)
    with forbidden("lower"):
        assert answer(xg.load(network().to_bytes()), cache=path) == expected
    assert identity(path) == written
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if SCHEMES[name].constant])
def test_a_new_shape_takes_its_packed_weights_from_the_cache(path, scheme):
    t = Sketch(0)
    t.sizes["n"] = 3
    graph = t.build(t.dense(t.activations(("n", 256), scheme), 40, scheme))
    x = t.arrays[0]
    expected = xg.Session(graph)(x[:2])
    xg.Session(graph, cache=path)(x)
    with mock.patch("xgraph.runtime.weights.Weights.allocate", side_effect=AssertionError):
        assert xg.Session(graph, cache=path)(x[:2]).tobytes() == expected.tobytes()


@pytest.mark.parametrize("cpu", CPUS, ids=str)
def test_random_graphs_give_the_same_bytes_from_a_cache(cpu, tmp_path):
    for seed in range(40):
        graph, runs = generate(seed)
        sessions = (cpu(graph, cache=path) for path in (None, tmp_path / "c", tmp_path / "c"))
        plain, filling, cached = (
            [array.tobytes() for arrays in runs for array in results_of(session, arrays)]
            for session in sessions
        )
        assert plain == filling == cached, seed


OTHERS = {
    "weights": (network(seed=1), {}),
    "attribute": (network(high=0.5), {}),
    "dynamic shape": (network("n"), {}),
    "threads": (network(), {"threads": 3}),
    "instruction set": (network(), {"isa": "generic"}),
    "optimization": (network(), {"optimize": False}),
}


@pytest.mark.parametrize("other", OTHERS)
def test_a_cache_for_something_else_is_rebuilt(path, other):
    answer(network(), cache=path, threads=1)
    stale, (graph, options) = path.read_bytes(), OTHERS[other]
    options = {"threads": 1} | options
    assert answer(graph, cache=path, **options) == answer(graph, **options)
    assert path.read_bytes() != stale or len(CPUS) == 1


@pytest.mark.parametrize("can_start", [True, False])
def test_threads_that_share_the_hashing_agree_with_one(path, monkeypatch, can_start):
    expected = answer(network(), cache=path, threads=3)
    monkeypatch.setattr(cache, "_WORTH_A_THREAD", 1)
    start = threading.Thread.start if can_start else RuntimeError("can't start new thread")
    with mock.patch.object(threading.Thread, "start", autospec=True, side_effect=start) as started:
        with forbidden("lower"):
            assert answer(network(), cache=path, threads=3) == expected
        assert started.call_count == (2 if can_start else 1)
        other = network(seed=1)
        assert answer(other, cache=path, threads=3) == answer(other, threads=3)


def test_a_name_is_told_from_the_arithmetic_that_it_spells(path):
    arrays = np.ones(2, "f"), np.ones(5, "f")
    for position, expected in enumerate([3, 5]):
        b = xg.Builder()
        x, y = b.input("x", ("n",)), b.input("y", ("n + 1",))
        graph = b.output("z", x.sum() * [x.shape[0] + 1, y.shape[0]][position]).build()
        assert xg.Session(graph, cache=path)(*arrays) == 2 * expected


def test_loading_from_a_cache_imports_no_compiler_and_no_graph_writer(tmp_path):
    network().save(tmp_path / "net.xg")
    code = "import sys, xgraph as xg; xg.Session(xg.load('net.xg'), cache='c'); print(*sys.modules)"
    filling, cached = (
        set(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split())
        for _ in range(2)
    )
    compilers = {"xgraph.cpu.compiler", "xgraph.compiler.lower.formula"}
    assert compilers <= filling
    assert cached.isdisjoint({*compilers, "xgraph.formats.binary.writer"})


SERVER = """
import hashlib, sys, numpy as np, xgraph as xg
session = xg.Session(xg.load("net.xg"), cache="c", threads=2)
for n in map(int, sys.argv[1:]):
    x = np.random.default_rng(n).standard_normal((n, 8, 8, 16), np.float32)
    print(n, hashlib.sha256(session(x)).hexdigest(), "xgraph.cpu.compiler" in sys.modules)
"""


def test_a_later_process_compiles_nothing_for_sizes_that_earlier_ones_met(tmp_path):
    network("n").save(tmp_path / "net.xg")
    results = {}

    def compiles(*sizes):
        command = [sys.executable, "-c", SERVER, *map(str, sizes)]
        lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
        for size, result, _ in map(str.split, lines):
            assert results.setdefault(size, result) == result
        return [line.endswith("True") for line in lines]

    assert compiles(1, 3) == [True, True]
    assert compiles(3, 1, 0, 200) == [False, False, True, True]
    written = identity(tmp_path / "c")
    assert compiles(200, 0, 1, 3) == [False] * 4
    assert identity(tmp_path / "c") == written


def test_a_cache_holds_the_programs_for_a_range_of_sizes(path):
    expected = [answer(network("n"), batch) for batch in (1, 2, 3)]
    xg.Session(network("n"), cache=path, sizes={"n": (1, 64)})
    with forbidden("lower"):
        for sizes in None, {"n": (1, 64)}:
            cached = [answer(network("n"), n, cache=path, sizes=sizes) for n in (1, 2, 3)]
            assert cached == expected


@pytest.mark.parametrize("seed", range(24))
def test_results_do_not_depend_on_a_cache_or_on_earlier_sizes(path, seed):
    graph, runs, _ = dynamic_graphs.generate(seed, count=5)

    def results(order, **options):
        session = xg.Session(graph, threads=1 + seed % 3, **options)
        return {i: [y.tobytes() for y in results_of(session, runs[i])] for i in order}

    order = range(len(runs))
    alone = {i: results([i])[i] for i in order}
    assert results(order) == alone
    assert results(order[::-2], cache=path).items() <= alone.items()
    assert results(order, cache=path) == alone
    with forbidden("lower"):
        assert results(reversed(order), cache=path) == alone


def test_weights_are_stored_once_however_many_programs_and_sessions_use_them(path):
    b, weights = xg.Builder(), np.random.default_rng(0).standard_normal((512, 512), np.float32)
    x = b.input("x", ("n", 512))
    graph = b.output("y", x.fully_connected(weights).relu().fully_connected(weights.copy())).build()
    sizes = []
    for rows in 1, 0, 5, 700:
        xg.Session(graph, cache=path)(np.ones((rows, 512), np.float32))
        sizes.append(path.stat().st_size)
    assert weights.nbytes < sizes[0] < sizes[-1] < 1.1 * weights.nbytes


def test_scales_are_part_of_the_weights(path):
    for scale in 1, 2:
        b = xg.Builder()
        weights = b.constant(np.ones((2, 4), np.int8), quant=xg.Quant([1, scale], axis=0))
        graph = b.output("y", b.input("x", (1, 4)).fully_connected(weights)).build()
        assert xg.Session(graph, cache=path)(np.ones((1, 4), "f")).tolist() == [[4, 4 * scale]]


@pytest.mark.parametrize(
    ("module", "name", "other"),
    [(_native, "BUILD", 0), (cache, "_COMPILER", ["cpu"]), (cores, "l2_size", lambda *_: 4096)],
)
def test_a_cache_from_another_build_or_processor_is_rebuilt(path, module, name, other, monkeypatch):
    monkeypatch.setattr(cache, "_build", cache._build.__wrapped__)
    with mock.patch.object(module, name, other):
        answer(network(), cache=path)
    stale = path.read_bytes()
    assert answer(network(), cache=path) == answer(network())
    assert path.read_bytes() != stale


def test_the_devices_may_take_turns_at_one_file(native_device, path):
    for device in CPUS[-1], native_device, CPUS[-1]:
        expected = device(network())(IMAGES[:2])
        assert device(network(), cache=path)(IMAGES[:2]).tobytes() == expected.tobytes()


def flipped(position):
    def flip(contents):
        contents[position] ^= 4
        return contents

    return flip


DAMAGE = {
    "empty": lambda contents: b"",
    "cut in the magic": lambda contents: contents[:5],
    "cut after the header": lambda contents: contents[:64],
    "cut": lambda contents: contents[:-1],
    "longer": lambda contents: contents + b"\0",
    "magic": flipped(0),
    "key": flipped(20),
    "weights": flipped(5000),
    "index": flipped(-30),
    "checksum": flipped(-1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_rebuilt(path, damage):
    expected, sound = answer(network(), cache=path), path.read_bytes()
    path.write_bytes(DAMAGE[damage](bytearray(sound)))
    assert answer(network(), cache=path) == expected
    assert path.read_bytes() == sound


def test_a_header_does_not_vouch_for_another_body(path):
    expected, header = answer(network(), cache=path), path.read_bytes()[:64]
    answer(network(seed=1), cache=path)
    path.write_bytes(header + path.read_bytes()[64:])
    assert answer(network(), cache=path) == expected


@pytest.mark.parametrize("damage", ["empty", "weights"])
@pytest.mark.parametrize("batch", [2, "n"])
def test_a_session_outlives_a_write_into_its_cache(path, damage, batch):
    graph = network(batch)
    expected, result = answer(graph, cache=path), np.empty((2, 5), np.float32)
    called, bound = (xg.Session(graph, cache=path) for _ in range(2))
    assert called(IMAGES[:2]).tobytes() == expected
    run = bound.bind({"x0": IMAGES[:2]}, {"y0": result})
    path.write_bytes(DAMAGE[damage](bytearray(path.read_bytes())))
    run()
    assert called(IMAGES[:2]).tobytes() == result.tobytes() == expected
    if batch == "n":
        assert called(IMAGES).tobytes() == answer(graph, 3)


def test_a_session_outlives_the_replacement_of_its_cache(path):
    expected, session = answer(network(), cache=path), xg.Session(network(), cache=path)
    answer(network(seed=1), cache=path)
    with forbidden("lower"):
        assert session(IMAGES[:2]).tobytes() == expected


@pytest.mark.parametrize("contents", [b"x", b"notes\n" * 9, network().to_bytes()], ids=len)
def test_a_file_that_is_no_cache_is_left_alone(path, contents):
    path.write_bytes(contents)
    with pytest.warns(RuntimeWarning, match="not a cache file"):
        assert answer(network(), cache=path) == answer(network())
    assert path.read_bytes() == contents


@pytest.mark.filterwarnings("ignore:.*not a cache file")
@pytest.mark.posix
def test_a_cache_that_cannot_be_written_is_passed_over(tmp_path):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for name in ".", "file/cache", "pipe", "long" * 99, "null\0":
        assert answer(network(), cache=tmp_path / name) == answer(network())
    with mock.patch("os.fsync", side_effect=OSError("the disk is full")):
        assert answer(network(), cache=tmp_path / "file") == answer(network())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "pipe"]


def test_a_cached_program_can_be_shown_and_profiled(path):
    inputs = {"x0": IMAGES[:2]}
    expected = xg.Session(network(), cache=path).plan(inputs)
    assert xg.Session(network(), cache=path).profile(inputs).plan == expected


SHARER = """
import sys, numpy as np, xgraph as xg
b, scale = xg.Builder(), float(sys.argv[2])
graph = b.output("y", b.input("x", (1, 64)).fully_connected(np.full((64, 64), scale, "f"))).build()
for _ in range(30):
    assert (xg.Session(graph, cache=sys.argv[1])(np.ones((1, 64), "f")) == 64 * scale).all()
"""


def test_processes_with_different_graphs_may_share_a_path(tmp_path):
    command = [sys.executable, "-W", "error", "-c", SHARER, tmp_path / "cache"]
    processes = [subprocess.Popen([*command, scale]) for scale in "112"]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert os.listdir(tmp_path) == ["cache"]


def test_a_slice_of_the_fuzzer(tmp_path):
    outcomes = collections.Counter(fuzz_cache.exercise(seed, tmp_path / "c") for seed in range(300))
    assert outcomes["rebuilt"] > 150 and outcomes["overwritten in use"] > 15
