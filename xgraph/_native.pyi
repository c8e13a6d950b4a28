from collections.abc import Callable
from typing import Any

from xgraph.ir.dtypes import Array, DType

RECORDS: str
ISAS: str
DOTS: str
COMMANDS: str
OPERATORS: str
SPACES: str
ENTRY_TYPES: str
STORAGES: str
KERNELS: str
ACTIVATIONS: str
REDUCTIONS: str
NORMS: str
FORMATS: str
BLOCK_TAIL: int
MAX_BLOCK: int
COMBINES: str
ELEMENTS: str
ITEM_RANK: int
KERNEL_SCRATCH: int
CANDIDATE_FIELDS: int
CANDIDATE_SLACK: int
KERNEL_custom: int
FUNCTION_SIZE: int
MAX_CHAIN: int
MAX_OPERANDS: int
PLACES: str
MAX_THREADS: int
PROGRAM_MAGIC: int
GATHERED_BYTES: int
MAX_CROSSED_TERMS: int
FULL_TERM: int
ATTENTION_ROWS: int
FOURIER_SLACK: int
MAX_DEPTHWISE_TAPS: int
MOST_FEW_OUTPUTS: int
STRIP_SHAPES: str
UPDATES: str
LEAST_CAPACITY: int
BUILD: int
FILE_MAGIC: bytes
DTYPES: str
CONSTANT_KINDS: str
CHECKED_PIECE: int
CONSTANT_ALIGNMENT: int
NO_NAME: int

def isas() -> list[tuple[int, str, int, str, list[Any], bool]]: ...
def processor_count() -> int: ...
def peak_rate(isa: int, dot: int, /) -> float: ...

class Workspace:
    def close(self) -> None: ...

class Bound:
    #: It gets the error of a call that fails, and may raise a better one.
    explain: Callable[[BaseException, tuple[()]], None]
    def __call__(self) -> Any: ...
    def observe(self, observer: Callable[[int, Program, Any, bytes], None], /) -> Any: ...
    def time(self, runs: int, /) -> float: ...
    def time_stages(self) -> Array: ...
    def close(self) -> None: ...

class Program:
    def __init__(
        self,
        code: bytes,
        constants: tuple[Array | tuple[int, int], ...],
        dtypes: tuple[DType, ...],
        workspace: Workspace,
        device_or_find_block: object = ...,
        keeps_alive: object = ...,
        is_state_layout: bool = ...,
        /,
    ) -> None: ...
    def accepts(self, points: Array, /) -> Array: ...
    def measure(
        self, sizes: tuple[int, ...], /
    ) -> tuple[tuple[tuple[int, ...], ...], int] | None: ...
    def bind(self, sizes: tuple[int, ...], data: tuple[Any, ...], /) -> Bound: ...

class Resident:
    def __init__(self, layout: Program, /) -> None: ...
    def copy(self) -> Resident: ...
    def sizes(self) -> tuple[int, ...]: ...
    def is_spoiled(self) -> bool: ...
    def change(self, sizes: tuple[int, ...], arrays: tuple[Array | None, ...], /) -> None: ...
    def read(self, value: int, /) -> Array: ...
    def plan(self, sizes: tuple[int, ...], /) -> tuple[int, ...]: ...
    def ports(self) -> list[Array | tuple[int, object] | None]: ...
    def start(self) -> None: ...
    def finish(self, open_updates: tuple[Array | None, ...], /) -> None: ...
    def run(self, programs: tuple[Program, ...], inputs: tuple[Any, ...], /) -> Any: ...

class Caller:
    def _offer(self, programs: tuple[Program, ...], /) -> None: ...
    def __call__(self, *arrays: Any, **named: Any) -> Any: ...
