"""Small models with the structure of speech synthesizers and listeners, as exporters write them."""

import numpy as np
import pytest
from onnx_models import check_some, load, model, normal, weights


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
    # Only the CPU treats the two widths differently.
    check_some(network, runs, device, sampled=int(channels > 4), tolerance=1e-4)
    first = {node.op.name: node for node in reversed(load(network).nodes)}
    assert [first[op].inputs[0].op.name for op in ("prelu", "add", "tanh")] == ["conv2d"] * 3


def test_a_voice_finds_its_length_from_its_durations(device):
    """As in Piper: a flow changes the elements inside a mask, and frames repeat each phoneme."""
    network = model(
        "(int64[1, phonemes] ids, float[2] scales) => (float y)",
        """
        rows = Gather(table, ids)
        text = Transpose <perm = [0, 2, 1]> (rows)
        logs = Conv <pads = [1, 1]> (text, predictor)
        inside = Less(logs, half)
        found = NonZero(inside)
        places = Transpose(found)
        picked = GatherND(logs, places)
        bent = Softplus(picked)
        found_again = NonZero(inside)
        places_again = Transpose(found_again)
        flowed = ScatterND(logs, places_again, bent)
        noise_scale, pace = Split <num_outputs = 2> (scales)
        lengths = Mul(flowed, pace)
        durations = Ceil(lengths)
        total = ReduceSum <keepdims = 0> (durations)
        count = Cast <to = 7> (total)
        frames = Range(zero, count, one)
        times = Cast <to = 1> (frames)
        ends = CumSum(durations, last)
        starts = Sub(ends, durations)
        end = Transpose <perm = [0, 2, 1]> (ends)
        start = Transpose <perm = [0, 2, 1]> (starts)
        before = Less(times, end)
        after = GreaterOrEqual(times, start)
        during = And(before, after)
        path = Cast <to = 1> (during)
        means = MatMul(text, path)
        noise = RandomNormalLike(means)
        scaled = Mul(noise, noise_scale)
        latent = Add(means, scaled)
        y = ConvTranspose <strides = [4], pads = [2, 2]> (latent, vocoder)
        """,
        table=normal(20, 8),
        predictor=weights(1, 8, 3),
        half=0.5,
        zero=0,
        one=1,
        last=-1,
        vocoder=weights(8, 1, 8),
    )
    runs = [
        [np.arange(count)[None] * 7 % 20, np.float32([0, pace])]
        for count, pace in ((9, 3), (9, 7), (1, 1), (17, 2))
    ]
    check_some(network, runs, device, sampled=2)


def test_a_voice_filters_a_harmonic_source(device):
    """As in Kokoro: an LSTM gives the pitch, whose sine is taken apart into frames and rejoined."""
    network = model(
        "(float[frames, 1, 6] x) => (float y)",
        """
        states = LSTM <direction = "bidirectional", hidden_size = 4> (x, w, r)
        rows = Reshape(states, flat)
        pitch = MatMul(rows, to_pitch)
        steps = Transpose <perm = [0, 2, 1]> (pitch)
        phases = CumSum(steps, last)
        phase = Resize <mode = "linear"> (phases, , longer)
        sine = Sin(phase)
        padded = Pad <mode = "reflect"> (sine, pads)
        source = Transpose <perm = [0, 2, 1]> (padded)
        spectra = STFT(source, hop, window, size)
        bins = Reshape(spectra, pairs)
        channels = Transpose <perm = [0, 2, 1]> (bins)
        y = ConvTranspose <strides = [5]> (channels, inverse)
        """,
        w=weights(2, 16, 6),
        r=weights(2, 16, 4),
        flat=[1, -1, 8],
        to_pitch=normal(8, 1) * 8,
        last=-1,
        longer=[1.0, 1.0, 30.0],
        pads=[0, 0, 10, 0, 0, 10],
        hop=5,
        window=np.hanning(21)[:-1].astype(np.float32),
        size=20,
        pairs=[1, -1, 22],
        inverse=weights(22, 1, 20),
    )
    runs = [[normal(frames, 1, 6)] for frames in (5, 1, 12)]
    check_some(network, runs, device, tolerance=1e-4)


def test_the_phase_of_an_exact_zero_is_that_of_pytorch(device):
    network = model(
        "(float[1, samples] x) => (float y)",
        """
        spectra = STFT(x, size, , size)
        real = Gather <axis = 3> (spectra, zero)
        imaginary = Gather <axis = 3> (spectra, one)
        slope = Div(imaginary, real)
        angle = Atan(slope)
        up = Add(angle, pi)
        down = Sub(angle, pi)
        is_above = Greater(imaginary, nought)
        is_left = Less(real, nought)
        turned = Where(is_above, up, down)
        y = Where(is_left, turned, angle)
        """,
        size=4,
        zero=0,
        one=1,
        nought=0.0,
        pi=np.pi,
    )
    frames = np.float32([[-1, -1, -1, -1], [0, 0, 0, 0], [1, 2, 4, 3], [-3, 1, 2, -5]])
    phases = device(load(network))(frames.reshape(1, -1))
    np.testing.assert_allclose(phases[0], np.angle(np.fft.rfft(frames) + 0j), atol=1e-4)


def test_a_speech_detector_has_a_branch_for_each_rate(device):
    """As in Silero, where each branch fits only chunks of its own length."""

    def branch(name, stride):
        return f"""{name} () => (float {name}_state) {{
            {name}_spectra = Conv <strides = [{stride}]> (signal, {name})
            {name}_flat = Flatten({name}_spectra)
            {name}_sum = Gemm({name}_flat, cell, state)
            {name}_state = Tanh({name}_sum)
        }}"""

    network = model(
        "(float[n, samples] chunk, float[n, 5] state, int64 rate) => (float y, float next)",
        f"""
        signal = Unsqueeze(chunk, channel)
        is_wide = Equal(rate, high)
        next = If <then_branch = {branch("wide", 8)}, else_branch = {branch("narrow", 4)}> (is_wide)
        y = ReduceMean(next, channel)
        """,
        channel=[1],
        high=16000,
        wide=weights(4, 1, 16),
        narrow=weights(4, 1, 8),
        cell=weights(12, 5),
    )
    runs = [
        [normal(n, rate // 500), normal(n, 5), np.array(rate)]
        for n, rate in ((1, 16000), (1, 8000), (3, 16000))
    ]
    check_some(network, runs, device, sampled=2)
