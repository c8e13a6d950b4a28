"""The machines that golden plans are for. They are descriptions, so no plan needs one."""

from __future__ import annotations

from xgraph.cpu.machine import Dot
from xgraph.vulkan.discovery import DeviceInfo


def _basic_dots(lanes: int) -> tuple[Dot, ...]:
    return (
        Dot(0, "float32", "plain", lanes, 2, 6, 1, True),
        Dot(1, "float32", "blocks", lanes, 2, 4, 0, True),
        Dot(3, "int8", "plain", lanes, 2, 4, 4, False),
        Dot(4, "int8", "blocks", lanes, 2, 4, 0, True),
    )


#: Each processor's dots, as the native library lists them there. AVX-512 has VNNI and bfloat16.
DOTS = {
    "generic": _basic_dots(4),
    "avx2": _basic_dots(8),
    "avx512": (
        Dot(0, "float32", "plain", 16, 4, 6, 1, True),
        Dot(1, "float32", "blocks", 16, 4, 5, 0, True),
        Dot(2, "float32", "pairs", 16, 4, 6, 0, True),
        Dot(5, "int8", "plain", 16, 4, 6, 4, False),
        Dot(6, "int8", "blocks", 16, 4, 6, 0, True),
        Dot(7, "int8", "pairs", 16, 4, 6, 0, False),
        Dot(10, "bfloat16", "plain", 16, 4, 6, 0, True),
        Dot(11, "bfloat16", "pairs", 16, 4, 6, 0, True),
    ),
}
L2_SIZE = 1 << 20

#: A desktop GPU without matrix units.
GPU = DeviceInfo(
    index=0,
    name="a plain GPU",
    kind="discrete",
    driver="",
    api_version="1.3.0",
    memory_bytes=16 << 30,
    tier="plain",
    integer_dot=True,
    missing=None,
    cores=32,
    subgroup_size=32,
    subgroup_operations=True,
    max_groups=65535,
    max_threads=1024,
    max_shared_bytes=32 << 10,
    max_buffer_bytes=2 << 30,
    max_texture_extent=2048,
    timestamp_bits=64,
    tick_seconds=1e-9,
    registers=256,
    matrix_registers=256,
    rounds_float32=True,
    rounds_float16=True,
    matrix_shape=(0, 0, 0),
    matrix_int8_terms=0,
    splits_float32=False,
    identity="",
    loader_index=0,
)

NAMES = *DOTS, "vulkan"
