"""Links a committed shader with hooks written at run time, so that fusion needs no compiler.

A hook is a stub function in a template. Its new body is straight-line calls to the functions of
glsl/library.h, which is all of SPIR-V that this module has to write.
"""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xgraph.errors import Error

# Opcodes and enumerants, from the SPIR-V specification.
_NAME, _EXECUTION_MODE, _CAPABILITY, _EXECUTION_MODE_ID = 5, 16, 17, 331
_DEBUG = {3, 4, _NAME, 6, 7, 330}
_VOID, _BOOL, _INT, _FLOAT, _VECTOR = 19, 20, 21, 22, 23
_TRUE, _FALSE, _CONSTANT, _SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT = 41, 42, 43, 48, 49, 50
_FUNCTION, _PARAMETER, _FUNCTION_END, _CALL = 54, 55, 56, 57
_DECORATE, _CONSTRUCT, _EXTRACT, _LABEL, _RETURN, _RETURN_VALUE = 71, 80, 81, 248, 253, 254
#: Which word names the function in a call, and in a matrix reduction and per-element op.
_CALLEE_WORD = {_CALL: 3, 5366: 5, 5369: 4}
_PRESERVE_CAPABILITY, _PRESERVE_MODE = 4466, 4461  # SignedZeroInfNanPreserve

Words: TypeAlias = Sequence[int]
#: A `Term`, a Python number, or a list of those for a vector.
Operand: TypeAlias = Any
Lanes: TypeAlias = list[Operand]


def _instruction(opcode: int, *operands: int) -> tuple[int, ...]:
    return (len(operands) + 1 << 16 | opcode, *operands)


class _Type(NamedTuple):
    id: int
    #: "void", "bool", "int", "long" or "float"; for a vector, that of its components.
    kind: str
    components: tuple[_Type, ...] = ()


class _Function:
    def __init__(self, words: Words) -> None:
        self.id, self.result_type = words[2], words[1]
        self.words = array("I")
        #: The opening instruction and the parameters.
        self.head = array("I")
        self.parameters: list[tuple[int, int]] = []
        self.decorations = array("I")
        self.callees: set[int] = set()


class _Module:
    """A committed shader, cut into the pieces that linking keeps, drops or changes."""

    def __init__(self, name: str) -> None:
        words = array("I", (Path(__file__).parent / "spirv" / f"{name}.spv").read_bytes())
        self.header = words[:5]
        self.preamble, self.annotations, self.declarations = array("I"), array("I"), array("I")
        self.types: dict[int, _Type] = {}
        self.functions: dict[int, _Function] = {}
        #: Where in `declarations` each specialization constant starts.
        self.settings: dict[str, list[int]] = {}
        self._by_spec_id: dict[int, list[int]] = {}
        self.names: dict[int, str] = {}
        self._decorations: dict[int, array[int]] = {}
        instructions = self._split(words)
        for opcode, words in instructions:
            if opcode == _FUNCTION:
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
        if opcode == _NAME:
            self.names[words[1]] = words[2:].tobytes().rstrip(b"\0").decode().partition("(")[0]
        elif opcode == _DECORATE:
            self._decorations.setdefault(words[1], array("I")).extend(words)
        elif opcode == _DECORATE + 1:
            self.annotations += words
        elif opcode == _EXECUTION_MODE_ID or (opcode <= _CAPABILITY and not self.declarations):
            self.preamble += words[:0] if opcode in _DEBUG else words
        elif opcode not in _DEBUG:
            if _SPEC_TRUE <= opcode <= _SPEC_CONSTANT and words[2] in self._decorations:
                # The workgroup size is a nameless twin, with the same SpecId.
                twins = self._by_spec_id.setdefault(self._decorations[words[2]][3], [])
                twins.append(len(self.declarations))
                self.settings[self.names.get(words[2], "")] = twins
            self.declarations += words
            self._read_type(opcode, words)

    def _read_type(self, opcode: int, words: Words) -> None:
        if opcode == _VECTOR:
            lane = self.types[words[2]]
            self.types[words[1]] = _Type(words[1], lane.kind, (lane,) * words[3])
        elif _VOID <= opcode <= _FLOAT:
            kind = "long" if opcode == _INT and words[2] == 64 else None
            kind = kind or ("void", "bool", "int", "float")[opcode - _VOID]
            self.types[words[1]] = _Type(words[1], kind)

    def _read_function(self, first: array[int], rest: Iterator[tuple[int, array[int]]]) -> None:
        function = self.functions[first[2]] = _Function(first)
        function.head += first
        function.words += first
        for opcode, words in rest:
            function.words += words
            if opcode == _FUNCTION_END:
                return
            if opcode == _PARAMETER:
                function.head += words
                function.parameters.append((words[2], words[1]))
            elif opcode in _CALLEE_WORD:
                function.callees.add(words[_CALLEE_WORD[opcode]])
            # After a type comes the result's id, whose decorations must go when the function does.
            if len(words) > 2 and words[2] in self._decorations and words[1] in self.types:
                function.decorations += self._decorations.pop(words[2])


_module = functools.cache(_Module)


