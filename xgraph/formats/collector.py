"""Keeps Python's cycle collector out of work that makes many objects and no cycles."""

import contextlib
import gc
from collections.abc import Iterator

from xgraph import system

_is_paused = False


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Its fruitless passes would take a third of the time to load a large graph."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


# A forked child lacks the thread that would end the pause.
system.register_at_fork(after_in_child=_resume)
