"""`Target`: what the code that makes tasks needs to know."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from xgraph import _native
from xgraph.compiler.lower.primitives import Primitive
from xgraph.cpu.machine import Isa
from xgraph.cpu.task import Task
from xgraph.ir.dtypes import Array
from xgraph.runtime.weights import Weights


@attrs.frozen
class Target:
    isa: Isa
    threads: int
    #: Whether products may round their operands to bfloat16.
    bfloat16: bool
    weights: Weights
    workspace: _native.Workspace
    #: Runs these at once. Their output buffers are the arrays.
    execute: Callable[[Target, list[Primitive | Task], list[Array]], None]
    #: Whether the graph's shapes are fixed, so that they may decide how weights are packed.
    one_shape: bool = False
