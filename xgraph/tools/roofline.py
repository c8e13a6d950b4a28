"""How near a run comes to the measured limits of its device."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from xgraph.runtime.backend import Roofline, Step
from xgraph.tools.display import figure


@attrs.frozen(kw_only=True)
class Timing:
    """The time that some work took, and the time that the device's limits allow."""

    #: A median.
    seconds: float
    #: By the plain algorithm, so a Winograd convolution can pass the roofline.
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

    def rate_cells(self) -> list[str]:
        """What goes under `RATE_HEADER`."""
        return [figure(self.gflops), figure(self.gbps), f"{self.roofline_share:.0%}", self.bound]

    def record(self) -> dict[str, object]:
        """Every field and rate, for JSON."""
        rates = ("gflops", "gbps", "roofline_share", "bound")
        return attrs.asdict(self) | {name: getattr(self, name) for name in rates}

    def _per_second(self, amount: float) -> float:
        return amount / self.seconds if self.seconds else 0.0


RATE_HEADER = (">GFLOP/s", ">GB/s", ">roofline", "bound")


def timing(seconds: float, steps: Sequence[Step], roofline: Roofline, cold: bool = False) -> Timing:
    """Each step may read as fast as the smallest cache that holds it; if cold, as memory."""
    levels = roofline.bandwidths[-1:] if cold else roofline.bandwidths
    compute = [step.flops / roofline.flops[step.arithmetic] for step in steps]
    memory = [
        step.bytes / next((rate for room, rate in levels if step.bytes <= room), levels[-1][1])
        for step in steps
    ]
    return Timing(
        seconds=seconds,
        flops=sum(step.flops for step in steps),
        bytes=sum(step.bytes for step in steps),
        compute_seconds=sum(compute),
        memory_seconds=sum(memory),
        ideal_seconds=sum(map(max, compute, memory)),
    )
