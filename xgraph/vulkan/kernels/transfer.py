"""The shader that copies a run's tables, inputs and outputs between the host and the device."""

from __future__ import annotations

import functools

from xgraph import _vulkan
from xgraph.compiler.lower.view import View
from xgraph.ir.dtypes import INT32
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import Shader, Target
from xgraph.vulkan.shaders.kernel import Kernel
from xgraph.vulkan.shaders.linker import Operand

#: The push word after the two addresses.
_COUNT_WORD = 4


@functools.cache
def transfer_shader(info: DeviceInfo) -> Shader:
    """It takes the arguments that native/vulkan/records.h lists."""
    kernel = Kernel(Target(info), "map", _vulkan.TRANSFER_THREADS)
    source, target = (View.temporary(INT32, (4,)) for _ in range(2))

    @kernel.hook
    def compute(chunk: Operand) -> None:
        def address(view: View) -> Operand:
            return kernel.call("advance", kernel.pointer(view.buffer), chunk, 16)

        words = kernel.call("load16", address(source), True)
        kernel.call("store16", address(target), True, words)

    kernel.define("item_count", lambda: kernel.call("argument", _COUNT_WORD))
    return kernel.dispatch("transfer", 1).shader
