"""`Kernel`: one dispatch in the making, whose hooks read and write strided views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xgraph.compiler.guards import example, typical
from xgraph.compiler.lower.view import Buffer, Entries, View, coalesce
from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape, Symbolic
from xgraph.ir.dtypes import FLOAT32, INT32, DType
from xgraph.vulkan.dispatch import PUSH_WORDS, Dispatch, Shader, Target
from xgraph.vulkan.shaders.linker import Lanes, Linker, Operand, Term, split_constant
from xgraph.vulkan.shaders.modules import Type
from xgraph.vulkan.shaders.words import decode, encode

#: Indices are int32, with room for a tile that hangs over the edge.
_MAX_ELEMENTS = (1 << 31) - (1 << 16)
#: Constants of up to this many elements are added to an address last.
_NEAR = 1 << 24
#: What glsl/extremes.h adds to a template's shared memory, with padding.
EXTREMES_BYTES = 16
#: Every workgroup of the reader merges all extremes, so with more a pass of its own is cheaper.
_MOST_EXTREMES = 2048


class Place(NamedTuple):
    """`lanes` neighbouring elements of a view.

    Each coordinate is a row-major index into a run of axes, with the number of those axes. Lanes
    advance the last one, which starts at a multiple of their count; those past its end are absent.
    """

    coordinates: Sequence[tuple[Operand, int]]
    lanes: int = 1
    #: False if the first lane is out of range, which the coordinates alone are never checked for.
    valid: Operand = True


class Kernel(Linker):
    def __init__(self, target: Target, module: str, threads: int, **settings: int) -> None:
        super().__init__(module, target.info, {"THREADS": threads, **settings})
        self.target = target
        #: The first push word of each argument.
        self._words: dict[Buffer | Dim, int] = {}
        self._used_words = self._pushed_count = 0
        #: The position in `_table` of each dynamic size that found no room among the words.
        self._spilled: dict[Dim, int] = {}
        self._table = Buffer("table", 0)
        self._reads: set[Buffer] = set()
        self._writes: set[Buffer] = set()
        self._noted = False

    def dispatch(
        self, name: str, groups: Dim, arithmetic: str = "float32", matrices: bool = False
    ) -> Dispatch:
        """`matrices` tells that it uses the matrix units, as float16 always does."""
        if groups > self.target.info.max_groups**2:
            count = example(groups)
            raise Error(f"Vulkan: {name} needs {count:,} workgroups, more than the device allows")
        extremes = self._report_extremes(groups)
        self._table.size = len(self._spilled) * INT32.itemsize
        self._table.entries = tuple(Entries(size, 1, INT32) for size in self._spilled)
        matrices |= arithmetic == "float16"
        shader = Shader(self.link(matrices), whole_subgroups=matrices)
        arguments = list(self._words)
        return Dispatch(
            name, arithmetic, shader, groups, arguments, self._reads, self._writes, extremes
        )

    def _report_extremes(self, groups: Dim) -> View | None:
        # Its pointer, and perhaps that of the table.
        has_room = self._used_words + 4 <= PUSH_WORDS
        if not self._noted or not has_room or typical(groups) > _MOST_EXTREMES:
            return None
        extremes = View.temporary(FLOAT32, (groups, 2))

        @self.hook
        def store_extremes(group: Operand, ends: Lanes) -> None:
            self.write(extremes, Place([(group * 2, 2)], 2, self.below(group, groups)), ends)

        self.define("reports_extremes", lambda: True)
        return extremes

    def size(self, value: Dim) -> Operand:
        """A count, a stride or an offset."""
        check_size(value)
        return self._number(value)

    def number(self, value: float) -> Operand:
        """A float32 constant."""
        if value == 0:
            return self.call("unforeseen", value)
        return self.parameter(float(value)) if self.target.shares_shaders else value

    def parameter(self, value: float) -> Operand:
        """A scale or a zero point. It is pushed, so that layers otherwise alike share a shader."""
        if isinstance(value, int):
            return self._pushed(value)
        return self.call("decode_float32", self._pushed(int(np.float32(value).view(np.int32))))

    def _number(self, value: Dim) -> Operand:
        is_literal = not isinstance(value, Symbolic) and not self.target.shares_shaders
        return value if is_literal else self._pushed(value)

    def _pushed(self, value: Dim) -> Operand:
        is_fixed = not isinstance(value, Symbolic)
        if is_fixed and value in (0, 1):
            return value
        has_room = self._pushed_count < self.target.most_pushed and self._used_words < PUSH_WORDS
        if has_room and value not in self._words:
            self._words[value] = self._used_words
            self._used_words, self._pushed_count = self._used_words + 1, self._pushed_count + 1
        if value in self._words:
            return self.call("argument", self._words[value])
        if is_fixed:
            return value
        position = self._spilled.setdefault(value, len(self._spilled))
        address = self.call("advance", self.pointer(self._table), position, INT32.itemsize)
        return self.call("load4", address, True)

    def _id(self, operand: Operand, type: Type) -> int:
        return super()._id(self.size(operand) if isinstance(operand, Symbolic) else operand, type)

    def pointer(self, buffer: Buffer, writes: bool = False) -> Operand:
        (self._writes if writes else self._reads).add(buffer)
        if buffer not in self._words:
            if self._used_words + 2 > PUSH_WORDS:
                raise OutOfWords
            self._words[buffer] = self._used_words
            self._used_words += 2
        first = self._words[buffer]
        return self.call("join_words", *[self.call("argument", first + i) for i in range(2)])

    def below(self, index: Operand, limit: Dim, multiple: Dim = 0) -> Operand:
        """Whether 0 <= index < limit. The index stays under `limit` rounded up to `multiple`."""
        if isinstance(index, int) and isinstance(limit, int):
            return 0 <= index < limit
        if multiple and limit % multiple == 0 and not self.target.shares_shaders:
            return True
        return self.call("below", index, self.size(limit))

    def all(self, *conditions: Operand) -> Operand:
        result = True
        for condition in conditions:
            if result is True or condition is False:
                result = condition
            elif result is not False and condition is not True:
                result = self.call("both", result, condition)
        return result

    def select(self, condition: Operand, chosen: Operand, other: Operand) -> Operand:
        if isinstance(condition, bool):
            return chosen if condition else other
        kinds = [x.kind for x in (chosen, other) if isinstance(x, Term)]
        kind = kinds[0] if kinds else "float" if isinstance(chosen + other, float) else "int"
        return self.call(f"select_{kind}", condition, chosen, other)

    def split(self, index: Operand, sizes: Shape) -> Lanes:
        """A row-major index as one coordinate for each size."""
        parts: Lanes = []
        for axis in range(len(sizes) - 1, -1, -1):
            if math.prod(sizes[:axis]) == 1:
                return [0] * axis + [index, *parts[::-1]]
            size = self.size(sizes[axis] or 1)
            parts.append(index % size)
            index = index // size
        return parts

    def offset(self, view: View, coordinates: Sequence[tuple[Operand, int]]) -> Operand:
        total, known, axis = self.size(view.offset), 0, 0
        for index, count in coordinates:
            run = _run(view, axis, count)
            for part, stride in zip(self.split(index, run.shape), run.strides, strict=True):
                step, (varying, number) = self.size(stride), split_constant(part)
                if type(step) is int and 0 < number * step < _NEAR:
                    part, known = varying, known + number * step
                total = total + part * step
            axis += count
        return total + known

    def address(self, view: View, offset: Operand, writes: bool = False) -> Operand:
        """Accesses that lie a fixed way apart share an address, and each adds its own constant."""
        check_size(view.buffer.size // view.dtype.itemsize)
        address, (varying, known) = self.pointer(view.buffer, writes), split_constant(offset)
        for step in filter(None, (varying, known) if known > 0 else (offset,)):
            address = self.call("advance", address, step, view.dtype.itemsize)
        return address

    def read(self, view: View, place: Place, shift: Operand = 0, fill: Operand = 0) -> Lanes:
        """Each lane as a float, int or long. `shift` adds to the offset.

        An invalid place gives `fill`, and a lane that is absent gives 0.
        """
        if fill != 0:
            return [self.select(place.valid, lane, fill) for lane in self.read(view, place, shift)]
        view = self.target.stored(view)
        present = self._present(view, place)
        if is_vector(view, place):
            words = self._load(view, self.offset(view, place.coordinates) + shift, place)
            lanes = decode(self, view.dtype, words, place.lanes)
        elif _last_run(view, place).strides[-1:] in ((), (0,)) and _stays_in_row(view, place):
            lanes = self._read_one(view, place.coordinates, place.valid, shift) * place.lanes
        else:
            return [
                self._read_one(view, _lane(place, i), self.all(place.valid, present[i]), shift)[0]
                for i in range(place.lanes)
            ]
        return [self.select(inside, lane, 0) for inside, lane in zip(present, lanes, strict=True)]

    def read_words(self, view: View, place: Place, dtype: DType) -> Lanes:
        """The lanes as `dtype`, packed into 32-bit words."""
        stored = self.target.stored(view)
        whole = _last_run(stored, place).size % place.lanes == 0
        if stored.dtype == dtype and whole and is_vector(stored, place):
            return self._load(stored, self.offset(stored, place.coordinates), place)
        return encode(self, dtype, self.read(view, place))

    def write(self, view: View, place: Place, lanes: Sequence[Operand]) -> None:
        """Stores the lanes that are present, narrowed to the view's dtype."""
        self.target.writers.get(view.buffer, Kernel.store)(self, view, place, lanes)

    def runs(
        self, view: View, place: Place, lanes: Sequence[Operand]
    ) -> list[tuple[Operand, Operand, Lanes]]:
        """The offset of each aligned run of the lanes, whether it is present, and its lanes."""
        present = self._present(view, place)
        if is_vector(view, place) and present[-1] is True:
            return [(self.offset(view, place.coordinates), place.valid, list(lanes))]
        return [
            (self.offset(view, _lane(place, i)), self.all(place.valid, present[i]), [lane])
            for i, lane in enumerate(lanes)
        ]

    def store(self, view: View, place: Place, lanes: Sequence[Operand]) -> None:
        """`write`, whatever `Target.writers` says."""
        view = self.target.stored(view)
        present, singly = self._present(view, place), place.valid
        if view.buffer in self.target.watched and view.dtype == FLOAT32 and self.has("note"):
            self._noted = True
            for inside, lane in zip(present, lanes, strict=False):
                self.call("note", self.all(place.valid, inside), lane)
        if is_vector(view, place):
            offset, whole = self.offset(view, place.coordinates), self.all(singly, present[-1])
            self._store(view, offset, whole, lanes)
            if present[-1] is True:
                return
            singly = self.all(singly, self.call("fails", present[-1]))
            lanes = lanes[:-1]
        for i, lane in enumerate(lanes):
            offset = self.offset(view, _lane(place, i))
            self._store(view, offset, self.all(singly, present[i]), [lane])

    def _present(self, view: View, place: Place) -> Lanes:
        size, start = _last_run(view, place).size, place.coordinates[-1][0]
        left = size % place.lanes
        sure = (
            (left or place.lanes)
            if isinstance(left, int)
            else dims.common_divisor(size, place.lanes)
        )
        return [i < sure or self.below(start + i, size) for i in range(place.lanes)]

    def _read_one(
        self, view: View, at: Sequence[tuple[Operand, int]], valid: Operand, shift: Operand
    ) -> Lanes:
        words = self._load(view, self.offset(view, at) + shift, Place(at, 1, valid))
        return decode(self, view.dtype, words, 1)

    def _load(self, view: View, offset: Operand, place: Place) -> Lanes:
        size = place.lanes * view.dtype.itemsize
        if place.valid is False or not view.size:
            return [0] * dims.ceil_divide(size, 4)
        words: Lanes = []
        for start in range(0, size, 16):
            address = self.address(view, offset + start // view.dtype.itemsize)
            loaded = self.call(f"load{min(size, 16)}", address, place.valid)
            words += loaded if size > 4 else [loaded]
        return words

    def _store(self, view: View, offset: Operand, valid: Operand, lanes: Sequence[Operand]) -> None:
        size, words = len(lanes) * view.dtype.itemsize, encode(self, view.dtype, lanes)
        for start in range(0, size if valid is not False else 0, 16):
            address = self.address(view, offset + start // view.dtype.itemsize, writes=True)
            chunk = words[start // 4 : start // 4 + 4] if size > 4 else words[0]
            self.call(f"store{min(size, 16)}", address, valid, chunk)


class OutOfWords(Exception):
    """Pushed sizes left no room for a pointer."""


def check_size(elements: Dim) -> None:
    if elements > _MAX_ELEMENTS or not (
        dims.never_negative(elements) or elements >= -_MAX_ELEMENTS
    ):
        raise Error(f"Vulkan: a tensor is above the limit of {_MAX_ELEMENTS:,} elements")


def _run(view: View, axis: int, count: int) -> View:
    part = slice(axis, axis + count)
    run = view.restrided(view.shape[part], view.strides[part])
    return coalesce([run])[0] if count > 1 else run


def _last_run(view: View, place: Place) -> View:
    count = place.coordinates[-1][1]
    return _run(view, len(view.shape) - count, count)


def _lane(place: Place, lane: int) -> list[tuple[Operand, int]]:
    *outer, (start, count) = place.coordinates
    return [*outer, (start + lane, count)]


def _stays_in_row(view: View, place: Place) -> bool:
    shape = _last_run(view, place).shape
    return len(shape) <= 1 or shape[-1] % place.lanes == 0


def is_vector(view: View, place: Place) -> bool:
    """Whether the lanes are one aligned run of memory."""
    run, outer = _last_run(view, place), len(view.shape) - place.coordinates[-1][1]
    if place.lanes == 1 or run.strides[-1:] != (1,) or not _stays_in_row(view, place):
        return False
    steps = [
        stride
        for size, stride in zip(view.shape[:outer], view.strides, strict=False)
        if size not in (0, 1)
    ]
    unit = min(place.lanes, 16 // view.dtype.itemsize)
    return all(step % unit == 0 for step in (view.offset, *steps, *run.strides[:-1]))
