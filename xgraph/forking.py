"""Keeps a forked child from waiting for ever on what another thread of its parent held.

xgraph imports most of its modules on first use. A child could neither finish such an import nor
start it again, so a fork waits for it. Locks are simply released in the child.
"""

from __future__ import annotations

import _imp

# This and the `logging` that it imports have hooks that take locks. Hooks run last to first, and
# theirs must not hold up an import that ours waits for, nor be added by one.
import concurrent.futures.thread  # noqa: F401
import functools
import sys
import threading
import time
import traceback
import weakref
from types import FrameType
from typing import Any, TypeVar

from xgraph import system

Lock = TypeVar("Lock")

#: An import that takes longer must be waiting for the thread that forks.
_MOST_SECONDS = 30

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def released_in_child(lock: Lock) -> Lock:
    """Marks a `threading` lock that guards nothing which a child could find half changed."""
    _locks.add(lock)
    return lock


def _wait_for_imports() -> None:
    """Returns with the interpreter's import lock, without which no other import can start."""
    deadline = time.monotonic() + _MOST_SECONDS
    _imp.acquire_lock()
    while time.monotonic() < deadline and any(
        thread != threading.get_ident() and _is_importing(frame)
        for thread, frame in sys._current_frames().items()
    ):
        _imp.release_lock()
        try:
            time.sleep(0.002)
        finally:
            _imp.acquire_lock()


def _is_importing(innermost: FrameType) -> bool:
    """Whether the thread is importing a module of xgraph's, or another that xgraph asked for."""
    is_inside_import = False
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            is_inside_import = True
            if frame.f_code.co_name == "_find_and_load" and _is_ours(frame.f_locals.get("name")):
                return True
        elif is_inside_import and _is_ours(frame.f_globals.get("__name__")):
            return True
    return False


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] == "xgraph"


def _release_locks() -> None:
    _imp.release_lock()
    for lock in [*_locks, *_property_locks()]:
        lock._at_fork_reinit()


def _property_locks() -> list[Any]:
    """Before Python 3.12, each `cached_property` has one lock for all its instances."""
    return [
        member.lock  # type: ignore[attr-defined]
        for name, module in sys.modules.copy().items()
        if sys.version_info < (3, 12) and module and _is_ours(name)
        for item in vars(module).values()
        if issubclass(type(item), type)
        for member in vars(item).values()
        if type(member) is functools.cached_property
    ]


system.register_at_fork(
    before=_wait_for_imports, after_in_parent=_imp.release_lock, after_in_child=_release_locks
)
