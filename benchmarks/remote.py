"""Starts a worker process for an engine and calls functions in it."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from benchmarks import worker
from benchmarks.engines import Column
from benchmarks.paths import CHECKOUT
from benchmarks.torch_environment import torch_python

Result = TypeVar("Result")

# The PyTorch environment finds xgraph among our own packages, which come after its own.
_SERVE = "import site, sys; site.addsitedir(sys.argv[1]); import benchmarks.worker as w; w.serve()"


class WorkerError(Exception):
    """The engine raised an exception or crashed."""


class RemoteWorker:
    """A process that runs only during `call`: between calls even spinning threads are stopped."""

    def __init__(self, engine: type[Column], isa: str | None = None) -> None:
        python = torch_python() if engine.in_torch_environment else sys.executable
        cap = {engine.isa_variable: isa} if isa and engine.isa_variable else {}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives until close)
        self._process = subprocess.Popen(
            [python, "-c", _SERVE, sysconfig.get_path("platlib")],
            cwd=CHECKOUT,
            env=os.environ | cap,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # If we are killed, the system hangs up a stopped process that has its own group.
            process_group=0,
        )
        self.import_bytes = self.call(worker.import_library, engine)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        assert self._process.stdin and self._process.stdout
        self._process.send_signal(signal.SIGCONT)
        try:
            pickle.dump((function, arguments), self._process.stdin)
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError):
            status = self._process.wait()
            self._log.seek(0)
            log = self._log.read().decode(errors="replace").strip()
            raise WorkerError(f"exit status {status}\n{log[-2000:]}") from None
        self._process.send_signal(signal.SIGSTOP)
        if error:
            raise WorkerError(error)
        return result

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.communicate()
        self._log.close()
