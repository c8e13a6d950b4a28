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
_ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY, _INT, _FLOAT, _IMAGE = 15, 16, 17, 21, 22, 25
_STRUCT, _POINTER, _FUNCTION_END, _VARIABLE, _DECORATE, _MEMBER_DECORATE = 30, 32, 56, 59, 71, 72
# Their operands.
_COMPUTE, _LOCAL_SIZE, _PUSH_CONSTANT, _PHYSICAL_STORAGE = 5, 17, 9, 5349
_BUILT_IN, _BINDING, _DESCRIPTOR_SET, _OFFSET, _NUM_WORKGROUPS = 11, 33, 34, 35, 24
_3D, _STORAGE_IMAGE = 2, 2
#: The dtypes of the formats rgba32f, rgba32i, rgba8i and rgba8ui.
_IMAGE_DTYPES = {1: "float32", 21: "int32", 23: "int8", 32: "uint8"}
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
    #: The name of its dtype, if the shader takes the first operand as a texture.
    image_dtype: str | None

    def check_pushed(self, kinds: Sequence[str]) -> None:
        sizes = [PUSH_SIZES[kind] for kind in kinds]
        if self.pushed != tuple((kind, sum(sizes[:i])) for i, kind in enumerate(kinds)):
            declared = ", ".join(kind for kind, _ in self.pushed)
            raise Error(
                f"the shader's push constants are ({declared}), but must be these {sum(sizes)}"
                f" bytes, without gaps: ({', '.join(kinds)}). They are an address for each buffer:"
                " operands, outputs and the status; then the count of items, integers and floats"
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
    if (_BUILT_IN, _NUM_WORKGROUPS) not in {x[1:3] for x in found[_DECORATE]}:
        raise Error(
            "a large dispatch has several rows of workgroups, so the shader must number them as"
            " gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x"
        )
    return UserShader(
        spirv, math.prod(sizes[0]), _pushed(found), _FLOAT16 in capabilities, _image_dtype(found)
    )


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


def _image_dtype(found: dict[int, list[tuple[int, ...]]]) -> str | None:
    places = [x for x in found[_DECORATE] if x[1] in (_BINDING, _DESCRIPTOR_SET)]
    if not places:
        return None
    images = {x[0]: x[7] for x in found[_IMAGE] if (x[2], x[6]) == (_3D, _STORAGE_IMAGE)}
    pointers = {x[0]: images.get(x[2], 0) for x in found[_POINTER]}
    formats = [pointers[x[0]] for x in found[_VARIABLE] if x[1] in {place[0] for place in places}]
    if len(formats) != 1 or formats[0] not in _IMAGE_DTYPES or any(x[2] for x in places):
        raise Error(
            "the only binding that a shader may have is an image3D at binding 0, of the format"
            " rgba32f, rgba32i, rgba8i or rgba8ui; buffers come as addresses in push constants"
        )
    return _IMAGE_DTYPES[formats[0]]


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
