from collections.abc import Callable
from typing import Any

from xgraph.ir.dtypes import Array, DType

RECORDS: str
SPACES: str
KERNELS: str
ACTIVATIONS: str
REDUCTIONS: str
NORMS: str
TRIANGLES: str
ITEM_RANK: int
MAX_CHAIN: int
MAX_OPERANDS: int
PLACES: str
MAX_THREADS: int
KERNEL_SCRATCH: int
WINDOW_SLACK: int
GATHERED_BYTES: int
MAX_DEPTHWISE_TAPS: int
STRIP_SHAPES: str

def isas() -> list[tuple[str, int, str, list[Any]]]: ...
def peak_rate(isa: int, dot: int, /) -> float: ...

class Workspace:
    def release(self) -> None: ...

class Plan:
    arguments: tuple[Any, ...]
    def __init__(
        self,
        isa: int,
        threads: int,
        code: bytes,
        stages: int,
        constants: tuple[Array, ...],
        ports: tuple[tuple[DType, tuple[int, ...]], ...],
        inputs: int,
        arena_size: int,
        scratch_size: int,
        workspace: Workspace,
        brief: bool,
        /,
    ) -> None: ...
    def run(
        self, arrays: tuple[Any, ...], runs: int = 1, stage_seconds: Array | None = None, /
    ) -> float: ...
    def bind(self, arrays: tuple[Any, ...], /) -> Callable[[], None]: ...

class Caller:
    _recent: Plan | None
    def __call__(self, *arrays: Any, **named: Any) -> Any: ...
