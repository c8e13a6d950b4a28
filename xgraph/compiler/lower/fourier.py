"""Lowers Fourier transforms. Without a kernel for its length, one becomes products by matrices.

A length of r * m takes transforms of length r down m columns, a twiddle factor for each result,
and then transforms of length m along the rows (Cooley and Tukey). Lengths that are dynamic, or
have a large prime factor, become a convolution whose length has none (Bluestein).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from xgraph.compiler.lower.context import Context
from xgraph.compiler.lower.primitives import Fourier
from xgraph.compiler.lower.view import View
from xgraph.compiler.rewrite.engine import Rule, Uses
from xgraph.ir import dims
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32, Array
from xgraph.ir.node import MAX_RANK, Ints, Op
from xgraph.ops.fourier import CONJUGATE, IRFFT, RFFT, fitted, inverse_by, with_real_ends
from xgraph.value import Value

#: Real signals up to this length are fastest as one product, and primes up to the second.
_ONE_PRODUCT, _ONE_PRODUCT_OF_PRIME = 128, 1024
#: The largest radix to aim for, and the largest that is worth more than a convolution.
_RADIX, _PRIME_RADIX = 32, 256


def _length(node: Value) -> Dim:
    return (node.inputs[0] if node.op is RFFT else node).dims[-1]


def lower_transform(context: Context, node: Value) -> View:
    x, output, length = context.view(node.inputs[0]), context.dense_target(node), int(_length(node))
    rows = math.prod(x.shape[:-1] if node.op is RFFT else output.shape[:-1])
    widths = (length, length // 2 * 2 + 2)[:: 1 if node.op is RFFT else -1]
    x, results = (context.reshaped(v, (rows, n)) for v, n in zip((x, output), widths, strict=True))
    context.emit(Fourier(results, x if x.has_dense_rows else context.densified(x), length))
    return output


def transform_rules(keeps: Callable[[Dim], bool]) -> dict[Op, Rule]:
    """Rules that leave only the transforms whose lengths it `keeps`."""

    def expand(node: Value, uses: Uses) -> Value | None:
        if keeps(_length(node)):
            return None
        x = node.inputs[0]
        return _rfft(x) if node.op is RFFT else _irfft(x, _length(node))

    return {RFFT: expand, IRFFT: expand}


def _rfft(x: Value) -> Value:
    *batch, length = x.dims
    shape = *batch, length // 2 + 1, 2
    if 0 in batch:
        return Value.lift(0.0).broadcast_to(shape)
    radices = _radices(length) if isinstance(length, int) else None
    if isinstance(length, int) and length <= (_ONE_PRODUCT if radices else _ONE_PRODUCT_OF_PRIME):
        weights = _matrix(length, length // 2 + 1, parts=1)
        return x.fully_connected(weights).reshape(shape)
    rows = x.reshape(dims.product(batch), length)
    spectrum = _of_real(rows, radices) if radices else _by_convolution(rows)
    return spectrum.reshape(shape)


def _irfft(half: Value, length: Dim) -> Value:
    if not isinstance(length, int) or length > _ONE_PRODUCT:
        return inverse_by(_rfft, half, length)
    units = np.kron(np.eye(length // 2 + 1), [[1], [1j]])
    bins = with_real_ends(half, length).fuse_dims(half.ndim - 2, 2)
    return bins.fully_connected(_constant(np.fft.irfft(units, length).round(15).T))


def _radices(length: int) -> Ints | None:
    """At least two factors of about one size; None if there are no such."""
    primes = []
    for prime in range(2, _PRIME_RADIX):
        while length % prime == 0:
            primes.append(prime)
            length //= prime
    if length > 1 or len(primes) < 2:
        return None
    for count in range(2, MAX_RANK - 1):
        radices = [1] * count
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
        if max(radices) <= max(_RADIX, primes[-1]):
            break
    # The last radix is the width of the stage before it.
    *others, largest = sorted(radices)
    return *others[::-1], largest


def roots_of_unity(rows: int, columns: int, length: int) -> Array:
    """exp(-2 pi i * row * column / length), with exact zeros."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    return np.exp(-2j * np.pi * turns).round(15)


def _constant(array: Array) -> Value:
    return Value.new_constant(np.ascontiguousarray(array, FLOAT32))


@functools.lru_cache(16)
def _matrix(length: int, bins: int, parts: int) -> Value:
    """A transform as real numbers, [bins * 2, parts * length]. Real data has one part."""
    roots = roots_of_unity(bins, length, length)
    blocks = np.array([[roots.real, -roots.imag], [roots.imag, roots.real]])[:, :parts]
    return _constant(blocks.transpose(2, 0, 1, 3).reshape(2 * bins, parts * length))


