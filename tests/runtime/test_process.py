"""A session's effect on its process: threads, fork and exit. Most run in a process of their own."""

import os
import subprocess
import sys
import textwrap

import pytest

from xgraph import _native, system
from xgraph.cpu import cores

pytestmark = pytest.mark.linux

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import xgraph as xg

signal.alarm(60)
b = xg.Builder()
x = np.ones((512, 512), "f")
graph = b.output("y", b.input("x", x.shape) @ x).build()

def runs_right(session):
    return (session(x) == 512).all()

def thread_count():
    return len(os.listdir("/proc/self/task"))

def in_child(function):
    if not (child := os.fork()):
        signal.alarm(30)
        sys.exit(not function())
    assert os.waitpid(child, 0)[1] == 0
"""


def run(program):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(program)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_long_run_and_leaves_the_session_whole(threads):
    # The whole run would take far longer than the alarm allows.
    run(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        b = xg.Builder()
        y, weights = b.input("x", ("n", 1024)), b.constant(np.eye(1024, dtype="f"))
        for _ in range(2000):
            y = y.fully_connected(weights)
        session = xg.Session(b.output("y", y).build(), threads={threads})
        row = np.arange(1024, dtype="f")[None]
        session(row.repeat(2, 0))
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            session(np.ones((30_000, 1024), "f"))
            sys.exit("the run ended")
        except KeyboardInterrupt:
            assert (session(row) == row).all()
    """)


def test_memory_comes_back_after_a_huge_input_and_on_close():
    run("""
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        b = xg.Builder()
        rows = b.input("x", ("n", 1))
        scaled = rows[:1].fully_connected(np.ones((20_000_000, 1), "f")) * np.float32([2])
        graph = b.output("y", (rows @ rows.T).softmax(0).sum(1) + scaled.max()).build()
        start, session = resident(), xg.Session(graph)
        session(np.ones((4, 1), "f"))
        usual = resident()
        session(np.ones((8000, 1), "f"))
        assert resident() > usual + (200 << 20)
        for size in range(2, 22):
            session(np.ones((size, 1), "f"))
        assert resident() < usual + (50 << 20)
        step = session.bind({"x": np.ones((2, 1), "f")}, {"y": np.ones(2, "f")})
        session.close()
        assert resident() < start + (30 << 20)
    """)


def test_fork_after_a_threaded_run():
    run("""
        session = xg.Session(graph, threads=2)
        assert runs_right(session)
        in_child(lambda: True)
        in_child(lambda: runs_right(session) and thread_count() == 2)
        in_child(lambda: runs_right(xg.Session(graph, threads=2)))
        assert runs_right(session)
    """)


def test_fork_while_another_thread_runs():
    run("""
        session, stop = xg.Session(graph, threads=2), threading.Event()

        def keep_running():
            while not stop.is_set():
                assert runs_right(session)

        threading.Thread(target=keep_running, daemon=True).start()
        for _ in range(8):
            in_child(lambda: runs_right(session))
        stop.set()
    """)


def test_exit_while_another_thread_runs():
    run("""
        session, started = xg.Session(graph, threads=2), threading.Event()

        def keep_running():
            while runs_right(session):
                started.set()

        threading.Thread(target=keep_running, daemon=True).start()
        started.wait()
    """)


def test_one_cpu_by_affinity_means_one_thread():
    run("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        session = xg.Session(graph)
        assert runs_right(session) and thread_count() == 1
    """)


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "200000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 2),
        ("0::/unmounted", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        (
            "4:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": 200, "cpu,cpuacct/a/cpu.cfs_period_us": 100},
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_threads_follow_a_control_groups_quota(tmp_path, monkeypatch, groups, files, threads):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    quota = system.processor_quota(tmp_path)
    monkeypatch.setattr(system, "processor_quota", lambda: quota)
    monkeypatch.setattr(cores, "_clusters", list)
    monkeypatch.setattr(_native, "processor_count", lambda: 8)
    assert cores.default_threads() == threads


def test_idle_threads_sleep():
    run("""
        session = xg.Session(graph, threads=3)
        assert runs_right(session) and thread_count() == 3
        time.sleep(0.2)
        before = time.process_time()
        time.sleep(0.2)
        assert time.process_time() - before < 0.02
    """)


def test_short_runs_are_right_whether_the_threads_are_awake_or_asleep():
    run("""
        b, x = xg.Builder(), x[:64, :96].copy()
        graph = b.output("y", b.input("x", x.shape) @ np.ones((96, 96), "f")).build()
        session = xg.Session(graph, threads=2)
        for value in range(100):
            time.sleep(0.01 * (value % 10 == 0))
            assert (session(x * value) == 96 * value).all()
        assert thread_count() == 2
    """)


def test_sessions_do_not_pile_up_threads():
    run("""
        for _ in range(20):
            assert runs_right(xg.Session(graph, threads=3))
        assert thread_count() <= 3
    """)


def test_a_run_releases_the_interpreter_lock():
    run("""
        # With switching off, the other thread gets a turn only if the run gives it one.
        sys.setswitchinterval(1000)
        step = xg.Session(graph, threads=1).bind({"x": x}, {"y": np.empty_like(x)})
        step()
        go = threading.Event()
        other = threading.Thread(target=go.wait)
        other.start()
        go.set()
        assert any(step() or not other.is_alive() for _ in range(500))
    """)


def test_fork_while_another_thread_imports_the_compiler():
    run("""
        importing = threading.Event()

        class Watcher:
            def find_spec(name, path, target=None):
                if name == "xgraph.cpu.encode":
                    importing.set()

        sys.meta_path.insert(0, Watcher)
        sys.setswitchinterval(1e-5)
        threading.Thread(target=lambda: xg.Session(graph)).start()
        importing.wait()
        in_child(lambda: runs_right(xg.Session(graph)))
    """)


def test_fork_while_another_thread_hashes_a_graph():
    run("""
        from xgraph.formats import arrays

        hashing, sha256 = threading.Event(), arrays.sha256

        def slow_sha256(chunks):
            arrays.sha256 = sha256
            hashing.set()
            time.sleep(60)

        arrays.sha256 = slow_sha256
        threading.Thread(target=lambda: graph.digest, daemon=True).start()
        hashing.wait()
        in_child(lambda: graph == xg.load(graph.to_bytes()))
    """)
