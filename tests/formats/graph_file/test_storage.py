"""Saving is atomic, and a loaded graph does not depend on what happens to its source."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import tracemalloc

import numpy as np
import pytest
from specimens import ramp, specimen

import xgraph as xg
from xgraph.formats import encode, storage
from xgraph.runtime.cache_file import CacheFile


def scaling(factor):
    b = xg.Builder()
    return b.output("y", b.input("x", (4096,)) * np.full(4096, factor, np.float32)).build()


def factor_of(session):
    return set(session(np.ones(4096, np.float32)).tolist())


@pytest.fixture
def path(tmp_path):
    scaling(2).save(tmp_path / "net.xg")
    return tmp_path / "net.xg"


@pytest.fixture
def mapped(monkeypatch):
    monkeypatch.setattr(storage, "COPY_FROM_SIZE", 1)
    monkeypatch.setattr(storage, "_BLOCK", 4096)


@contextlib.contextmanager
def at_most_allocating(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: memoryview(data).toreadonly()])
def test_the_callers_buffer_may_change(wrap, device):
    data = bytearray(scaling(2).to_bytes())
    graph = xg.load(wrap(data))
    data[:] = bytes(len(data))
    data.clear()
    assert factor_of(device(graph)) == {2}


def test_the_loaded_bytes_may_be_dropped_or_unaligned(device):
    graph = xg.load(memoryview(b"?" + scaling(2).to_bytes())[1:])
    gc.collect()
    assert factor_of(device(graph)) == {2}


def test_a_mapped_file_may_be_saved_over_or_deleted(path, mapped, device):
    graph = xg.load(path)
    graph.save(path)
    scaling(3).save(path)
    assert factor_of(device(xg.load(path))) == {3}
    path.unlink()
    storage.release_pages(graph.values[1].data)
    assert factor_of(device(graph)) == {2}


def test_a_small_file_may_be_overwritten_in_place(path, device):
    graph = xg.load(path)
    path.write_bytes(b"")
    assert factor_of(device(graph)) == {2}


@pytest.mark.parametrize("contents", [b"", scaling(3).to_bytes()], ids=["cut", "replaced"])
def test_a_large_file_may_be_overwritten_in_place(path, mapped, contents, device):
    graph = xg.load(path)
    path.write_bytes(contents)
    assert graph == scaling(2)
    assert factor_of(device(graph)) == {2}


def test_a_session_outlives_its_files_contents(path, mapped, native_device):
    session = native_device(xg.load(path))
    assert factor_of(session) == {2}
    path.write_bytes(scaling(3).to_bytes())
    assert factor_of(session) == {2}


@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_a_large_file_of_another_format_may_be_overwritten_in_place(
    path, mapped, monkeypatch, has_temporary_folder
):
    if not has_temporary_folder:
        monkeypatch.setattr(tempfile, "tempdir", str(path.parent / "missing"))
    path.write_bytes(b"weights" * 10_000)
    array = np.frombuffer(storage.read_file(path), np.uint8)
    path.write_bytes(b"")
    storage.release_pages(array)
    assert array.tobytes() == b"weights" * 10_000


def test_damage_to_a_large_file_is_an_error(path, mapped):
    sound = path.read_bytes()
    for at in range(1000, len(sound), 1000):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with pytest.raises(xg.Error, match="damaged"):
            xg.load(path)


@pytest.mark.parametrize("size", [100, 20_000], ids=["cut", "same size"])
def test_a_file_that_changes_while_it_is_read_is_an_error(path, mapped, monkeypatch, size):
    path.write_bytes(b"a" * 20_000)
    os.utime(path, (0, 0))
    monkeypatch.setattr(storage, "release_pages", lambda block: path.write_bytes(b"b" * size))
    with pytest.raises(xg.Error, match="another program is writing"):
        storage.read_file(path)


@pytest.mark.parametrize("size", [100, 3 << 20])
def test_the_body_of_a_cache_is_private_and_aligned(tmp_path, size):
    cache, contents = CacheFile(tmp_path / "cache", b"key"), np.random.default_rng(0).bytes(size)
    cache.write([contents])
    body = np.asarray(cache.read())
    cache.path.write_bytes(b"")
    assert body.tobytes() == contents
    assert body.ctypes.data % 64 == 0


@pytest.mark.posix
def test_mappings_leave_no_descriptors(path, mapped):
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    for _ in range(20):
        xg.load(path)
    gc.collect()
    assert len(os.listdir("/dev/fd")) == before


@pytest.mark.linux
def test_constants_past_2_gib_stay_out_of_the_heap(tmp_path):
    zeros = xg.Value.new_constant(np.zeros((1 << 31) + 100, np.uint8))
    graph = xg.Builder().output("zeros", zeros).output("marked", ramp((5,))).build()
    with at_most_allocating(16 << 20):
        # Holes in place of the zeros spare the disk.
        with open(tmp_path / "big.xg", "wb") as file:
            for chunk in encode(graph, "xgraph"):
                if np.frombuffer(chunk, np.uint8).max(initial=0):
                    file.write(chunk)
                else:
                    file.seek(len(chunk), os.SEEK_CUR)
        big, marked = xg.load(tmp_path / "big.xg").values
    assert big.shape == zeros.shape
    assert np.array_equal(marked.data, ramp((5,)))


def test_saving_another_layout_takes_no_second_copy(path):
    weights = np.arange(1 << 23, dtype=np.int32).reshape(1 << 21, 4).T
    graph = xg.Builder().output("y", xg.Value.new_constant(weights)).build()
    with at_most_allocating(weights.nbytes // 2):
        graph.save(path)
    assert np.array_equal(xg.load(path).values[0].data, weights)


@pytest.mark.posix
def test_a_save_that_runs_out_of_room_leaves_the_old_file(path):
    import resource

    graph, limits = scaling(3), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        with pytest.raises(xg.Error, match=r"cannot save .* too large"):
            graph.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(path.parent) == [path.name]
    assert xg.load(path) == scaling(2)


@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT"])
@pytest.mark.posix
def test_a_save_that_is_stopped_leaves_the_old_file(path, how):
    how = signal.Signals[how]
    code = f"""
