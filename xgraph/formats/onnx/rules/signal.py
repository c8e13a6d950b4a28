"""Fourier transforms and mel filters. A last axis of 1 or 2 holds a real or a complex number."""

from __future__ import annotations

import numpy as np

from xgraph.errors import Error
from xgraph.formats.onnx.table import rule
from xgraph.formats.onnx.tensors import graph_dtype, stored_dtype
from xgraph.ir.dims import Dim
from xgraph.ir.dtypes import FLOAT32
from xgraph.ir.node import check_count
from xgraph.ops.fourier import CONJUGATE, two_sided
from xgraph.ops.method import axis_of, check_rank
from xgraph.value import Value


def _parts(x: Value) -> list[Value]:
    if x.ndim < 2 or x.dims[-1] not in (1, 2):
        raise Error(f"the last size must be 1, or 2 for complex numbers, not as in {x.signature}")
    return list(x.moveaxis(-1, 0))


def _spectrum(halves: list[Value], length: Dim, onesided: bool) -> Value:
    """`halves` holds the `rfft` of the real part, and of the imaginary part if there is one."""
    real, *imaginary = halves if onesided else [two_sided(half, length) for half in halves]
    return real - imaginary[0].flip(-1) * CONJUGATE if imaginary else real


@rule("DFT")
def dft(
    x: Value, dft_length: Dim | None = None, axis: int = -2, *, inverse: bool, onesided: bool
) -> Value:
    axis = axis_of(axis, x.ndim)
    if axis == x.ndim - 1:
        raise Error("the last axis holds the parts of a number, so it cannot be transformed")
    x = x.moveaxis(axis, -2)
    parts, length = _parts(x), x.dims[-2] if dft_length is None else dft_length
    if onesided and inverse:
        result = x.irfft(dft_length).expand_dims(-1)
    elif inverse:
        parts[1:] = [-imaginary for imaginary in parts[1:]]
        result = _spectrum([part.rfft(length) for part in parts], length, False)
        result = result * CONJUGATE / length
    else:
        result = _spectrum([part.rfft(length) for part in parts], length, onesided)
    return result.moveaxis(-2, axis)


@rule("STFT")
def stft(
    signal: Value,
    frame_step: Dim,
    window: Value | None = None,
    frame_length: Dim | None = None,
    *,
    onesided: bool,
) -> Value:
    # PyTorch's exporters leave out the last axis of a real signal.
    signal = signal.expand_dims(-1) if signal.ndim == 2 else signal
    check_rank(signal, 3, "the signal")
    if frame_length is None:
        frame_length = signal.dims[1] if window is None else window.element_count
    halves = [part.stft(frame_length, frame_step, window) for part in _parts(signal)]
    return _spectrum(halves, frame_length, onesided)


@rule("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: int,
    dft_length: int,
    sample_rate: int,
    lower_edge_hertz: float,
    upper_edge_hertz: float,
    *,
    output_datatype: int,
) -> Value:
    """Triangles whose corners are whole bins, about evenly spaced in mels."""
    if min(num_mel_bins, dft_length, sample_rate) < 1:
        raise Error("the count of mel bins, the DFT's length and the sample rate must be positive")
    if not 0 <= lower_edge_hertz <= upper_edge_hertz < np.inf:
        raise Error(f"the edges cannot be {lower_edge_hertz} and {upper_edge_hertz} hertz")
    check_count(num_mel_bins * (dft_length // 2 + 1), "mel weights")
    low, high = np.log1p(np.array([lower_edge_hertz, upper_edge_hertz]) / 700)
    hertz = 700 * np.expm1(np.linspace(low, high, num_mel_bins + 2, endpoint=False))
    corners = (dft_length + 1) * hertz // sample_rate
    left, center, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(dft_length // 2 + 1)[:, None]
    widths = np.maximum(np.where(bins < center, center - left, right - center), 1)
    weights = np.maximum(1 - abs(bins - center) / widths, 0).astype(FLOAT32)
    return Value.new_constant(weights).astype(graph_dtype(stored_dtype(output_datatype)))
