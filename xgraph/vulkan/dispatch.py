"""What kernels are made for, and what they become."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import attrs

from xgraph import _vulkan
from xgraph.compiler.lower.formula import Rounding
from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.ir.dtypes import INT32, DType
from xgraph.ir.node import Ints
from xgraph.vulkan.discovery import DeviceInfo

PUSH_WORDS = _vulkan.PUSH_WORDS
#: One int32 in host memory, which a kernel sets when an index is out of range, or to fail.
STATUS = View.temporary(INT32, (1,))


class Shader(NamedTuple):
    spirv: bytes
    whole_subgroups: bool


@attrs.define(eq=False, kw_only=True)
class Image(Buffer):
    """A texture. A shader finds the one that it reads or writes at binding 0."""

    #: The other axes, height, width and channels.
    shape: Ints
    dtype: DType

    @classmethod
    def of(cls, shape: Ints, dtype: DType) -> Image:
        *outer, height, width, channels = (1, 1, 1, *shape)
        return cls("constant", 0, shape=(math.prod(outer), height, width, channels), dtype=dtype)

    @property
    def grid(self) -> Ints:
        """Its shape in texels."""
        return *self.shape[:3], ceil_divide(self.shape[3], 4)


@attrs.frozen(eq=False)
class Dispatch:
    name: str
    #: As in `Step`.
    arithmetic: str
    shader: Shader
    groups: Dim
    #: Push constants, in order. A buffer's address takes two words.
    arguments: list[Buffer | Dim]
    reads: set[Buffer]
    writes: set[Buffer]
    #: [workgroups, 2]: the greatest and least float that each wrote to a watched buffer.
    extremes: View | None = None
    #: The custom op that it computes, which has a `STATUS` of its own.
    reporter: str = ""

    @property
    def image(self) -> Image | None:
        return next((x for x in self.reads | self.writes if isinstance(x, Image)), None)

    @property
    def buffers(self) -> list[Buffer]:
        return [argument for argument in self.arguments if isinstance(argument, Buffer)]


class Narrow(NamedTuple):
    """What float32 is rounded to: float16, or bytes by a `rounding`."""

    dtype: DType
    rounding: Rounding | None = None


@attrs.define
class Target:
    """What the kernels of one program are made for."""

    info: DeviceInfo
    #: Whether float32 products may multiply in float16.
    half: bool = False
    #: Buffers whose contents are really this dense view, of another dtype.
    stand_ins: dict[Buffer, View] = attrs.Factory(dict)
    #: The inputs that arrive rounded, by their positions.
    rounded_inputs: dict[int, Narrow] = attrs.Factory(dict)
    #: Whether fixed sizes and a formula's constants are pushed, as dynamic sizes always are.
    #: Compiling them in is faster, but then no other dispatch can use the shader.
    shares_shaders: bool = False
    #: The most numbers that a kernel pushes. Further dynamic sizes go to a table.
    most_pushed: int = PUSH_WORDS
    #: The dispatches that are expected to run side by side.
    neighbours: int = 1
    #: Buffers whose range will be needed, with the dispatches that have written them so far.
    watched: dict[Buffer, list[Dispatch]] = attrs.Factory(dict)
    #: What kernels call instead of `Kernel.write`, for some buffers.
    writers: dict[Buffer, Callable[..., None]] = attrs.Factory(dict)
    #: Whether the graph updates a state in place, so that runs of a few rows are to be expected.
    decodes: bool = False
    #: Whether matrices of a dtype lie in the lanes as gemm_registers.glsl needs.
    has_fragments: Callable[[str], bool] = lambda dtype: False

    def stored(self, view: View) -> View:
        real = self.stand_ins.get(view.buffer)
        if real is None:
            return view
        return View(real.buffer, real.dtype, real.offset + view.offset, view.shape, view.strides)

    @property
    def cores(self) -> int:
        cores = self.info.cores or (4 if self.info.kind == "cpu" else 16)
        return max(cores // self.neighbours, 1)

    def threads(self, wanted: int) -> int:
        """A workgroup size, for kernels that share up to 32 bytes for each thread."""
        limit = min(self.info.max_threads, self.info.max_shared_bytes // 32)
        return min(wanted, power_of_two(limit))


def power_of_two(limit: int) -> int:
    """The largest one up to `limit`, and at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)
