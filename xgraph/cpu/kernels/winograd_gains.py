"""Measures 3x3 filters, to tell where Winograd's algorithm is accurate for every result.

Its error in one result follows the largest terms of the whole 6x6 tile. A channel's *most* gain
bounds what a unit in it adds to that error, in any filter. Its *least* gain bounds what a unit adds
to a result's own terms. The kernel transforms a tile only if every pixel, weighed by the least
gains, comes near the largest pixel, weighed by the most.
"""

from __future__ import annotations

import numpy as np

from xgraph.ir.dims import round_up
from xgraph.ir.dtypes import FLOAT32, Array

#: How far the pixels of a tile may differ. In ResNets, on photographs, they stay within 24.
_UNEVENNESS = 32
#: How far the most gains may exceed the least. Trained filters reach 20 to 140. Beyond this some
#: filter all but ignores most channels, or a corner of its taps.
_WIDEST_SPREAD = 512
#: A bound on the product of those two ratios.
_LARGEST_ALLOWANCE = 4096
#: A filter of whole multiples of 2**-this of its largest weight gives exact sums of small integers.
_FEW_BITS = 10
#: The range of weights, and of gains, in which no transform overflows.
_RANGE = 2.0**40
#: These many weights are measured at a time, which keeps them in cache.
_BLOCK = 1 << 16
_CORNERS = [np.pad(np.full((2, 2), 1 / 4), ((y, 1 - y), (x, 1 - x))) for y, x in np.ndindex(2, 2)]
#: Averages all the taps, and then each 2x2 corner: at the image's border only those are inside.
_AVERAGES = np.array([np.full((3, 3), 1 / 9), *_CORNERS], FLOAT32).reshape(5, 9)


def channel_gains(filters: Array, groups: int, lanes: int) -> Array | None:
    """[groups, 1, 2, channels in whole vectors]: the most gains, and the least times an allowance.

    It is None if the filters [outputs, 3, 3, channels] need the plain algorithm.
    """
    depth = filters.shape[-1]
    gains = np.zeros((groups, 1, 2, round_up(depth, lanes)), FLOAT32)
    for group, part in enumerate(np.split(filters, groups)):
        extremes = _extreme_gains(part)
        if extremes is None:
            return None
        most, least = extremes
        if not 0 < most.sum() <= _WIDEST_SPREAD * least.sum():
            return None
        allowance = min(_UNEVENNESS * most.sum() / least.sum(), _LARGEST_ALLOWANCE)
        # With no gain below 1, the kernel overlooks no input, however small or unused.
        unit = _RANGE / most.max()
        gains[group, 0, :, :depth] = np.maximum(most * unit, 1), least * (unit * allowance)
    return gains


def _extreme_gains(filters: Array) -> tuple[Array, Array] | None:
    """Each filter counts relative to its own mean size. Filters of zeros are exact anyway."""
    depth = filters.shape[-1]
    most, least = np.zeros(depth, FLOAT32), np.full(depth, np.inf, FLOAT32)
    count = max(_BLOCK // (9 * depth), 1)
    for first in range(0, len(filters), count):
        sizes = np.abs(filters[first : first + count], order="C").reshape(-1, 9, depth)
        tops = sizes.max((1, 2))
        if not (tops < _RANGE).all():
            return None
        # Below this, a filter's taps are subnormal numbers, which count as zero.
        live = tops > 2.0**-110
        if not live.all():
            sizes, tops = sizes[live], tops[live]
        if any_has_few_bits(sizes, tops):
            return None
        averages = _AVERAGES @ sizes
        means = averages[:, 0].mean(1, keepdims=True)
        most = np.maximum(most, (averages[:, 0] / means).max(0, initial=0))
        least = np.minimum(least, (averages[:, 1:].min(1) / means).min(0, initial=np.inf))
    return most, least


def any_has_few_bits(sizes: Array, tops: Array) -> bool:
    """Whether a filter is of integers, or of small ones times a power of two."""
    shifts = np.maximum(_FEW_BITS - np.frexp(tops)[1], 0)
    scaled = sizes * np.ldexp(FLOAT32.type(1), shifts)[:, None, None]
    return bool((scaled == np.rint(scaled)).all((1, 2)).any())
