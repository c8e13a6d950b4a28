"""Reads the committed SPIR-V modules in spirv/."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

Words: TypeAlias = Sequence[int]


class Op:
    """Opcodes, from the SPIR-V specification."""

    SOURCE = 3
    SOURCE_EXTENSION = 4
    NAME = 5
    MEMBER_NAME = 6
    STRING = 7
    EXECUTION_MODE = 16
    CAPABILITY = 17
    VOID = 19
    BOOL = 20
    INT = 21
    FLOAT = 22
    VECTOR = 23
    TRUE = 41
    FALSE = 42
    CONSTANT = 43
    SPEC_TRUE = 48
    SPEC_FALSE = 49
    SPEC_CONSTANT = 50
    FUNCTION = 54
    PARAMETER = 55
    FUNCTION_END = 56
    CALL = 57
    DECORATE = 71
    MEMBER_DECORATE = 72
    CONSTRUCT = 80
    EXTRACT = 81
    LABEL = 248
    RETURN = 253
    RETURN_VALUE = 254
    MODULE_PROCESSED = 330
    EXECUTION_MODE_ID = 331
    MATRIX_REDUCE = 5366
    MATRIX_PER_ELEMENT = 5369


_DEBUG = {Op.SOURCE, Op.SOURCE_EXTENSION, Op.NAME, Op.MEMBER_NAME, Op.STRING, Op.MODULE_PROCESSED}
#: Which word of an instruction names the function that it calls.
_CALLEE_WORD = {Op.CALL: 3, Op.MATRIX_REDUCE: 5, Op.MATRIX_PER_ELEMENT: 4}


def instruction(opcode: int, *operands: int) -> tuple[int, ...]:
    return (len(operands) + 1 << 16 | opcode, *operands)


class Type(NamedTuple):
    id: int
    #: "void", "bool", "int", "long" or "float"; for a vector, that of its components.
    kind: str
    components: tuple[Type, ...] = ()


class Function:
    def __init__(self, words: Words) -> None:
        self.id, self.result_type = words[2], words[1]
        self.words = array("I")
        #: The opening instruction and the parameters.
        self.head = array("I")
        self.parameters: list[tuple[int, int]] = []
        self.decorations = array("I")
        self.callees: set[int] = set()


class Module:
    """A committed shader, cut into the pieces that linking keeps, drops or changes."""

    def __init__(self, name: str) -> None:
        words = array("I", (Path(__file__).parents[1] / "spirv" / f"{name}.spv").read_bytes())
        self.header = words[:5]
        self.preamble, self.annotations, self.declarations = array("I"), array("I"), array("I")
        self.capabilities: set[int] = set()
        self.types: dict[int, Type] = {}
        self.functions: dict[int, Function] = {}
        #: Where in `declarations` each specialization constant starts.
        self.settings: dict[str, list[int]] = {}
        self._by_spec_id: dict[int, list[int]] = {}
        self.names: dict[int, str] = {}
        self._decorations: dict[int, array[int]] = {}
        instructions = self._split(words)
        for opcode, words in instructions:
            if opcode == Op.FUNCTION:
                self._read_function(words, instructions)
            else:
                self._read_global(opcode, words)
        for decorations in self._decorations.values():
            self.annotations += decorations
        self.by_name = {self.names[id]: function for id, function in self.functions.items()}

    @staticmethod
    def _split(words: array[int]) -> Iterator[tuple[int, array[int]]]:
        start = 5
        while start < len(words):
            end = start + (words[start] >> 16)
            yield words[start] & 0xFFFF, words[start:end]
            start = end

    def _read_global(self, opcode: int, words: array[int]) -> None:
        if opcode == Op.NAME:
            self.names[words[1]] = words[2:].tobytes().rstrip(b"\0").decode().partition("(")[0]
        elif opcode == Op.CAPABILITY:
            self.capabilities.add(words[1])
        elif opcode == Op.DECORATE:
            self._decorations.setdefault(words[1], array("I")).extend(words)
        elif opcode == Op.MEMBER_DECORATE:
            self.annotations += words
        elif opcode == Op.EXECUTION_MODE_ID or (opcode < Op.CAPABILITY and not self.declarations):
            self.preamble += words[:0] if opcode in _DEBUG else words
        elif opcode not in _DEBUG:
            if Op.SPEC_TRUE <= opcode <= Op.SPEC_CONSTANT and words[2] in self._decorations:
                # The workgroup size is a nameless twin, with the same SpecId.
                twins = self._by_spec_id.setdefault(self._decorations[words[2]][3], [])
                twins.append(len(self.declarations))
                self.settings[self.names.get(words[2], "")] = twins
            self.declarations += words
            self._read_type(opcode, words)

    def _read_type(self, opcode: int, words: Words) -> None:
        if opcode == Op.VECTOR:
            lane = self.types[words[2]]
            self.types[words[1]] = Type(words[1], lane.kind, (lane,) * words[3])
        elif Op.VOID <= opcode <= Op.FLOAT:
            kind = "long" if opcode == Op.INT and words[2] == 64 else None
            kind = kind or ("void", "bool", "int", "float")[opcode - Op.VOID]
            self.types[words[1]] = Type(words[1], kind)

    def _read_function(self, first: array[int], rest: Iterator[tuple[int, array[int]]]) -> None:
        function = self.functions[first[2]] = Function(first)
        function.head += first
        function.words += first
        for opcode, words in rest:
            function.words += words
            if opcode == Op.FUNCTION_END:
                return
            if opcode == Op.PARAMETER:
                function.head += words
                function.parameters.append((words[2], words[1]))
            elif opcode in _CALLEE_WORD:
                function.callees.add(words[_CALLEE_WORD[opcode]])
            # After a type comes the result's id, whose decorations must go when the function does.
            if len(words) > 2 and words[2] in self._decorations and words[1] in self.types:
                function.decorations += self._decorations.pop(words[2])


load_module = functools.cache(Module)
