"""The file of compiled pipelines."""

import os

import fuzz_pipelines
import numpy as np
import pytest
from small_layer import check_layer, layer, numbers

import xgraph as xg
from xgraph.vulkan.runtime import pipeline_cache

pytestmark = pytest.mark.usefixtures("gpu")


def test_a_cache_file_is_filled_then_only_read(gpu, tmp_path):
    path, x = tmp_path / "new" / "cache", numbers((6, 16))
    first = gpu(layer(6), cache=path)
    written = path.stat()
    assert gpu(layer(6), cache=path)(x).tobytes() == first(x).tobytes()
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    assert list(path.parent.iterdir()) == [path]


def test_a_second_session_neither_compiles_nor_packs(gpu, monkeypatch, tmp_path):
    b = xg.Builder()
    x = b.input("x", ("rows", 16)) * b.constant(numbers((2, 16))[::-1, ::-1])[0]
    graph, path = b.output("y", x.fully_connected(numbers((8, 16)))).build(), tmp_path / "cache"
    first, inputs = gpu(graph, cache=path), [numbers((rows, 16)) for rows in (1, 9, 30)]
    expected = [first(array).tobytes() for array in inputs]
    with monkeypatch.context() as patch:
        patch.setattr("xgraph.vulkan.backend.compile_graph", None)
        second = gpu(graph, cache=path)
        assert [second(array).tobytes() for array in inputs] == expected
    monkeypatch.setattr("xgraph.vulkan.constants.standalone", None)
    x = numbers((200, 16))
    np.testing.assert_array_equal(second(x), xg.Session(graph, device="reference")(x))


def flipped(contents, position):
    return contents[:position] + bytes([contents[position] ^ 4]) + contents[position:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda c: b"",
        lambda c: c[:-1],
        lambda c: flipped(c, 0),
        lambda c: flipped(c, 64),
        lambda c: flipped(c, -1),
    ],
    ids=["empty", "cut", "magic", "count", "data"],
)
def test_a_damaged_cache_is_rebuilt(gpu, tmp_path, damage):
    path, x = tmp_path / "cache", numbers((6, 16))
    expected = gpu(layer(6), cache=path)(x)
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert gpu(layer(6), cache=path)(x).tobytes() == expected.tobytes()
    assert path.read_bytes() != damaged


@pytest.mark.parametrize("other", ["device", "version", "graph"])
def test_a_stale_cache_is_rebuilt(gpu, pretend, monkeypatch, tmp_path, other):
    path, x = tmp_path / "cache", numbers((6, 16))
    gpu(layer(7 if other == "graph" else 6), cache=path)
    stale = path.read_bytes()
    if other == "device":
        pretend(identity="another")
    elif other == "version":
        monkeypatch.setattr("xgraph.runtime.cache._build", lambda: b"another")
    check_layer(gpu(layer(6), cache=path)(x), x)
    assert path.read_bytes() != stale


@pytest.mark.filterwarnings("ignore:.*not a cache")
def test_a_cache_that_cannot_be_written_is_passed_over(gpu, tmp_path):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for path in [tmp_path / name for name in (".", "file/cache", "pipe", "\0/cache", "x" * 999)]:
        check_layer(gpu(layer(6), cache=path)(numbers((6, 16))), numbers((6, 16)))


def test_the_default_cache_stays_within_its_size(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(pipeline_cache.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(pipeline_cache, "_BARE_HEADER_BYTES", 0)  # Lavapipe has nothing to store.
    gpu(layer(6))
    (first,) = tmp_path.rglob("*.pipelines")
    monkeypatch.setattr(pipeline_cache, "_FOLDER_BYTES", first.stat().st_size * 3 // 2)
    gpu(layer(7))
    (second,) = tmp_path.rglob("*.pipelines")
    assert second != first


@pytest.mark.parametrize(
    "contents",
    [layer(6).to_bytes(), layer(6).to_bytes("text"), b"notes", b"xgraph is a library\n"],
    ids=["graph", "text", "short", "similar"],
)
def test_another_kind_of_file_is_never_overwritten(gpu, tmp_path, contents):
    (path := tmp_path / "precious").write_bytes(contents)
    with pytest.warns(RuntimeWarning, match="not a cache"):
        check_layer(gpu(layer(6), cache=path)(numbers((6, 16))), numbers((6, 16)))
    assert path.read_bytes() == contents


def test_fuzzed_caches(gpu, tmp_path):
    outcomes = {fuzz_pipelines.exercise(seed, tmp_path / "cache") for seed in range(60)}
    assert outcomes == {"rebuilt", "left alone"}
