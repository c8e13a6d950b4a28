"""`VulkanBackend`: one session's use of a Vulkan device."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np

from xgraph import _native, _vulkan
from xgraph.custom.op import ops_for
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir.dtypes import Array, DType
from xgraph.ir.node import Ints
from xgraph.runtime.backend import Compiled, Data, Options, Ranges, Roofline, StateBuffer
from xgraph.runtime.programs import ProgramBackend, ProgramExecutable, open_outputs
from xgraph.runtime.ranges import Samples
from xgraph.value import Value
from xgraph.vulkan import roofline
from xgraph.vulkan.compiler import compile_graph
from xgraph.vulkan.runtime import stored
from xgraph.vulkan.runtime.device import Address, Workspace, open_device
from xgraph.vulkan.runtime.pipeline_cache import DriverCache
from xgraph.vulkan.runtime.pipelines import Pipelines
from xgraph.vulkan.standalone import copier
from xgraph.vulkan.tensor import Tensor
from xgraph.vulkan.texture import Texture

if TYPE_CHECKING:
    from xgraph.compiler.program import Signature

#: More than any device's caches hold.
_EVICTING_BYTES = 256 << 20


class _Executable(ProgramExecutable):
    backend: VulkanBackend

    def run(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> list[Array] | None:
        if Tensor in map(type, ports := (*inputs, *outputs)):
            return open_outputs(self.bind(inputs, outputs)())
        return open_outputs(self.program.bind(self.sizes, ports)())

    def bind(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> Callable[[], Any]:
        ports, calls = list(map(self._port, (*inputs, *outputs))), []
        calls.append(self.backend.bind(self.program, self.sizes, tuple(ports)))
        for position, (data, port) in enumerate(zip((*inputs, *outputs), ports, strict=True)):
            if isinstance(data, Tensor) and isinstance(texture := data.contents, Texture):
                assert isinstance(port, Address)
                is_input = position < len(inputs)
                converter = texture.converter("from" if is_input else "to", port.memory)
                calls.insert(0 if is_input else len(calls), self.backend.own(converter))
        return calls[0] if len(calls) == 1 else functools.partial(_call_each, calls)

    def time(self, inputs: Sequence[Data], outputs: Sequence[Data], runs: int, cold: bool) -> float:
        if not cold:
            return self._bound(inputs, outputs).time(runs)
        # A transfer would leave the inputs in the caches.
        placed = [self.backend.placed(x) if isinstance(x, np.ndarray) else x for x in inputs]
        bound = self._bound(placed, outputs)
        device = self.backend.device
        size = min(_EVICTING_BYTES, device.info.max_buffer_bytes) // 2
        evict, seconds = copier(Pipelines(device), size), 0.0
        for _ in range(runs):
            evict()
            seconds += bound.time(1)
        return seconds

    def _bound(self, inputs: Sequence[Data], outputs: Sequence[Data]) -> _native.Bound:
        ports = tuple(map(self._port, (*inputs, *outputs)))
        return self.backend.bind(self.program, self.sizes, ports)

    def _port(self, data: Data) -> Array | int:
        if isinstance(data, np.ndarray | StateBuffer | None):
            return data
        if not isinstance(data, Tensor) or data.owner is not self.backend.device:
            raise Error(f"{data!r} is not on this session's device; upload it there")
        return Address.within(data.as_buffer())


def _call_each(calls: Sequence[_native.Bound]) -> Any:
    """Only a flow returns anything."""
    return next(filter(None, [call() for call in calls]), None)


class VulkanBackend(ProgramBackend):
    executable_type = _Executable
    has_own_memory = True
    #: Products pick their own experts, however those are stored.
    block_size = staticmethod(lambda terms, quant, input_block: terms)

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(options)
        self.device = self.memory = open_device(name)
        info = self.device.info
        self.description = f"vulkan:{info.index} ({info.name}, {info.tier})"
        self._device_workspace = Workspace(self.device)
        self.pipelines = Pipelines(self.device, DriverCache(self.device) if options.cache else None)

    def open(self, graph: Graph, origins: dict[Value, Value]) -> None:
        ops_for("vulkan", graph.nodes)
        half, optimize = self._options.precision == "float16", self._options.optimize
        target = attrs.astuple(self.device.info), _vulkan.RECORDS, half, optimize
        self._open(graph, origins, target, self._options.threads or os.cpu_count() or 1)
        if self._cache:
            self._weights.keep(("the driver's pipelines",), [self.pipelines.cache])

    def compile_ahead(self, ranges: Ranges) -> None:
        super().compile_ahead(ranges)
        if self.flow or not ranges:
            return
        points = Samples(ranges).points
        for program in self.programs:
            # Measuring tells the workspace what the program's largest sizes need.
            for largest in points[program.accepts(points)][:1].tolist():
                program.measure(tuple(largest))
        self._device_workspace.reserve()

    def apart(self) -> Self:
        other = super().apart()
        other._device_workspace = Workspace(self.device)
        other.pipelines = Pipelines(self.device, DriverCache(self.device))
        return other

    def new_output(self, shape: Ints, dtype: DType, inputs: Sequence[Data]) -> Data:
        """Results stay on the device if any input was there."""
        if any(isinstance(data, Tensor) for data in inputs):
            return Tensor(self.device, shape, dtype, "buffer")
        return super().new_output(shape, dtype, inputs)

    def as_output(self, array: Array, inputs: Sequence[Data]) -> Data:
        return self.placed(array) if Tensor in map(type, inputs) else array

    def placed(self, array: Array) -> Data:
        tensor = Tensor(self.device, array.shape, array.dtype, "buffer")
        tensor.write(array)
        return tensor

    def load_state_layout(self, code: bytes, dtypes: tuple[DType, ...]) -> _native.Program:
        return self._device_workspace.load(code, (), dtypes, is_layout=True)

    def roofline(self) -> Roofline:
        return roofline.measure(self.device)

    def wake(self) -> None:
        roofline.wake(self.device)

    def close(self) -> None:
        super().close()
        self.pipelines = Pipelines(self.device)
        self._device_workspace.close()

    def _compile(self, graph: Graph, signature: Signature) -> Compiled:
        return compile_graph(graph, signature, self._options, self._weights, self.pipelines)

    def _load(
        self, code: bytes, constants: Sequence[Any], dtypes: tuple[DType, ...]
    ) -> _native.Program:
        return self._device_workspace.load(code, constants, dtypes)

    def _export(self, constant: Any) -> Array:
        return stored.export(constant)

    def _restore(self, arrays: list[Array]) -> list[Any]:
        return stored.restore(self.pipelines, arrays)
