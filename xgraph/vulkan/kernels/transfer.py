"""The shader that copies a run's tables, inputs and outputs between the host and the device."""

from __future__ import annotations

import functools

from xgraph import _vulkan
from xgraph.compiler.lower.view import View
from xgraph.ir.dtypes import FLOAT32, INT32
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.dispatch import Narrow, Shader, Target
from xgraph.vulkan.kernels.elementwise import quantized
from xgraph.vulkan.shaders.kernel import Kernel
from xgraph.vulkan.shaders.linker import Operand
from xgraph.vulkan.shaders.words import decode, encode

#: The push word after the two addresses.
_COUNT_WORD = 4


@functools.lru_cache(64)
def transfer_shader(info: DeviceInfo, narrow: Narrow | None = None) -> Shader:
    """It takes the arguments that native/vulkan/records.h lists, and may round what it copies."""
    # The push words are fixed, so a rounding's numbers must be compiled in.
    kernel = Kernel(Target(info, most_pushed=0), "map", _vulkan.TRANSFER_THREADS)
    source, target = (View.temporary(INT32, (4,)) for _ in range(2))
    size = 4 * narrow.dtype.itemsize if narrow else 16

    @kernel.hook
    def compute(chunk: Operand) -> None:
        words = kernel.call(
            "load16", kernel.call("advance", kernel.pointer(source.buffer), chunk, 16), True
        )
        if narrow:
            lanes = decode(kernel, FLOAT32, words, 4)
            if narrow.rounding:
                lanes = [quantized(kernel, lane, narrow.rounding) for lane in lanes]
            words = encode(kernel, narrow.dtype, lanes)
        address = kernel.call("advance", kernel.pointer(target.buffer), chunk, size)
        kernel.call(f"store{size}", address, True, words if size > 4 else words[0])

    kernel.define("item_count", lambda: kernel.call("argument", _COUNT_WORD))
    return kernel.dispatch("transfer", 1).shader
