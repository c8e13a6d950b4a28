"""Running sums."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from xgraph.lower.view import View
from xgraph.vulkan.kernel import Dispatch, Kernel, Place, Target
from xgraph.vulkan.kernels.elementwise import KINDS, each_item
from xgraph.vulkan.spirv import Lanes, Operand

_RUN = 8


def running_sum(target: Target, x: View, output: View) -> Iterator[Dispatch]:
    """Each thread sums a short run, starting from the running sum of the totals of those before."""
    outer, length, inner = x.shape
    lanes = 4 if inner > 1 else 1
    shape = outer, -(-length // _RUN), -(-inner // lanes)
    totals, carried = (View.temporary(x.dtype, (*shape[:2], inner)) for _ in range(2))

    def place(kernel: Kernel, view: View, item: Operand, step: int, shift: int) -> Place:
        first, part, chunk = kernel.split(item, shape)
        at = part * step + shift
        inside = kernel.below(at, view.shape[1], step if shift >= 0 else 0)
        return Place([(first, 1), (at, 1), (chunk * lanes, 1)], lanes, inside)

    def whole_run(kernel: Kernel, item: Operand) -> Place:
        """Where the run lies side by side."""
        first, part, _ = kernel.split(item, shape)
        return Place([(first, 1), (part * _RUN, 2)], _RUN)

    def sums(kernel: Kernel, item: Operand, start: Lanes) -> list[Lanes]:
        def add(x: Lanes, y: Lanes) -> Lanes:
            return [
                kernel.call(f"add_{KINDS[output.dtype]}", *two) for two in zip(x, y, strict=True)
            ]

        if inner == 1:
            terms = [[lane] for lane in kernel.read(x, whole_run(kernel, item))]
        else:
            terms = [kernel.read(x, place(kernel, x, item, _RUN, i)) for i in range(_RUN)]
        return list(itertools.accumulate(terms, add, initial=start))[1:]

    def store_total(kernel: Kernel, item: Operand) -> None:
        kernel.write(totals, place(kernel, totals, item, 1, 0), sums(kernel, item, [0] * lanes)[-1])

    def store_run(kernel: Kernel, item: Operand) -> None:
        results = sums(kernel, item, kernel.read(carried, place(kernel, carried, item, 1, -1)))
        if inner == 1:
            kernel.write(output, whole_run(kernel, item), [result[0] for result in results])
        else:
            for i, result in enumerate(results):
                kernel.write(output, place(kernel, output, item, _RUN, i), result)

    if shape[1] > 1:
        yield each_item(target, "cumsum", math.prod(shape), store_total)
        yield from running_sum(target, totals, carried)
    yield each_item(target, "cumsum", math.prod(shape), store_run)
