"""Scales and packs weights for crossed products, and tells for which rows those are accurate.

With a row `x` and a column `w` both scaled to a mean square of 1, the error is that of a plain sum
of terms of size 1. The kernel crosses a row only if two things show that its real terms are not
much smaller.

- For any `t`, `|x w| >= t * min(|x|, F) - F * max(t - |w|, 0)`, where `F` is `FULL_TERM`. Summed
  over the terms, the first part is `t` times the row's *fill*, and the second is `F` times the
  column's *gaps*. So a row with enough fill has large enough terms in every column.
- A term's *gain* follows the mean square of its weights. A row whose squares lie mostly where the
  gains are low would have small results throughout.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from xgraph import _native
from xgraph.cpu.kernels.winograd_gains import any_has_few_bits
from xgraph.ir.dims import round_up
from xgraph.ir.dtypes import FLOAT32, Array

#: The mean size that the terms of one pass must reach. Their error is about 2e-8 each.
_LEAST_TERM = 1 / 256
#: The mean square that a row's results must reach, for each term.
_LEAST_GAIN = 1 / 64
#: Weights that ask for more mean fill would refuse most rows. Normal numbers have 0.78.
_MOST_FILL = 0.5
#: Below this, a column's weights are so near the subnormal numbers that they may count as zero.
_NEGLIGIBLE = 2.0**-110
_SMALLEST = np.finfo(FLOAT32).smallest_normal
#: These many weights are measured at a time, which keeps them in cache.
_BLOCK = 1 << 16


def measure(weights: Array, lanes: int) -> list[Array]:
    """For weights [columns, terms]: the columns' operand, the gains and the least fill.

    The first has each column's scale, and then minus its excess.
    The list is empty if the weights need the plain algorithm.
    """
    count, terms = weights.shape
    columns = np.zeros((2, 1, round_up(count, 2 * lanes)), FLOAT32)
    gains, gaps, living = np.zeros(round_up(terms, lanes), FLOAT32), 0.0, 0
    signs = (-_signs(terms, lanes) * _is_first(terms, lanes))[:-1]
    # The errors of several passes add up only as their squares do.
    least_term = _LEAST_TERM / math.sqrt(max(terms / _native.CROSSED_PASS, 1))
    # The `t` that asks for the least fill, with trained weights.
    small = math.sqrt(least_term) / 2
    for part in _parts(count, max(_BLOCK // terms, 1)):
        block = np.ascontiguousarray(weights[part])
        scales = _scales(block)
        if scales is None:
            return []
        scaled = block * _reciprocal(scales)[:, None]
        columns[:, 0, part] = scales, np.einsum("ij,ij,j->i", scaled[:, :-1], scaled[:, 1:], signs)
        live = scaled if scales.min() > _NEGLIGIBLE else scaled[scales > _NEGLIGIBLE]
        gains[:terms] += np.einsum("ij,ij->j", live, live)
        reached = np.einsum("ij->i", np.minimum(np.abs(live, out=live), small, out=live))
        gaps = max(gaps, small - float(reached.min(initial=np.inf)) / terms)
        living += len(live)
    fill = (least_term + _native.FULL_TERM * gaps) / small
    if not living or fill > _MOST_FILL:
        return []
    return [columns, gains / FLOAT32.type(living * _LEAST_GAIN), np.array([fill * terms], FLOAT32)]


def pack(weights: Array, columns: Array, packed: Array) -> None:
    """Fills [panels, padded terms, columns] with the weights over their scales."""
    count, terms = weights.shape
    panel = packed.shape[-1]
    signs, factors = _signs(terms, panel // 2), _reciprocal(columns[0, 0])
    for number, part in enumerate(_parts(count, panel)):
        block = weights[part] * factors[part, None]
        block *= signs
        packed[number, :terms, : len(block)] = block.T


def _parts(count: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def _scales(block: Array) -> Array | None:
    """The power of two nearest to each column's root mean square, or 0 for a column of zeros."""
    sizes = np.abs(block)
    tops = sizes.max(1)
    if not (tops < 2.0**60).all():
        return None
    live = tops > _NEGLIGIBLE
    # A few terms clear most columns.
    if all(any_has_few_bits(x[live, None], tops[live]) for x in (sizes[:, :16], sizes)):
        return None
    relative = sizes / np.maximum(tops, _SMALLEST)[:, None]
    roots = tops * np.sqrt(np.einsum("ij,ij->i", relative, relative) / block.shape[1])
    powers = np.frexp(np.maximum(roots / math.sqrt(2), _SMALLEST))[1]
    scales: Array = np.ldexp((tops > 0).astype(FLOAT32), powers)
    # Dividing by a scale must not make a weight subnormal.
    if scales.max() > 1 and sizes[sizes < _SMALLEST * scales.max()].any():
        return None
    return scales


def _reciprocal(scales: Array) -> Array:
    reciprocal: Array = 1 / np.maximum(scales, _SMALLEST)
    return reciprocal


def _is_first(terms: int, lanes: int) -> Array:
    """Whether each term is the first of a pair."""
    lane = np.arange(terms) % lanes
    is_first: Array = (lane % 2 == 0) & (lane < lanes // 3 * 2)
    return is_first


def _signs(terms: int, lanes: int) -> Array:
    """As `flips_at` in the kernel gives them."""
    group, lane = np.divmod(np.arange(terms), lanes)
    return np.where(_is_first(terms, lanes) & ((group + lane // 2) % 2 == 1), -1, 1).astype(FLOAT32)
