"""Lanes to and from the 32-bit words that hold them in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xgraph.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, INT64, DType
from xgraph.vulkan.shaders.linker import Lanes, Linker, Operand

#: How the library's functions name the types of lanes.
KINDS = {FLOAT32: "float", INT32: "int", INT64: "long"}


def encode(linker: Linker, dtype: DType, lanes: Sequence[Operand]) -> Lanes:
    if dtype == FLOAT32:
        return linker.lanewise("encode_float32", lanes)
    if dtype in (FLOAT16, BFLOAT16):
        name = _conversion(linker, "encode", dtype)
        return [linker.call(name, *pair) for pair in _pairs(lanes)]
    if dtype == INT64:
        return [word for lane in lanes for word in linker.call("split_words", lane)]
    return pack_fields(linker, lanes, 8 * dtype.itemsize)


def decode(linker: Linker, dtype: DType, words: Sequence[Operand], count: int) -> Lanes:
    if dtype == FLOAT32:
        return linker.lanewise("decode_float32", words)
    if dtype in (FLOAT16, BFLOAT16):
        name = _conversion(linker, "decode", dtype)
        return [lane for word in words for lane in linker.call(name, word)][:count]
    if dtype == INT64:
        return [linker.call("join_words", *words[2 * i : 2 * i + 2]) for i in range(count)]
    bits, field = 8 * dtype.itemsize, "signed_field" if dtype == INT8 else "unsigned_field"
    if bits == 32:
        return list(words)
    return [linker.call(field, words[i * bits // 32], i * bits % 32, bits) for i in range(count)]


def rounded(linker: Linker, dtype: DType, lanes: Sequence[Operand]) -> Lanes:
    """Floats as they would be after a store as `dtype` and a load."""
    if dtype != FLOAT16 or not linker.rounds_float16:
        return linker.lanewise(f"round_{dtype}", lanes)
    pairs = [linker.call("round_float16_natively", *pair) for pair in _pairs(lanes)]
    return [lane for pair in pairs for lane in pair][: len(lanes)]


def _conversion(linker: Linker, direction: str, dtype: DType) -> str:
    return f"{direction}_{dtype}" + "_natively" * (dtype == FLOAT16 and linker.rounds_float16)


def _pairs(lanes: Sequence[Operand]) -> Iterator[tuple[Operand, Operand]]:
    return zip(lanes[::2], [*lanes[1::2], 0], strict=False)


def pack_fields(linker: Linker, fields: Sequence[Operand], bits: int) -> Lanes:
    words: Lanes = []
    for i, field in enumerate(fields):
        start = i * bits % 32
        words.append(linker.call("with_field", words.pop(), field, start, bits) if start else field)
    return words
