"""Shares work that releases the GIL, such as reading and hashing, among short-lived threads."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def run_jobs(jobs: Sequence[Callable[[], T]], extra_threads: int) -> list[T]:
    """The jobs' results. Unlike a pool, this works at exit, and where no thread can start."""
    waiting, done = enumerate(jobs), {}

    def work() -> None:
        with contextlib.suppress(Exception):  # The job is tried again below, where it may raise.
            for number, job in waiting:
                done[number] = job()

    threads = []
    with contextlib.suppress(RuntimeError):
        for _ in range(extra_threads):
            (thread := threading.Thread(target=work, daemon=True)).start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    return [done[number] if number in done else job() for number, job in enumerate(jobs)]
