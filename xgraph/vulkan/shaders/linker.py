"""Links a committed shader with hooks written at run time, so that fusion needs no compiler.

A hook is a stub function in a template. Its new body is straight-line calls to the functions of
glsl/library.h, which is all of SPIR-V that this module has to write.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from xgraph.errors import Error
from xgraph.ir.dims import Expression
from xgraph.vulkan.discovery import DeviceInfo
from xgraph.vulkan.shaders.modules import Op, Type, instruction, load_module

_FLOAT16_CAPABILITY = 9
#: The capability and the execution mode of each float control.
_KEEP_SUBNORMALS, _KEEP_NAN, _ROUND_TO_EVEN = (4464, 4459), (4466, 4461), (4467, 4462)

#: A `Term`, a Python number, or a list of those for a vector.
Operand: TypeAlias = Any
Lanes: TypeAlias = list[Operand]


class Term:
    """A scalar that a hook computes. Operators are those of indices, which are not negative."""

    __slots__ = ("id", "kind", "linker", "parts")

    def __init__(self, linker: Linker, id: int, kind: str) -> None:
        self.linker, self.id, self.kind = linker, id, kind
        #: The term and the whole number that it is the sum of, if it was made so.
        self.parts: tuple[Term, int] | None = None

    def __add__(self, other: Operand) -> Operand:
        if other == 0:
            return self
        total = self.linker.op("add", self, other)
        if type(other) is int:
            term, number = split_constant(self)
            total.parts = term, number + other
        return total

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


def split_constant(index: Operand) -> tuple[Operand, int]:
    """Two parts that add up to it, of which the second is known now."""
    return (index.parts or (index, 0)) if isinstance(index, Term) else (0, index)


class Linker:
    """Makes one shader from a committed module."""

    def __init__(self, module: str, info: DeviceInfo, settings: Mapping[str, int]) -> None:
        self._module, self._info = load_module(module), info
        self.rounds_float16 = info.rounds_float16
        self._bound = self._module.header[3]
        self._declarations = self._module.declarations[:]
        self._constants: dict[tuple[int, bytes], int] = {}
        self._hooks: dict[int, tuple[array[int], set[int]]] = {}
        self._body, self._callees = array("I"), set[int]()
        self._results: dict[tuple[int, ...], Any] = {}
        for name, value in settings.items():
            for start in self._module.settings[name]:
                if self._declarations[start] & 0xFFFF == Op.SPEC_CONSTANT:
                    self._declarations[start + 3] = value
                else:
                    self._declarations[start] = 3 << 16 | (Op.SPEC_TRUE if value else Op.SPEC_FALSE)

    def define(self, name: str, write: Callable[..., Operand]) -> None:
        """Gives a hook the body that `write` traces. Its terms mean nothing to other hooks."""
        function, types = self._module.by_name[name], self._module.types
        self._body, self._callees, self._results = function.head[:], set(), {}
        self._body.extend(instruction(Op.LABEL, self._new_id()))
        result = write(*[self._value(id, types[type]) for id, type in function.parameters])
        if types[function.result_type].kind == "void":
            self._body.extend(instruction(Op.RETURN))
        else:
            returned = self._id(result, types[function.result_type])
            self._body.extend(instruction(Op.RETURN_VALUE, returned))
        self._body.extend(instruction(Op.FUNCTION_END))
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
            result = self._emit(Op.CALL, function.result_type, *key)
            self._results[key] = self._value(result, types[function.result_type])
        return self._results[key]

    def lanewise(self, name: str, *operands: Sequence[Operand]) -> Lanes:
        """Calls a library function for each lane."""
        return [self.call(name, *lane) for lane in zip(*operands, strict=True)]

    def op(self, name: str, *operands: Operand) -> Operand:
        """Calls the overload for the operands' type. At least one must be a term."""
        kind = next(operand.kind for operand in operands if type(operand) is Term)
        return self.call(f"{name}_{kind}", *operands)

    def link(self, matrices: bool) -> bytes:
        """The shader, with only the functions that it uses. `matrices` hold float16 values."""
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
        halves = matrices or any(module.names[id].endswith("_natively") for id in used)
        words += self._preamble(main, halves)
        words += module.annotations
        for id in sorted(used - self._hooks.keys()):
            words += module.functions[id].decorations
        words += self._declarations
        for id in sorted(used):
            words += self._hooks[id][0] if id in self._hooks else module.functions[id].words
        return words.tobytes()

    def _preamble(self, main: int, halves: bool) -> array[int]:
        """The module's own, with the float controls that the device offers."""
        controls = [(_KEEP_NAN, 32)] + [(_ROUND_TO_EVEN, 32)] * self._info.rounds_float32
        if halves and self.rounds_float16:
            controls += [(control, 16) for control in (_KEEP_SUBNORMALS, _KEEP_NAN, _ROUND_TO_EVEN)]
        capabilities = self._module.capabilities | {capability for (capability, _), _ in controls}
        if not halves:
            capabilities -= {_FLOAT16_CAPABILITY}  # The device may lack it.
        words = array("I")
        for capability in sorted(capabilities):
            words.extend(instruction(Op.CAPABILITY, capability))
        words += self._module.preamble
        for (_, mode), bits in controls:
            words.extend(instruction(Op.EXECUTION_MODE, main, mode, bits))
        return words

    def _new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def _emit(self, opcode: int, type: int, *operands: int) -> int:
        id = self._new_id()
        self._body.extend(instruction(opcode, type, id, *operands))
        return id

    def _value(self, id: int, type: Type) -> Operand:
        if not type.components:
            return Term(self, id, type.kind)
        lanes = enumerate(type.components)
        return [Term(self, self._emit(Op.EXTRACT, lane.id, id, i), type.kind) for i, lane in lanes]

    def _id(self, operand: Operand, type: Type) -> int:
        if isinstance(operand, Term):
            assert operand.kind == type.kind, f"expected {type.kind}, not {operand.kind}"
            return operand.id
        assert not isinstance(operand, Expression)
        if type.components:
            lanes = [self._id(*pair) for pair in zip(operand, type.components, strict=True)]
            return self._emit(Op.CONSTRUCT, type.id, *lanes)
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
                self._declarations.extend(
                    instruction(Op.TRUE if operand else Op.FALSE, type.id, id)
                )
            else:
                literal = struct.unpack(f"<{len(bits) // 4}I", bits)
                self._declarations.extend(instruction(Op.CONSTANT, type.id, id, *literal))
        return id
