"""Copies between device addresses, as dispatches that are recorded beside a plan's own."""

from __future__ import annotations

from collections.abc import Sequence

from xgraph.compiler.lower.view import Buffer, View
from xgraph.ir.dtypes import INT32, Array
from xgraph.vulkan import commands
from xgraph.vulkan.device import aligned
from xgraph.vulkan.dispatch import Dispatch, Target
from xgraph.vulkan.kernels.elementwise import copy
from xgraph.vulkan.pipelines import Pipelines


def transfer(target: Target, size: int) -> Dispatch:
    """Copies whole 16-byte chunks. All sizes share a shader or two."""
    ends = [View.temporary(INT32, (aligned(size) // 4,)) for _ in range(2)]
    return copy(Target(target.info, pushed_sizes=1), *ends)


def encode_transfers(pipelines: Pipelines, moves: Sequence[tuple[Dispatch, int, int]]) -> Array:
    """One level of commands, from (a `transfer`, the address to write, the address to read)."""
    addresses: dict[Buffer, int] = {}
    for dispatch, *ends in moves:
        addresses.update(zip((*dispatch.writes, *dispatch.reads), ends, strict=True))
    return commands.encode([[move[0] for move in moves]], pipelines, addresses.__getitem__)
