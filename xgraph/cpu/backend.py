"""`CpuBackend`: one session's use of the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from xgraph import _native
from xgraph.cpu import cores, machine
from xgraph.custom.op import CustomOp, ops_for
from xgraph.graph import Graph
from xgraph.ir.dtypes import Array, DType
from xgraph.runtime.backend import Compiled, Data, Options, Roofline
from xgraph.runtime.programs import ProgramBackend, ProgramExecutable
from xgraph.value import Value

if TYPE_CHECKING:
    from xgraph.compiler.program import Signature

#: More than the caches that one core can fill.
_EVICTION_BYTES = 256 << 20


class _Executable(ProgramExecutable):
    def time(self, inputs: Sequence[Data], outputs: Sequence[Data], runs: int, cold: bool) -> float:
        bound = self.program.bind(self.sizes, (*inputs, *outputs))
        if not cold:
            return bound.time(runs)
        seconds, filler = 0.0, np.ones(_EVICTION_BYTES // 8)
        for _ in range(runs):
            filler += 1
            seconds += bound.time(1)
        return seconds


class CpuBackend(ProgramBackend):
    executable_type = _Executable
    block_size = staticmethod(machine.block_size)

    def __init__(self, options: Options, isa: str | None = None) -> None:
        super().__init__(options)
        chosen = machine.choose_isa(isa)
        threads = min(options.threads or cores.default_threads(), _native.MAX_THREADS)
        narrow = options.precision == "bfloat16" and "bfloat16" in chosen.dtypes
        self.settings = machine.Settings(chosen, threads, narrow, options.optimize)
        self._custom_ops: tuple[CustomOp, ...] = ()
        self.description = f"cpu ({chosen.name}, {threads} thread{'s' * (threads > 1)})"

    def open(self, graph: Graph, origins: dict[Value, Value]) -> None:
        self._custom_ops = ops_for("cpu", graph.nodes)
        self.settings = self.settings._replace(
            one_shape=not (graph.dynamic_dims or graph.found_sizes)
        )
        threads = self.settings.threads
        target = self.settings, cores.l2_size(threads), cores.are_uneven(threads)
        self._open(graph, origins, target, threads)

    def _compile(self, graph: Graph, signature: Signature) -> Compiled:
        # Importing the compiler takes longer than finding a program in a cache.
        from xgraph.cpu.compiler import compile_graph

        return compile_graph(
            graph, signature, self.settings, self._weights, self._workspace, self._custom_ops
        )

    def _load(
        self, code: bytes, constants: Sequence[Any], dtypes: tuple[DType, ...]
    ) -> _native.Program:
        functions = [(op.cpu, _native.FUNCTION_SIZE) for op in self._custom_ops if op.cpu]
        return _native.Program(code, (*constants, *functions), dtypes, self._workspace)

    def _export(self, constant: Any) -> Array:
        return constant

    def _restore(self, arrays: list[Array]) -> list[Any]:
        return arrays

    def roofline(self) -> Roofline:
        from xgraph.cpu.roofline import measure

        return measure(self.settings.isa.name, self.settings.threads)
