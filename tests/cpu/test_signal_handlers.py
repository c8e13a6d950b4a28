"""Python's signal handlers run in the middle of a long run, and may do anything."""

import os
import signal
import threading

import numpy as np
import pytest

import xgraph as xg

pytestmark = [pytest.mark.posix, pytest.mark.parametrize("threads", [1, 2])]
ROW = np.arange(512, dtype=np.float32)[None]


def session_of(threads):
    b = xg.Builder()
    weights = b.constant(np.eye(512, dtype=np.float32))
    y = first = b.input("x", ("n", 512)).fully_connected(weights)
    for _ in range(100):
        y = y.fully_connected(weights)
    return xg.Session(b.output("first", first).output("y", y).build(), threads=threads)


def run_through(session, action):
    """Checks a run during which a handler calls `action`. Runs grow until one is long enough."""
    acted = []

    def handler(*_):
        # One output is written and the other is not, which shows that a run is under way.
        if first[-1, -1] and not y[-1, -1] and not acted:
            acted.append(None)  # First, since the next signal may come during the action.
            acted[0] = action()

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        for rows in 512, 2048, 8192, 32768:
            x, (first, y) = ROW.repeat(rows, 0), np.zeros((2, rows, 512), np.float32)
            step, done = session.bind({"x": x}, {"first": first, "y": y}), threading.Event()

            def send(done=done):
                while not done.wait(0.02):
                    os.kill(os.getpid(), signal.SIGUSR1)

            (sender := threading.Thread(target=send)).start()
            try:
                step()
            finally:
                done.set()
                sender.join()
            assert (y == x).all()
            if acted:
                return acted[0]
        pytest.fail("no handler ran during a run")
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_handler_may_run_the_session(threads):
    session = session_of(threads)
    assert (run_through(session, lambda: session(ROW.repeat(40, 0))[1]) == ROW).all()


def test_a_handler_may_close_the_session(threads):
    session = session_of(threads)
    run_through(session, session.close)
    with pytest.raises(xg.Error, match="closed"):
        session(ROW)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_handler_may_fork(threads):
    session, parent = session_of(threads), os.getpid()
    is_right = False
    try:
        try:
            child = run_through(session, os.fork)
        except xg.Error as error:
            # The child lacks the threads that shared the run.
            assert os.getpid() != parent and threads > 1 and "stopped" in str(error)
        is_right = (session(ROW.repeat(40, 0))[1] == ROW).all()
    finally:
        if os.getpid() != parent:
            os._exit(not is_right)
    assert is_right
    assert os.waitpid(child, 0)[1] == 0
