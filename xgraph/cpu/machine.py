"""The instruction sets and dots that this processor offers."""

from __future__ import annotations

import functools
import math
import os
from typing import NamedTuple

from xgraph import _native, system
from xgraph.errors import Error
from xgraph.ir.dtypes import INT8, DType
from xgraph.ir.quant import Quant

#: Each architecture's instruction sets, slowest first.
_ISAS_BY_ARCHITECTURE = {
    "x86_64": ("generic", "avx2", "avxvnni", "avx512", "amx"),
    "aarch64": ("generic", "neon"),
}


class Dot(NamedTuple):
    """A multiply-accumulate step of the matrix kernel."""

    #: Its id in native/cpu/records.h, which is the same on every machine.
    number: int
    dtype: str
    #: "plain", "pairs", "blocks" or "matrix", as native/cpu/isa.h explains.
    form: str
    lanes: int
    #: The largest register tile.
    vectors: int
    rows: int
    #: The taps in a step of depthwise convolution.
    taps: int
    signed_input: bool

    def shift_for(self, dtype: DType) -> int:
        """What flipping their sign bits adds to input bytes, if they need that."""
        return 128 * ((dtype == INT8) - self.signed_input)

    @property
    def products_per_cycle(self) -> int:
        depth = {"float32": 1, "bfloat16": 2, "int8": 4}[self.dtype]
        return self.lanes * depth * (4 if self.form == "matrix" else 2)


class Isa(NamedTuple):
    number: int
    name: str
    lanes: int
    ops: dict[str, int]
    dots: tuple[Dot, ...]
    #: Whether float additions have units of their own, and registers enough to keep those busy too.
    has_idle_adders: bool

    def dot(self, dtype: str, *forms: str, signed: bool = True) -> Dot:
        """The dot in the first of these forms that there is one for, or else the plain one.

        Of two in one form, the later is the faster.
        """
        dots = sorted(self.dots, key=lambda dot: dot.signed_input == signed)
        by_form = {dot.form: dot for dot in dots if dot.dtype == dtype}
        return next(by_form[form] for form in (*forms, "plain") if form in by_form)

    def has_form(self, dtype: str, form: str) -> bool:
        return self.dot(dtype, form).form == form

    @property
    def has_few_registers(self) -> bool:
        """Whether it has 16 vector registers, not 32. A float32 tile has a vector for each 8."""
        return self.dot("float32").vectors <= 2

    @property
    def dtypes(self) -> set[str]:
        return {dot.dtype for dot in self.dots}


class Settings(NamedTuple):
    """The choices that a program depends on. `Target` describes them."""

    isa: Isa
    threads: int
    bfloat16: bool
    optimize: bool
    one_shape: bool = False


@functools.cache
def isas() -> dict[str, Isa]:
    return {
        name: Isa(
            number,
            name,
            lanes,
            {op: code for code, op in enumerate(ops.split())},
            tuple(map(Dot._make, dots)),
            has_idle_adders,
        )
        for number, name, lanes, ops, dots, has_idle_adders in _native.isas()
    }


def available_isas() -> list[str]:
    """The instruction sets that this machine can run, slowest first."""
    known = _ISAS_BY_ARCHITECTURE.get(system.architecture(), isas())
    return [name for name in known if name in isas()]


def choose_isa(cap: str | None = None) -> Isa:
    """The fastest instruction set that is not above `cap`, or else XGRAPH_ISA."""
    cap = str(cap or os.environ.get("XGRAPH_ISA", "")).strip().lower()
    architecture = system.architecture()
    known = _ISAS_BY_ARCHITECTURE.get(architecture, available_isas())
    if cap and cap not in known:
        raise Error(
            f"on {architecture}, the instruction set must be one of {', '.join(known)}, "
            f"not {cap!r:.40}"
        )
    allowed = known[: known.index(cap) + 1] if cap else known
    return isas()[[name for name in allowed if name in isas()][-1]]


#: The terms that the kernels take at a time.
_OCTET = 8


def block_size(depth: int, quant: Quant | None, input_block: int = 0) -> int:
    """The terms in each block of weights [out, depth], or 0 if the kernels cannot take them.

    An input that is quantized in blocks of its own decides their size.
    """
    shared = math.gcd(quant.block, depth) if quant and quant.block else depth
    sizes = [input_block] if input_block else range(_native.MAX_BLOCK, 0, -_OCTET)
    fits = (n for n in sizes if shared % n == 0 == n % _OCTET and n <= _native.MAX_BLOCK)
    return next(fits, 0) if depth else 0
