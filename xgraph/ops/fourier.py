"""Fourier transforms along the last axis. A complex number is a last axis of (real, imaginary)."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from xgraph.errors import Error
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Shape
from xgraph.ir.dtypes import FLOAT32, FLOATS, Array
from xgraph.ir.node import Node, Op, Typed
from xgraph.ops.method import (
    DimLike,
    Operand,
    check_rank,
    check_size,
    common_dtype,
    method,
    slice_axis,
)

if TYPE_CHECKING:
    from xgraph.value import Value

#: Multiplies a complex number into its conjugate.
CONJUGATE = np.array([1, -1], FLOAT32)


def _length_of(x: Node) -> Dim:
    if not x.ndim:
        raise Error("a signal needs an axis")
    return x.dims[-1]


def _check_positive(size: Dim, what: str) -> None:
    if dims.less(size, 1):
        raise Error(f"{what} must be at least 1, not {size}")


def _rfft_rule(x: Node) -> Typed:
    _check_positive(_length_of(x), "the transform's length")
    return (*x.dims[:-1], x.dims[-1] // 2 + 1, 2), common_dtype(FLOATS, x)


def _rfft(x: Array) -> Array:
    spectrum = np.fft.rfft(x)
    return np.stack([spectrum.real, spectrum.imag], -1)


def _irfft_rule(x: Node, *, length: Shape) -> Typed:
    if x.ndim < 2 or len(length) != 1:
        raise Error("the spectrum must be [..., bins, 2], and the length one size")
    _check_positive(length[0], "the transform's length")
    check_size(x.dims[-1], 2, "the last size, for the real and the imaginary part,")
    check_size(x.dims[-2], length[0] // 2 + 1, "the number of bins")
    return (*x.dims[:-2], *length), common_dtype(FLOATS, x)


def _irfft(x: Array, *, length: tuple[int]) -> Array:
    spectrum = np.empty(x.shape[:-1], complex)
    spectrum.real, spectrum.imag = x[..., 0], x[..., 1]
    return np.fft.irfft(spectrum, *length)


def _frames_rule(x: Node, *, span: Shape) -> Typed:
    """`span` is the length of a frame, and the hop from one to the next."""
    if len(span) != 2:
        raise Error(f"span must be a length and a hop, not {span}")
    length, hop = span
    _check_positive(length, "the length of a frame")
    _check_positive(hop, "the hop")
    if dims.less(_length_of(x), length):
        raise Error(f"a signal of {x.dims[-1]} samples is shorter than a frame of {length}")
    if x.quant and not x.quant.per_tensor:
        raise Error("the signal must have one scale; dequantize() it")
    return (*x.dims[:-1], (x.dims[-1] - length) // hop + 1, length), x.dtype


def _frames(x: Array, *, span: tuple[int, int]) -> Array:
    length, hop = span
    return x[..., np.arange(0, x.shape[-1] - length + 1, hop)[:, None] + np.arange(length)]


RFFT = Op("rfft", _rfft_rule, _rfft)
IRFFT = Op("irfft", _irfft_rule, _irfft)
FRAMES = Op("frames", _frames_rule, _frames, "moves")


def fitted(x: Value, axis: int, length: Dim) -> Value:
    """x cut or padded with zeros to this length."""
    _check_positive(length, "the transform's length")
    kept = dims.minimum(length, x.dims[axis])
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    widths[axis] = 0, length - kept
    x = x if kept == x.dims[axis] else slice_axis(x, axis, 0, kept)
    return x if kept == length else x.pad(widths)


def _mirrored(half: Value, axis: int, length: Dim) -> Value:
    """Of the first `length // 2 + 1` bins, those that the others mirror, in the others' order."""
    count = (length - 1) // 2
    return slice_axis(half, axis, count, count, -1)


def two_sided(half: Value, length: Dim) -> Value:
    """The whole spectrum of a real signal of this length, from its `rfft`."""
    return half.concatenate(_mirrored(half, -2, length) * CONJUGATE, axis=-2)


def with_real_ends(half: Value, length: Dim) -> Value:
    """The bins that are their own mirror images have no imaginary part."""
    doubled = half.new_range(0, half.dims[-2], 2)[:, None]
    is_kept = ((doubled != 0) & (doubled != length)) | np.array([True, False])
    # Kernels are slow on rows of two.
    return is_kept.flatten().where(half.fuse_dims(half.ndim - 2, 2), 0).reshape(half.dims)


def _hartley(half: Value, length: Dim) -> Value:
    """Real less imaginary parts of the whole spectrum, from its first half."""
    real, imaginary = half[..., 0], half[..., 1]
    return (real - imaginary).concatenate(_mirrored(real + imaginary, -1, length), axis=-1)


def inverse_by(rfft: Callable[[Value], Value], half: Value, length: Dim) -> Value:
    """`irfft` from a forward transform. Hartley's is its own inverse, but for the scale."""
    return _hartley(rfft(_hartley(with_real_ends(half, length), length)), length) / length


class FourierOps:
    __slots__ = ()

    @method
    def rfft(x: Value, n: DimLike | None = None) -> Value:
        """NumPy's `rfft` of the last axis, cut or padded to `n`: [..., n // 2 + 1, 2].

        The new last axis holds the real and the imaginary part.
        """
        length = _length_of(x)
        return x.apply(RFFT, fitted(x.dequantize(), -1, length if n is None else dims.as_dim(n)))

    @method
    def irfft(x: Value, n: DimLike | None = None) -> Value:
        """NumPy's `irfft` of [..., bins, 2]: `n` real samples, by default 2 * (bins - 1)."""
        if x.ndim < 2:
            raise Error("the spectrum must be [..., bins, 2]")
        length = 2 * (x.dims[-2] - 1) if n is None else dims.as_dim(n)
        _check_positive(length, "the transform's length")
        return x.apply(IRFFT, fitted(x.dequantize(), -2, length // 2 + 1), length=(length,))

    @method
    def frames(x: Value, length: DimLike, hop: DimLike = 1) -> Value:
        """Every whole run of `length` along the last axis, `hop` apart: [..., frames, length]."""
        return x.apply(FRAMES, x, span=dims.as_shape((length, hop)))

    @method
    def stft(x: Value, n: DimLike, hop: DimLike, window: Operand | None = None) -> Value:
        """`rfft` of each of `frames(n, hop)` times the window [n]: [..., frames, n // 2 + 1, 2].

        The signal is not padded, as with PyTorch's `center=False`.
        """
        dtype, frames = common_dtype(FLOATS, x), x.widened().frames(n, hop)
        if window is not None:
            weights = frames.operand(window).widened()
            check_rank(weights, 1, "the window")
            check_size(weights.dims[0], frames.dims[-1], "the window's length")
            frames *= weights
        return frames.rfft().astype(dtype)
