"""The CPU back end: it writes programs for the native library to run."""

from xgraph.cpu.cores import default_threads
from xgraph.cpu.machine import available_isas

__all__ = ["available_isas", "default_threads"]
