"""`Target`: what the code that makes tasks needs to know."""

from __future__ import annotations

import attrs

from xgraph import _native
from xgraph.cpu.machine import Isa
from xgraph.custom.op import CustomOp
from xgraph.runtime.weights import Weights


@attrs.frozen
class Target:
    """A session's `Settings`, and the memory that its programs share."""

    isa: Isa
    threads: int
    #: Whether products may round their operands to bfloat16.
    bfloat16: bool
    optimize: bool
    #: Whether the graph's shapes are fixed, so that they may decide how weights are packed.
    one_shape: bool
    weights: Weights
    #: None for a target that is only planned for, whose kernels this machine may lack.
    workspace: _native.Workspace | None
    #: Their functions are the last constants of every program.
    custom_ops: tuple[CustomOp, ...]
    #: Each thread's share.
    l2_size: int
    #: Whether some threads run on much slower cores than others.
    has_uneven_cores: bool = False