def _times(z: Value, real: Value, imaginary: Value) -> Value:
    """The product of complex numbers z [..., 2, n] and others."""
    x, y = z[..., :1, :], z[..., 1:, :]
    return (x * real - y * imaginary).concatenate(x * imaginary + y * real, axis=-2)


def _scrambled(z: Value, radices: Ints, first_bins: int) -> Value:
    """Transforms z [rows, parts, n], keeping only `first_bins` results of the first stage.

    The result is [rows, first_bins, *radices[1:], 2]. Those are a bin's digits, the lowest first.
    """
    rows, bins = z.dims[0], (first_bins, *radices[1:])
    for stage, (radix, kept) in enumerate(zip(radices, bins, strict=True)):
        count, parts, _ = z.dims
        matrix, rest = _matrix(radix, kept, parts), math.prod(radices[stage + 1 :])
        if rest == 1:
            z = z.reshape(count, parts * radix).fully_connected(matrix)
            break
        twiddles = roots_of_unity(kept, rest, radix * rest)[:, None]
        z = (matrix @ z.reshape(count, parts * radix, rest)).reshape(count, kept, 2, rest)
        z = _times(z, _constant(twiddles.real), _constant(twiddles.imag))
        z = z.reshape(count * kept, 2, rest)
    return z.reshape(rows, *bins, 2)


def _of_real(x: Value, radices: Ints) -> Value:
    """Half of the first stage's results mirror the others, and so does all that follows them."""
    (rows, length), radix = x.dims, radices[0]
    known = _scrambled(x[:, None], radices, radix // 2 + 1).reshape(rows, -1)
    bins = np.arange(math.prod(radices) // 2 + 1)
    is_mirrored = bins % radix > radix // 2
    digits = np.unravel_index(np.where(is_mirrored, length - bins, bins), radices, order="F")
    places = 2 * np.ravel_multi_index(digits, radices)[:, None] + np.arange(2)
    signs = _constant(np.where(is_mirrored[:, None], CONJUGATE, 1).ravel())
    return known.take(Value.new_constant(places.ravel().astype(np.int32)), 1) * signs


def _padded_length(least: Dim) -> int:
    """A length with small factors. Few are chosen from, since each takes a program of its own."""
    steps = range(8, 16) if isinstance(least, int) else (8, 12)
    size = next(n for bits in range(40) for step in steps if (n := step << bits) >= least)
    return max(size, 16)


def _by_convolution(x: Value) -> Value:
    """As j * k is (j^2 + k^2 - (k - j)^2) / 2, a transform is a convolution with a chirp."""
    length = x.dims[1]
    bins = length // 2 + 1
    size = _padded_length(length + bins - 1)
    radices = _radices(size)
    assert radices

    def spectrum_of(z: Value) -> Value:
        digits = _scrambled(z, radices, radices[0])
        return digits.transpose(0, *range(digits.ndim - 1, 0, -1)).reshape(z.dims[0], 2, size)

    # The places after the bins stand for negative differences.
    if isinstance(length, int):
        places = np.arange(size)
        angles = np.where(places < bins, places, size - places) ** 2 % (2 * length) / length
        response = np.fft.fft(np.exp(1j * np.pi * angles)) / size
        real, imaginary = _constant(response.real), _constant(response.imag)
        angles = np.arange(length) ** 2 % (2 * length) * (-np.pi / length)
        chirp = _constant(np.array([np.cos(angles), np.sin(angles)]))
    else:
        index = Value.new_range(0, size, 1)
        taps = _chirp((index < bins).where(index, size - index), length) * CONJUGATE[:, None]
        real, imaginary = spectrum_of(taps[None] / size)[0]
        chirp = _chirp(Value.new_range(0, length, 1), length)
    product = _times(spectrum_of(fitted(x[:, None] * chirp, -1, size)), real, imaginary)
    # Swapping the parts before and after a transform inverts it.
    sums = spectrum_of(product.flip(1)).flip(1).slice((0, 0, 0), (x.dims[0], 2, bins))
    return with_real_ends(_times(sums, *chirp.slice((0, 0), (2, bins))).swapaxes(1, 2), length)


def _chirp(index: Value, length: Dim) -> Value:
    """exp(-pi i * index^2 / length), as [2, n]. Integers keep the angle exact and small."""
    angle = ((index * index + length) % (2 * length) - length).astype(FLOAT32) / length * -math.pi
    return angle.cos().stack(angle.sin())
