"""Reads what a user's compute shader needs from its caller. The numbers are SPIR-V's."""

from __future__ import annotations

import collections
import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from xgraph.errors import Error

_MAGIC, _NEWEST_VERSION, _HEADER_WORDS = 0x07230203, 0x00010500, 5
# Opcodes.
_ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY, _INT, _FLOAT = 15, 16, 17, 21, 22
_STRUCT, _POINTER, _FUNCTION_END, _VARIABLE, _DECORATE, _MEMBER_DECORATE = 30, 32, 56, 59, 71, 72
# Their operands.
_COMPUTE, _LOCAL_SIZE, _PUSH_CONSTANT, _PHYSICAL_STORAGE = 5, 17, 9, 5349
_BUILT_IN, _BINDING, _OFFSET, _NUM_WORKGROUPS = 11, 33, 35, 24
_MAIN = int.from_bytes(b"main", "little")
_FLOAT16 = 9
#: The capabilities that no device is opened with.
_DISABLED = {10: "Float64", 12: "Int64Atomics", 22: "Int16", 39: "Int8"}
_SCALARS = {(_INT, 32): "int", (_INT, 64): "address", (_FLOAT, 32): "float"}

#: The bytes of each kind of push constant.
PUSH_SIZES = {"address": 8, "int": 4, "float": 4}


class UserShader(NamedTuple):
    spirv: bytes
    #: The invocations in a workgroup.
    threads: int
    #: The kind and the offset of each push constant.
    pushed: tuple[tuple[str, int], ...]
    uses_float16: bool

    def check_pushed(self, kinds: Sequence[str]) -> None:
        sizes = [PUSH_SIZES[kind] for kind in kinds]
        if self.pushed != tuple((kind, sum(sizes[:i])) for i, kind in enumerate(kinds)):
            declared = ", ".join(kind for kind, _ in self.pushed)
            raise Error(
                f"the shader's push constants are ({declared}), but must be these {sum(sizes)}"
                f" bytes, without gaps: ({', '.join(kinds)}). They are an address for each operand,"
                " each output and the status, then the count of items, the integers and the floats"
            )


def read_shader(spirv: Any) -> UserShader:
    if not isinstance(spirv, bytes | bytearray | memoryview):
        raise Error(f"vulkan= must be the bytes of a SPIR-V shader, not {spirv!r:.60}")
    try:
        return _read(bytes(spirv))
    except (ValueError, LookupError):
        raise Error("vulkan= is damaged SPIR-V") from None


def _read(spirv: bytes) -> UserShader:
    found = _instructions(spirv)
    mains = [x[1] for x in found[_ENTRY_POINT] if (x[0], x[2], x[3] & 255) == (_COMPUTE, _MAIN, 0)]
    sizes = [x[2:] for x in found[_EXECUTION_MODE] if x[0] in mains and x[1] == _LOCAL_SIZE]
    if not sizes or not math.prod(sizes[0]):
        raise Error("vulkan= must be a compute shader whose entry point is main")
    capabilities = {x[0] for x in found[_CAPABILITY]}
    for capability in capabilities & _DISABLED.keys():
        raise Error(f"the shader needs {_DISABLED[capability]}, which xgraph does not enable")
    decorations = {x[1:3] for x in found[_DECORATE]}
    if any(decoration[0] == _BINDING for decoration in decorations):
        raise Error("the shader has a binding, but tensors come as addresses in push constants")
    if (_BUILT_IN, _NUM_WORKGROUPS) not in decorations:
        raise Error(
            "a large dispatch has several rows of workgroups, so the shader must number them as"
            " gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x"
        )
    return UserShader(spirv, math.prod(sizes[0]), _pushed(found), _FLOAT16 in capabilities)


def _instructions(spirv: bytes) -> dict[int, list[tuple[int, ...]]]:
    """The operands of each instruction, by opcode."""
    if spirv[:4] != _MAGIC.to_bytes(4, "little"):
        raise Error("vulkan= is not SPIR-V; compile GLSL with xgraph.shadergen or glslang")
    words, found = array("I", spirv), collections.defaultdict(list)
    if words[1] > _NEWEST_VERSION:
        raise Error("the shader must be compiled for Vulkan 1.2 or earlier")
    start, opcode = _HEADER_WORDS, 0
    while start < len(words) and words[start] >> 16:
        opcode, end = words[start] & 0xFFFF, start + (words[start] >> 16)
        found[opcode].append(tuple(words[start + 1 : end]))
        start = end
    if (start, opcode) != (len(words), _FUNCTION_END):
        raise ValueError
    return found


def _pushed(found: dict[int, list[tuple[int, ...]]]) -> tuple[tuple[str, int], ...]:
    kinds = {x[0]: _SCALARS.get((op, x[1]), "other") for op in (_INT, _FLOAT) for x in found[op]}
    kinds |= {x[0]: "address" for x in found[_POINTER] if x[1] == _PHYSICAL_STORAGE}
    pointees = {x[0]: x[2] for x in found[_POINTER]}
    members = {x[0]: x[1:] for x in found[_STRUCT]}
    offsets = {x[:2]: x[3] for x in found[_MEMBER_DECORATE] if x[2] == _OFFSET}
    return tuple(
        (kinds.get(member, "other"), offsets[block, position])
        for block in [pointees[x[0]] for x in found[_VARIABLE] if x[2] == _PUSH_CONSTANT]
        for position, member in enumerate(members[block])
    )
