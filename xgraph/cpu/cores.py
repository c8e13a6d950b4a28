"""Decides how to use cores that differ in speed, or that share their second-level caches."""

from __future__ import annotations

import functools
import math
from collections import Counter

from xgraph import _native, system
from xgraph.system import Cluster

#: Every stage waits for its last tile, so a core below this part of the best one's speed costs
#: more than it adds. That rules out phones' and Apple's small cores, but not Intel's E cores.
_LEAST_SPEED = 0.4
#: Cores within this factor of each other differ only in their clocks.
_LIKE_SPEEDS = 0.8
_USUAL_L2, _MOST_L2 = 512 << 10, 2 << 20


@functools.cache
def _clusters() -> list[Cluster]:
    return system.clusters()


def default_threads() -> int:
    """The processors that affinity and the control groups' quota leave, less any very slow ones."""
    speed_of = {processor: x.speed for x in _clusters() for processor in x.processors}
    speeds = [speed_of[processor] for processor in system.allowed(speed_of.keys())]
    least = _LEAST_SPEED * max(speeds, default=0)
    count = _native.processor_count() - sum(speed < least for speed in speeds)
    return math.ceil(min(count, system.processor_quota(), _native.MAX_THREADS))


def l2_size(threads: int) -> int:
    """The bytes of second-level cache that each of these threads can count on."""
    shares = (cluster.l2_size // count for cluster, count in _placement(threads).items())
    return min(min(shares, default=0) or _USUAL_L2, _MOST_L2)


def are_uneven(threads: int) -> bool:
    """Whether some of these threads will be much slower than others."""
    speeds = [cluster.speed for cluster in _placement(threads)]
    return min(speeds, default=0) < _LIKE_SPEEDS * max(speeds, default=0)


def _placement(threads: int) -> Counter[Cluster]:
    """How many threads a scheduler puts on each cluster.

    It gives each core one before any gets a second, takes fast cores first, and spreads threads
    over caches. Affinity plays no part, so that it cannot change a program and its results.
    """
    best = max((cluster.speed for cluster in _clusters()), default=0)
    places = sorted(
        (x.speed < _LEAST_SPEED * best, index // x.cores, -x.speed, index, number)
        for number, x in enumerate(_clusters())
        for index in range(len(x.processors))
    )
    return Counter(_clusters()[number] for *_, number in places[:threads])
