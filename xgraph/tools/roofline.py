"""How near a run comes to the measured limits of its device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from xgraph.runtime.backend import Roofline, Step, Touch
from xgraph.tools import display
from xgraph.tools.display import figure


@attrs.frozen(kw_only=True)
class Timing:
    """The time that some work took, and the time that the device's limits allow."""

    #: A median.
    seconds: float
    #: By the plain algorithm. The times below go by the arithmetic that is really done.
    flops: int
    #: What the steps must read and write.
    bytes: int
    #: The time for its arithmetic alone at the peak rate, and for its traffic alone.
    compute_seconds: float
    memory_seconds: float
    #: The greater of those two for each step, summed.
    ideal_seconds: float

    @property
    def gflops(self) -> float:
        return self._per_second(self.flops) / 1e9

    @property
    def gbps(self) -> float:
        return self._per_second(self.bytes) / 1e9

    @property
    def roofline_share(self) -> float:
        return self._per_second(self.ideal_seconds)

    @property
    def bound(self) -> str:
        """Which limit is the nearer: "compute" or "memory"."""
        return "compute" if self.compute_seconds > self.memory_seconds else "memory"

    @property
    def peak_gflops(self) -> float:
        """What `gflops` would be at the device's peak rate."""
        return self.flops / self.compute_seconds / 1e9 if self.compute_seconds else 0.0

    @property
    def peak_gbps(self) -> float:
        """The measured bandwidth of where its data lies."""
        return self.bytes / self.memory_seconds / 1e9 if self.memory_seconds else 0.0

    def rate_cells(self) -> list[str]:
        """What goes under `RATE_HEADER`."""
        limit = f"{figure(self.peak_gbps)} GB/s"
        if self.bound == "compute":
            limit = f"{figure(self.peak_gflops)} GFLOP/s"
        share = f"{self.roofline_share:.0%}"
        return [figure(self.gflops), figure(self.gbps), share, self.bound, limit]

    def record(self) -> dict[str, object]:
        """Every field and rate, for JSON."""
        rates = ("gflops", "gbps", "roofline_share", "bound", "peak_gflops", "peak_gbps")
        return attrs.asdict(self) | {name: getattr(self, name) for name in rates}

    def _per_second(self, amount: float) -> float:
        return amount / self.seconds if self.seconds else 0.0


RATE_HEADER = (">GFLOP/s", ">GB/s", ">roofline", "bound", ">limit")
#: A bandwidth is listed once it has fallen to this part of the last that was.
_NOTABLE_FALL = 0.7


def timing(seconds: float, steps: Sequence[Step], roofline: Roofline, cold: bool = False) -> Timing:
    """Of a run of these steps, which follows another such run unless it is `cold`."""
    parts = step_timings([0.0] * len(steps), steps, roofline, cold)
    totals: dict[str, Any] = {
        name: sum(getattr(x, name) for x in parts) for name in attrs.fields_dict(Timing)
    }
    return attrs.evolve(Timing(**totals), seconds=seconds)


def step_timings(
    times: Sequence[float], steps: Sequence[Step], roofline: Roofline, cold: bool = False
) -> list[Timing]:
    timings = []
    for seconds, step, reuses in zip(times, steps, _reuses(steps, cold), strict=True):
        compute = sum(count / roofline.flops[dtype] for dtype, count in step.operations.items())
        # What comes from afar also passes through the nearer caches, and all of them work at once.
        memory, farther = step.bytes / roofline.bandwidth(0), 0
        for distance, size in sorted(reuses, reverse=True):
            farther += size * step.repeats
            memory = max(memory, farther / roofline.bandwidth(distance))
        timings.append(
            Timing(
                seconds=seconds,
                flops=step.flops,
                bytes=step.bytes,
                compute_seconds=compute * step.repeats,
                memory_seconds=memory,
                ideal_seconds=max(compute * step.repeats, memory),
            )
        )
    return timings


def limits_text(roofline: Roofline) -> str:
    peaks = ", ".join(f"{figure(rate / 1e9)} in {dtype}" for dtype, rate in roofline.flops.items())
    shown = [roofline.bandwidths[0]]
    for point in roofline.bandwidths[1:]:
        if point[1] < _NOTABLE_FALL * shown[-1][1] or point is roofline.bandwidths[-1]:
            shown.append(point)
    rates = ", ".join(f"{figure(rate / 1e9)} over {display.size(int(n))}" for n, rate in shown)
    return f"measured GFLOP/s: {peaks}\nmeasured GB/s: {rates}"


def _reuses(steps: Sequence[Step], cold: bool) -> Iterator[list[tuple[float, int]]]:
    """For each step's touches: the working set since those bytes were last used, and their count.

    So weights lie as far off as all the run's weights make them, while an intermediate value has
    just been written.
    """
    lasting = [[x for x in step.touches if x.buffer is not None] for step in steps]
    in_block: dict[int, dict[Hashable, int]] = defaultdict(dict)
    for step, touches in zip(steps, lasting, strict=True):
        in_block[step.block] |= {touch.buffer: touch.bytes for touch in touches}
    distances = _distances([touch for touches in lasting for touch in touches], cold)
    for step, touches in zip(steps, lasting, strict=True):
        most = sum(in_block[step.block].values()) if step.repeats > 1 else math.inf
        # A result may take the memory of an operand.
        passing = [touch.bytes for touch in step.touches if touch.buffer is None]
        yield [
            *((min(next(distances), most), touch.bytes) for touch in touches),
            (max(passing, default=0), sum(passing)),
        ]


def _distances(touches: Sequence[Touch], cold: bool) -> Iterator[float]:
    """The distinct bytes from the last touch of each one's buffer to itself."""
    earlier = [] if cold else touches
    latest_sizes, latest = np.zeros(len(earlier) + len(touches)), dict[Hashable, int]()
    for now, touch in enumerate([*earlier, *touches]):
        then = latest.get(touch.buffer)
        latest[touch.buffer], latest_sizes[now] = now, touch.bytes
        if then is not None:
            latest_sizes[then] = 0
        if now >= len(earlier):
            yield math.inf if then is None else float(latest_sizes[then : now + 1].sum())