class Term:
    """A scalar that a hook computes. Operators are those of indices, which are not negative."""

    __slots__ = ("id", "kind", "linker")

    def __init__(self, linker: Linker, id: int, kind: str) -> None:
        self.linker, self.id, self.kind = linker, id, kind

    def __add__(self, other: Operand) -> Operand:
        return self if other == 0 else self.linker.op("add", self, other)

    def __sub__(self, other: Operand) -> Operand:
        return self if other == 0 else self.linker.op("subtract", self, other)

    def __mul__(self, other: Operand) -> Operand:
        return self if other == 1 else 0 if other == 0 else self.linker.op("multiply", self, other)

    def __floordiv__(self, other: Operand) -> Operand:
        return self if other == 1 else self.linker.call("quotient", self, other)

    def __mod__(self, other: Operand) -> Operand:
        return 0 if other == 1 else self.linker.call("leftover", self, other)

    def __rsub__(self, other: int) -> Operand:
        return self.linker.op("subtract", other, self)

    def __rfloordiv__(self, other: int) -> Operand:
        return other and self.linker.call("quotient", other, self)

    def __rmod__(self, other: int) -> Operand:
        return other and self.linker.call("leftover", other, self)

    __radd__, __rmul__ = __add__, __mul__


class Linker:
    """Makes one shader from a committed module."""

    def __init__(self, module: str, **settings: int) -> None:
        self._module = _module(module)
        self._bound = self._module.header[3]
        self._declarations = self._module.declarations[:]
        self._constants: dict[tuple[int, bytes], int] = {}
        self._hooks: dict[int, tuple[array[int], set[int]]] = {}
        self._body, self._callees = array("I"), set[int]()
        self._results: dict[tuple[int, ...], Any] = {}
        for name, value in settings.items():
            for start in self._module.settings[name]:
                if self._declarations[start] & 0xFFFF == _SPEC_CONSTANT:
                    self._declarations[start + 3] = value
                else:
                    self._declarations[start] = 3 << 16 | (_SPEC_TRUE if value else _SPEC_FALSE)

    def define(self, name: str, write: Callable[..., Operand]) -> None:
        """Gives a hook the body that `write` traces. Its terms mean nothing to other hooks."""
        function, types = self._module.by_name[name], self._module.types
        self._body, self._callees, self._results = function.head[:], set(), {}
        self._body.extend(_instruction(_LABEL, self._new_id()))
        result = write(*[self._value(id, types[type]) for id, type in function.parameters])
        if types[function.result_type].kind == "void":
            self._body.extend(_instruction(_RETURN))
        else:
            returned = self._id(result, types[function.result_type])
            self._body.extend(_instruction(_RETURN_VALUE, returned))
        self._body.extend(_instruction(_FUNCTION_END))
        self._hooks[function.id] = self._body, self._callees

    def has(self, name: str) -> bool:
        return name in self._module.by_name

    def hook(self, write: Callable[..., Operand]) -> None:
        """`define` as a decorator."""
        self.define(write.__name__, write)

    def call(self, name: str, *operands: Operand) -> Operand:
        """Calls a library function, once however often the hook asks."""
        function, types = self._module.by_name[name], self._module.types
        pairs = zip(operands, function.parameters, strict=True)
        key = (function.id, *[self._id(operand, types[type]) for operand, (_, type) in pairs])
        if key not in self._results:
            self._callees.add(function.id)
            result = self._emit(_CALL, function.result_type, *key)
            self._results[key] = self._value(result, types[function.result_type])
        return self._results[key]

    def op(self, name: str, *operands: Operand) -> Operand:
        """Calls the overload for the operands' type. At least one must be a term."""
        kind = next(operand.kind for operand in operands if type(operand) is Term)
        return self.call(f"{name}_{kind}", *operands)

    def link(self, keep_nan: bool) -> bytes:
        """The shader, with only the functions that it uses."""
        module = self._module
        main = module.by_name["main"].id
        used, pending = {main}, [main]
        while pending:
            id = pending.pop()
            callees = self._hooks[id][1] if id in self._hooks else module.functions[id].callees
            pending += callees - used
            used |= callees
        words = module.header[:]
        words[3] = self._bound
        if keep_nan:
            words.extend(_instruction(_CAPABILITY, _PRESERVE_CAPABILITY))
        words += module.preamble
        if keep_nan:
            words.extend(_instruction(_EXECUTION_MODE, main, _PRESERVE_MODE, 32))
        words += module.annotations
        for id in sorted(used - self._hooks.keys()):
            words += module.functions[id].decorations
        words += self._declarations
        for id in sorted(used):
            words += self._hooks[id][0] if id in self._hooks else module.functions[id].words
        return words.tobytes()

    def _new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def _emit(self, opcode: int, type: int, *operands: int) -> int:
        id = self._new_id()
        self._body.extend(_instruction(opcode, type, id, *operands))
        return id

    def _value(self, id: int, type: _Type) -> Operand:
        if not type.components:
            return Term(self, id, type.kind)
        lanes = enumerate(type.components)
        return [Term(self, self._emit(_EXTRACT, lane.id, id, i), type.kind) for i, lane in lanes]

    def _id(self, operand: Operand, type: _Type) -> int:
        if isinstance(operand, Term):
            assert operand.kind == type.kind, f"expected {type.kind}, not {operand.kind}"
            return operand.id
        if type.components:
            lanes = [self._id(*pair) for pair in zip(operand, type.components, strict=True)]
            return self._emit(_CONSTRUCT, type.id, *lanes)
        if type.kind == "float":
            bits = np.float32(operand).tobytes()
        else:
            size = 8 if type.kind == "long" else 4
            if not -(1 << 8 * size - 1) <= operand < 1 << 8 * size:
                raise Error(f"Vulkan: {operand:,} is above the limit of a shader's indices")
            bits = (int(operand) % (1 << 8 * size)).to_bytes(size, "little")
        id = self._constants.get((type.id, bits))
        if id is None:
            id = self._constants[type.id, bits] = self._new_id()
            if type.kind == "bool":
                self._declarations.extend(_instruction(_TRUE if operand else _FALSE, type.id, id))
            else:
                literal = struct.unpack(f"<{len(bits) // 4}I", bits)
                self._declarations.extend(_instruction(_CONSTANT, type.id, id, *literal))
        return id
