"""The errors that the native library raises."""

from xgraph.errors import Error
from xgraph.ops.indexing import OUT_OF_RANGE


def out_of_memory(size: int) -> Error:
    return Error(f"out of memory: the run needs {size:,} bytes for intermediate values")


def index_out_of_range(_: int) -> Error:
    return Error(OUT_OF_RANGE)
