"""The task that calls a user's C function, as native/cpu/custom.h describes it."""

from __future__ import annotations

import struct

from xgraph.compiler.lower.primitives import Custom
from xgraph.compiler.records import RECORDS, Code, words
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task


def custom_tasks(target: Target, custom: Custom) -> list[Task]:
    launch, name = custom.launch, custom.op.name.encode()
    record = RECORDS["Custom"](
        function=target.custom_ops[::-1].index(custom.op),
        outputs=len(launch.outputs),
        integers=len(launch.integers),
        floats=len(launch.floats),
    )
    rest = struct.pack(f"{len(launch.floats)}d{len(name) // 8 * 8 + 8}s", *launch.floats, name)
    operands = tuple(x.restrided((x.size,), (1,)) for x in (*custom.writes(), *custom.reads()))
    parameters = Code.join([record, words(launch.integers), Code(rest)])
    # Nothing is known of the function's speed, so each operation counts as a cycle.
    shape, cycles = (launch.items, 1, 1), launch.flops
    label = custom.op.name
    return [Task("custom", shape, operands, parameters, cycles, can_fill_window=False, label=label)]
