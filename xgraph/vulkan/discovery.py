"""Which Vulkan devices this machine has, and what each can do."""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Literal, TypeAlias

import attrs

from xgraph import _vulkan
from xgraph.errors import Error

Tier: TypeAlias = Literal["plain", "cooperative_matrix", "cooperative_matrix2"]
TIERS: tuple[Tier, ...] = ("plain", "cooperative_matrix", "cooperative_matrix2")

#: By VkPhysicalDeviceType.
_KINDS = ("other", "integrated", "discrete", "virtual", "cpu")
_AMD, _INTEL, _NVIDIA, _MESA = 0x1002, 0x8086, 0x10DE, 0x10005
#: The 32-bit registers of one lane, by vendor, since Vulkan does not say. Mobile GPUs have fewest.
_REGISTERS, _FEWEST_REGISTERS = {_AMD: 256, _INTEL: 128, _NVIDIA: 256, _MESA: 256}, 64
_PREFERENCE = ("discrete", "integrated", "virtual", "other", "cpu")


@attrs.frozen
class DeviceInfo:
    """What a device reports. Sizes are in bytes."""

    #: As in `device="vulkan:1"`. GPUs come before software devices.
    index: int
    name: str
    #: "discrete", "integrated", "virtual", "cpu" or "other".
    kind: str
    driver: str
    api_version: str
    memory_bytes: int
    #: The best way it has to multiply float16 matrices, capped by XGRAPH_VULKAN_TIER.
    tier: Tier
    integer_dot: bool
    #: A feature that xgraph needs and the device lacks; None if it can be used.
    missing: str | None
    #: Multiprocessors or compute units; 0 if it does not say.
    cores: int = attrs.field(repr=False)
    subgroup_size: int = attrs.field(repr=False)
    #: Whether the lanes of a subgroup can hold ballots and shuffle.
    subgroup_operations: bool = attrs.field(repr=False)
    max_groups: int = attrs.field(repr=False)
    max_threads: int = attrs.field(repr=False)
    max_shared_bytes: int = attrs.field(repr=False)
    max_buffer_bytes: int = attrs.field(repr=False)
    max_texture_extent: int = attrs.field(repr=False)
    timestamp_bits: int = attrs.field(repr=False)
    tick_seconds: float = attrs.field(repr=False)
    #: The 32-bit registers of one lane, and the same in a shader that pins `subgroup_size`.
    registers: int = attrs.field(repr=False)
    matrix_registers: int = attrs.field(repr=False)
    #: Whether its float32 arithmetic is told to round to nearest.
    rounds_float32: bool = attrs.field(repr=False)
    #: Whether its conversions to and from float16 can be made to follow IEEE 754.
    rounds_float16: bool = attrs.field(repr=False)
    matrix_shape: tuple[int, int, int] = attrs.field(repr=False)
    #: The terms of the product of int8 matrices that has as many results; 0 if it has none.
    matrix_int8_terms: int = attrs.field(repr=False)
    #: Whether its matrix units are so fast that three float16 products beat one in float32.
    splits_float32: bool = attrs.field(repr=False)
    #: Differs whenever compiled pipelines may.
    identity: str = attrs.field(repr=False)
    loader_index: int = attrs.field(repr=False)


def devices() -> list[DeviceInfo]:
    """Every device, best first. Raises `xg.Error` if Vulkan itself is missing."""
    cap = os.environ.get("XGRAPH_VULKAN_TIER") or TIERS[-1]
    if cap not in TIERS:
        raise Error(f"XGRAPH_VULKAN_TIER must be one of {', '.join(TIERS)}, not {cap!r:.40}")
    return list(_devices(TIERS.index(cap)))


@functools.cache
def _devices(highest_tier: int) -> list[DeviceInfo]:
    found = _vulkan.devices(os.environ.get("XGRAPH_VULKAN_VALIDATE") == "1")
    for position, raw in enumerate(found):
        version, identifiers = raw["api_version"], ("vendor_id", "device_id", "driver_version")
        registers = matrix_registers = _REGISTERS.get(raw["vendor_id"], _FEWEST_REGISTERS)
        if raw["vendor_id"] == _INTEL and raw["min_subgroup_size"]:
            # Its subgroups have the same registers at any size, so more lanes get fewer each.
            matrix_registers = registers * raw["min_subgroup_size"] // raw["subgroup_size"]
        raw.update(
            registers=registers,
            matrix_registers=matrix_registers,
            kind=_KINDS[raw["kind"]],
            api_version=f"{version >> 22 & 127}.{version >> 12 & 1023}.{version & 4095}",
            tier=TIERS[min(bool(raw["matrix_m"]) + raw["matrix_row_ops"], highest_tier)],
            integer_dot=bool(raw["integer_dot"]),
            # NVIDIA's always does, and being told makes its divisions exact and slow.
            rounds_float32=bool(raw["rounds_float32"]) and raw["vendor_id"] != _NVIDIA,
            rounds_float16=bool(raw["rounds_float16"]),
            matrix_shape=(raw["matrix_m"], raw["matrix_n"], raw["matrix_k"]),
            subgroup_operations=bool(raw["subgroup_operations"]),
            matrix_int8_terms=raw["matrix_int8_k"],
            # NVIDIA's GPUs for servers have 64, and the others 32 or 48.
            splits_float32=raw["subgroups_per_core"] >= 64 and bool(raw["rounds_float16"]),
            identity=repr([raw[key] for key in (*identifiers, "driver", "cache_uuid")]),
            loader_index=position,
        )
    found.sort(key=_rank)
    names = attrs.fields_dict(DeviceInfo).keys() - {"index"}
    return [DeviceInfo(i, **{name: raw[name] for name in names}) for i, raw in enumerate(found)]


def _rank(raw: dict[str, Any]) -> tuple[bool, bool, int]:
    """Even a GPU that cannot be used precedes software, so that nobody gets that by surprise."""
    return raw["kind"] == "cpu", raw["missing"] is not None, _PREFERENCE.index(raw["kind"])


def device_info(name: str) -> DeviceInfo:
    match = re.fullmatch(r"vulkan(?::([0-9]{1,9}))?", str(name))
    if not match:
        raise Error(f"the device must be 'vulkan' or like 'vulkan:1', not {name!r:.40}")
    index, found = int(match[1] or 0), devices()
    if not found:
        raise Error("Vulkan: no device was found; install a driver, or use device='cpu'")
    if index >= len(found):
        listed = ", ".join(f"vulkan:{info.index} ({info.name})" for info in found)
        raise Error(f"Vulkan: there is no device {index}; this machine has {listed}")
    chosen = found[index]
    if chosen.missing:
        usable = [f"'vulkan:{info.index}' ({info.name})" for info in found if not info.missing]
        others = " or ".join(["'cpu'", *usable])
        raise Error(f"Vulkan: {chosen.name} lacks {chosen.missing}; use device={others}")
    return chosen
