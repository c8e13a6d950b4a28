"""Tasks for Fourier transforms."""

from __future__ import annotations

import functools
import math

import numpy as np

from xgraph import _native
from xgraph.compiler.lower.fourier import roots_of_unity
from xgraph.compiler.lower.primitives import Fourier
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import Code
from xgraph.cpu import costs
from xgraph.cpu.kernels.selections import row_task, work_room
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32


def takes_length(length: Dim) -> bool:
    """Whether the kernel can transform signals of this length, and beats a product."""
    if not isinstance(length, int) or length < costs.FEWEST_FOURIER_SAMPLES:
        return False
    return pow(2 * 3 * 5 * 7 * 11 * 13, length.bit_length(), length) == 0


@functools.lru_cache(16)
def _roots(length: int) -> View:
    return View.constant(roots_of_unity(2, length, length)[1].astype(np.complex64).view(np.float32))


def fourier_tasks(target: Target, fourier: Fourier) -> list[Task]:
    x, length = fourier.x, fourier.length
    numbers = (length if length % 2 else length // 2) + 1
    work = work_room(x.shape[:1], 4 * (numbers + _native.FOURIER_SLACK), FLOAT32)
    cycles = x.size * (math.log2(length) * costs.FOURIER_LEVEL_VECTOR / target.isa.lanes)
    roots = _roots(length).broadcast((1, 2 * length))
    return [row_task("fourier", [fourier.output, x, roots, work], Code(), cycles)]
