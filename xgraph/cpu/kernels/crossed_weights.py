"""Scales and packs weights for crossed products, and tells for which rows those are accurate.

With a row `x` and a column `w` both scaled to a mean square of 1, the error is that of a plain sum
of terms of size 1. The kernel crosses a row only if two things show that its real terms are not
much smaller.

- For any `t`, `|x w| >= t * min(|x|, F) - F * max(t - |w|, 0)`, where `F` is `FULL_TERM`. Summed
  over the terms, the first part is `t` times the row's *fill*, and the second is `F` times the
  column's *gaps*. So a row with enough fill has large enough terms in every column.
- A term's *gain* follows the mean square of its weights. A row whose squares lie mostly where the
  gains are low would have small results throughout.

The sums also carry the *excess* of the row and of the column, which are the sums of their pairs'
`x0 * x1` and `w0 * w1`. Two large neighbours can make one far larger than any result, so each is
limited.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from xgraph import _native
from xgraph.cpu.kernels.winograd_gains import any_has_few_bits
from xgraph.ir.dims import round_up
from xgraph.ir.dtypes import FLOAT32, Array

#: The mean size that terms must reach. Each errs by about 2e-8, and equal terms all err alike.
_LEAST_TERM = 1 / 256
#: The mean square that a row's results must reach, for each term.
_LEAST_GAIN = 1 / 64
#: Weights that ask for more mean fill would refuse most rows. Normal numbers have 0.78.
_MOST_FILL = 0.5
#: For a column, over the root of its count of terms. Trained weights reach 6.
_MOST_EXCESS = 8
_SMALLEST = np.finfo(FLOAT32).smallest_normal
#: This many weights are measured at a time, which keeps them in cache.
_BLOCK = 1 << 16


def measure(weights: Array, lanes: int) -> list[Array]:
    """For weights [columns, terms]: the columns' operand, the gains and the least fill.

    The first has each column's scale, and then minus its excess.
    The list is empty if the weights need the plain algorithm.
    """
    count, terms = weights.shape
    columns = np.zeros((2, 1, round_up(count, 2 * lanes)), FLOAT32)
    gains, gaps, living = np.zeros(round_up(terms, lanes), FLOAT32), 0.0, 0
    # The `t` that asks for the least fill, with trained weights.
    small = math.sqrt(_LEAST_TERM) / 2
    for part in _parts(count, max(_BLOCK // terms, 1)):
        block = np.ascontiguousarray(weights[part])
        scales = _scales(block)
        if scales is None:
            return []
        scaled = block * _reciprocal(scales)[:, None]
        excess = _running_excess(scaled, lanes)
        if np.abs(excess).max() > _MOST_EXCESS * math.sqrt(terms):
            return []
        columns[:, 0, part] = scales, -excess[:, -1]
        live = scaled if scales.all() else scaled[scales > 0]
        gains[:terms] += np.einsum("ij,ij->j", live, live)
        reached = np.einsum("ij->i", np.minimum(np.abs(live, out=live), small, out=live))
        gaps = max(gaps, small - float(reached.min(initial=np.inf)) / terms)
        living += len(live)
    fill = (_LEAST_TERM + _native.FULL_TERM * gaps) / small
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


def _running_excess(scaled: Array, lanes: int) -> Array:
    """Each column's, after every few groups."""
    terms = scaled.shape[1]
    products = np.zeros((len(scaled), round_up(terms, 4 * lanes)), FLOAT32)
    np.multiply(scaled[:, :-1], scaled[:, 1:], out=products[:, : terms - 1])
    signs = _signs(4 * lanes, lanes) * _is_first(4 * lanes, lanes)
    parts = np.einsum("ij,j->i", products.reshape(-1, 4 * lanes), signs)
    return np.cumsum(parts.reshape(len(scaled), -1), 1, np.float64)


def _scales(block: Array) -> Array | None:
    """The power of two nearest to each column's root mean square, or 0 if it counts as zeros."""
    sizes = np.abs(block)
    tops = sizes.max(1)
    if not (tops < 2.0**60).all():
        return None
    live = tops > 2.0**-110
    # A few terms clear most columns.
    if all(any_has_few_bits(x[live, None], tops[live]) for x in (sizes[:, :16], sizes)):
        return None
    relative = sizes / np.maximum(tops, _SMALLEST)[:, None]
    roots = tops * np.sqrt(np.einsum("ij,ij->i", relative, relative) / block.shape[1])
    powers = np.frexp(np.maximum(roots / math.sqrt(2), _SMALLEST))[1]
    scales: Array = np.ldexp((tops >= _SMALLEST).astype(FLOAT32), powers)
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
