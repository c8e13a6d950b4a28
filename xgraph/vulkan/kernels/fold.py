"""Dispatches of reduce.glsl, which folds a run of terms into each result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import attrs

from xgraph.compiler.guards import typical
from xgraph.compiler.lower.view import View
from xgraph.ir import dims
from xgraph.ir.dims import Dim, ceil_divide
from xgraph.ir.dtypes import FLOAT32, DType, integer_range
from xgraph.vulkan.dispatch import Dispatch, Target, power_of_two
from xgraph.vulkan.shaders.kernel import Kernel, Place
from xgraph.vulkan.shaders.linker import Lanes, Operand
from xgraph.vulkan.shaders.words import KINDS

COMBINE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
COMBINE |= {"nanmax": "fmax", "nanmin": "fmin"}
#: A thread with more terms than this leaves some to other workgroups, if the device has room.
_LONG_RUN = 32
#: The most floats that a thread adds one after another, since each addition rounds.
LONGEST_CHAIN = 128


def identity_of(kind: str, dtype: DType) -> float:
    low, high = (-math.inf, math.inf) if dtype == FLOAT32 else integer_range(dtype)
    return (
        math.nan if kind.startswith("nan") else {"sum": 0, "prod": 1, "max": low, "min": high}[kind]
    )


@attrs.frozen
class Fold:
    """For each of `items`, combines `terms` values of four lanes."""

    name: str
    kind: str
    dtype: DType
    items: Dim
    terms: Dim
    #: (kernel, total, item, term) -> the new total.
    accumulate: Callable[[Kernel, Lanes, Operand, Operand], Lanes]
    #: (kernel, item, total).
    finish: Callable[[Kernel, Operand, Lanes], None]
    #: Whether neighbouring terms lie side by side in memory, and not neighbouring items.
    along_terms: bool = False

    def combine(self, kernel: Kernel, x: Lanes, y: Lanes) -> Lanes:
        return kernel.lanewise(f"{COMBINE[self.kind]}_{KINDS[self.dtype]}", x, y)

    @property
    def identity(self) -> float:
        return identity_of(self.kind, self.dtype)

    def of_partials(self, partials: View) -> Fold:
        """The fold that finishes from partial results [terms, items * 4]."""

        def accumulate(kernel: Kernel, total: Lanes, item: Operand, term: Operand) -> Lanes:
            lanes = kernel.read(partials, Place([(term, 1), (item * 4, 1)], 4))
            return self.combine(kernel, total, lanes)

        terms = partials.shape[0]
        return Fold(self.kind, self.kind, self.dtype, self.items, terms, accumulate, self.finish)


def fold(target: Target, job: Fold) -> Iterator[Dispatch]:
    """Adds threads to each item until the device is full, first in a workgroup and then across."""
    items, terms = typical(job.items), typical(job.terms)
    room = max(target.cores * 1024 // items, 1)
    useful = power_of_two(terms // (2 if job.along_terms else 4)) if terms > 9 else 1
    if job.along_terms:
        sharers = min(useful, max(power_of_two(room), 32), target.threads(256))
        threads = target.threads(max(sharers, 128))
    else:
        # A few neighbouring items fill a memory sector.
        side_by_side = min(power_of_two(items), 2 if room > 256 else 8)
        sharers = min(useful, power_of_two(room), target.threads(512) // side_by_side)
        threads = target.threads(max(sharers * side_by_side, 128))
    run = ceil_divide(terms, sharers)
    parts = max(min(room // sharers, run // 8), run // 4096) if run > _LONG_RUN else 1
    if parts <= 1:
        yield _dispatch(target, job, threads, sharers)
        return

    share = ceil_divide(job.terms, parts)
    # With a dynamic count of terms, the last parts may be empty.
    count = ceil_divide(job.terms, share) if isinstance(share, int) else parts
    partials = View.temporary(job.dtype, (count, job.items * 4))

    def accumulate(kernel: Kernel, total: Lanes, index: Operand, term: Operand) -> Lanes:
        part, item = kernel.split(index, (partials.shape[0], job.items))
        term = part * kernel.size(share) + term
        inside = kernel.below(term, job.terms, share)
        added = job.accumulate(kernel, total, item, kernel.select(inside, term, 0))
        return [kernel.select(inside, *pair) for pair in zip(added, total, strict=True)]

    def finish(kernel: Kernel, index: Operand, total: Lanes) -> None:
        kernel.write(partials, Place([(index * 4, 2)], 4), total)

    first = attrs.evolve(
        job, items=partials.size // 4, terms=share, accumulate=accumulate, finish=finish
    )
    yield _dispatch(target, first, threads, sharers)
    yield from fold(target, job.of_partials(partials))


def fold_at_once(target: Target, job: Fold) -> Dispatch:
    """In one dispatch, for terms that lie side by side."""
    return _dispatch(target, job, target.threads(128), 32)


def _dispatch(target: Target, job: Fold, threads: int, sharers: int) -> Dispatch:
    run = max(ceil_divide(typical(job.terms), sharers), 1)
    unroll = run if run <= 9 else next((n for n in (8, 7, 5) if run % n == 0), 4)
    is_short = dims.is_below(job.terms, LONGEST_CHAIN * sharers + 1)
    in_blocks = (job.kind, job.dtype) == ("sum", FLOAT32) and not is_short
    kernel = Kernel(
        target,
        f"reduce_{KINDS[job.dtype]}",
        threads,
        SHARERS=sharers,
        UNROLL=unroll,
        ALONG_TERMS=job.along_terms,
        WHOLE_ROUNDS=job.terms % (sharers * unroll) == 0,
        BLOCK_ROUNDS=LONGEST_CHAIN // unroll if in_blocks else 0,
    )
    kernel.define("item_count", lambda: kernel.size(job.items))
    kernel.define("term_count", lambda: kernel.size(job.terms))
    kernel.define("initial", lambda: [job.identity] * 4)
    for name in ("accumulate", "combine", "finish"):
        kernel.define(name, functools.partial(getattr(job, name), kernel))
    return kernel.dispatch(job.name, ceil_divide(job.items, threads // sharers))