import pathlib, signal
from xgraph.formats import storage

def chunks():
    yield bytes(100_000)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal({int(how)})

storage.write_file(pathlib.Path({str(path)!r}), chunks())
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == -how
    assert xg.load(path) == scaling(2)
    assert how == signal.SIGKILL or os.listdir(path.parent) == [path.name]


@pytest.mark.posix
def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("link.xg")
    link.symlink_to(path.name)
    path.chmod(0o640)
    scaling(3).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert xg.load(path) == scaling(3)


@pytest.mark.posix
def test_a_graph_passes_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=scaling(2).save, args=[pipe])
    writer.start()
    assert xg.load(pipe) == scaling(2)
    writer.join()
    assert pipe.is_fifo()


def test_a_save_that_cannot_start_says_why(path):
    with pytest.raises(xg.Error, match="No such file or directory"):
        specimen("add").save(path.parent / "missing" / "net.xg")
    with pytest.raises(xg.Error, match="unknown format 'tflite'"):
        specimen("add").save(path, "tflite")
    assert xg.load(path) == scaling(2)


@pytest.mark.parametrize(
    ("name", "format"),
    [("m.xg", "xgraph"), ("m.xgt", "text"), ("M.XGT", "text"), ("m.dot", "dot"), ("m.2", "xgraph")],
)
def test_the_suffix_picks_the_format(tmp_path, name, format):
    scaling(2).save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == scaling(2).to_bytes(format)
    scaling(2).save(tmp_path / name, "text")
    assert (tmp_path / name).read_text() == scaling(2).to_text()


@pytest.mark.parametrize("name", ["m.tflite", "m.PTE", "m.pt", "m.safetensors"])
def test_the_suffix_of_a_format_that_is_not_written_is_refused(tmp_path, name):
    with pytest.raises(xg.Error, match=f"does not write {name[1:]} files"):
        scaling(2).save(tmp_path / name)
    assert not os.listdir(tmp_path)
