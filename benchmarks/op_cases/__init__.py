"""Every op alone, at a small and a large size, with odd channel counts."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.case import Case
from benchmarks.op_cases import elementwise, images, selections, signals, tensors


def all_cases() -> Iterator[Case]:
    for family in (elementwise, tensors, images, selections, signals):
        for size, dims in family.SIZES.items():
            for case in family.cases(*dims):
                yield replace(case, name=f"{case.name} {size}")
