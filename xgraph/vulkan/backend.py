"""`VulkanBackend`: one session's use of a Vulkan device."""

from __future__ import annotations

from collections.abc import Sequence

from xgraph.compiler.lower.fuse import output_views
from xgraph.compiler.lower.lower import lower
from xgraph.compiler.lower.view import View
from xgraph.errors import Error
from xgraph.graph import Graph
from xgraph.ir.dtypes import DType
from xgraph.ir.node import Ints
from xgraph.runtime.backend import Backend, Data, Executable, Options, Roofline
from xgraph.vulkan import roofline
from xgraph.vulkan.constants import Constants, Residents
from xgraph.vulkan.device import open_device
from xgraph.vulkan.dispatch import PUSH_WORDS, Target
from xgraph.vulkan.executable import VulkanExecutable, Workspace
from xgraph.vulkan.pipelines import Pipelines
from xgraph.vulkan.plan import Plan
from xgraph.vulkan.tensor import Tensor
from xgraph.vulkan.transfer import transfer


class VulkanBackend(Backend):
    def __init__(self, name: str, options: Options) -> None:
        self._device, self._options = open_device(name), options
        info = self._device.info
        self.description = f"vulkan:{info.index} ({info.name}, {info.tier})"
        self._workspace: Workspace | None
        self._workspace = Workspace(self._device, Pipelines(self._device, options.cache))
        self._residents = Residents()
        self._planned = False

    def compile(self, graph: Graph) -> Executable:
        workspace = self._workspace
        if workspace is None:
            raise Error("the session is closed")
        # Most sessions see one set of shapes. From the second on, plans share their shaders.
        half = self._options.precision == "float16"
        target = Target(self._device.info, half, pushed_sizes=PUSH_WORDS if self._planned else 0)
        constants = Constants(self._device, target, self._residents)
        plan = Plan(target, lower(graph, self._options.optimize), constants)
        inputs = [View.temporary(port.dtype, port.value.dims) for port in graph.inputs]
        ports = [
            (view, transfer(target, view.buffer.size) if view.size else None)
            for view in inputs + output_views(graph)
        ]
        dispatches = [dispatch for level in plan.levels for dispatch in level]
        dispatches += constants.dispatches + [mover for _, mover in ports if mover]
        with workspace.lock:
            with workspace.pipelines.compiling(dispatch.shader for dispatch in dispatches):
                constants.upload(plan.buffers)
                workspace.reserve("arena", plan.arena_size)
            constants.pack(workspace.pipelines)
            self._planned = True
            return VulkanExecutable(workspace, plan, constants.places, ports)

    def new_output(self, shape: Ints, dtype: DType, inputs: Sequence[Data]) -> Data:
        """Results stay on the device if any input was there."""
        for data in inputs:
            if isinstance(data, Tensor):
                return Tensor(self._device, shape, dtype, "buffer")
        return super().new_output(shape, dtype, inputs)

    def roofline(self) -> Roofline:
        return roofline.measure(self._device)

    def close(self) -> None:
        workspace, self._workspace = self._workspace, None
        if workspace is not None:
            with workspace.lock:
                for executable in list(workspace.recordings):
                    executable.close()
                workspace.memory.clear()
