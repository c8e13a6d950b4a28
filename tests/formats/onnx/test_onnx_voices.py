"""Small models with the structure of speech synthesizers and listeners, as exporters write them."""

import numpy as np
import pytest
from onnx_models import check, load, model, normal, weights


@pytest.mark.parametrize("channels", [4, 32])
def test_a_vocoder_keeps_its_residuals_with_its_convolutions(device, channels):
    """HiFi-GAN's layers, and the adaptive instance norm and snake activation of StyleTTS."""
    network = model(
        f"(float[n, {channels}, frames] x, float[n, {channels}, 1] style) => (float y)",
        """
        a = Conv <pads = [3, 3]> (x, first)
        b = BatchNormalization(a, gamma, beta, beta, variance)
        c = LeakyRelu <alpha = 0.1> (b)
        up = ConvTranspose <strides = [4], pads = [2, 2]> (c, longer, beta)
        d = Conv <dilations = [6], pads = [12, 12]> (up, dilated)
        e = Add(d, up)
        mean = ReduceMean(e, time)
        centered = Sub(e, mean)
        squares = Mul(centered, centered)
        power = ReduceMean(squares, time)
        shifted = Add(power, epsilon)
        deviation = Sqrt(shifted)
        normalized = Div(centered, deviation)
        styled = Mul(style, normalized)
        angle = Mul(alpha, styled)
        sine = Sin(angle)
        bump = Pow(sine, two)
        snake = Add(styled, bump)
        last = Conv <strides = [2], pads = [4, 1]> (snake, dilated)
        y = Tanh(last)
        """,
        first=weights(channels, channels, 7),
        gamma=normal(channels),
        beta=normal(channels, seed=1),
        variance=np.abs(normal(channels)) + 1,
        longer=weights(channels, channels, 8),
        dilated=weights(channels, channels, 5),
        time=[2],
        epsilon=1e-5,
        alpha=normal(1, channels, 1),
        two=2.0,
    )
    runs = [[normal(n, channels, t), normal(n, channels, 1)] for n, t in ((1, 300), (2, 1))]
    check(network, *runs[: 1 if device.sampled else None], device=device, tolerance=1e-4)
    nodes = [node for node in reversed(load(network).nodes) if node.inputs]
    readers = {node.op.name: node.inputs[0].op.name for node in nodes}
    assert [readers[name] for name in ("prelu", "add", "tanh")] == ["conv2d"] * 3
