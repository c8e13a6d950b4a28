"""Finds activity in sound as it arrives, in chunks of any length, and gets the offline result.

The model is a stack of causal dilated convolutions with random weights. Between chunks, each layer
keeps the samples that it still needs, and the input is scaled by its loudness so far.
"""

import argparse

import numpy as np

import xgraph as xg

RATE = 16000
CHANNELS = 16
TAPS = 3
DILATIONS = (1, 2, 4, 8, 16, 32)


def random_weights() -> dict[str, np.ndarray]:
    shapes = {"in": (CHANNELS, 1), "out": (1, CHANNELS)}
    shapes |= {f"layer{dilation}": (2 * CHANNELS, TAPS, CHANNELS) for dilation in DILATIONS}
    random = np.random.default_rng(0)
    return {
        name: random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def normalize(b: xg.Builder, sound: xg.Value) -> xg.Value:
    """Divides each sample by the root mean square of the stream up to it."""
    energy, count = b.state("energy", ()), b.state("count", (), np.int64)
    # These start before the chunk, so that they have a last element even if it is empty.
    energies = energy[None].concatenate(sound.square()).cumsum()
    counts = count + b.arange(sound.shape[0] + 1)
    b.update(energy, energies[-1])
    b.update(count, counts[-1])
    return sound * (energies[1:] / counts[1:].astype(np.float32) + 1e-6).rsqrt()


def causal_convolution(b: xg.Builder, x: xg.Value, filters: np.ndarray, dilation: int) -> xg.Value:
    """A state starts as zeros, so it is also the padding before the first sample."""
    reach = (TAPS - 1) * dilation
    recent = b.state(f"recent{dilation}", (1, reach, CHANNELS))
    window = recent.concatenate(x, axis=1)
    b.update(recent, window[:, -reach:])
    return window.conv1d(filters, dilation=dilation)


def detector(weights: dict[str, np.ndarray]) -> xg.Graph:
    b = xg.Builder()
    x = normalize(b, b.input("sound", ("n",)))[None, :, None].fully_connected(weights["in"])
    for dilation in DILATIONS:
        y = causal_convolution(b, x, weights[f"layer{dilation}"], dilation)
        signal, gate = y.split(2, axis=-1)
        x += signal.tanh() * gate.sigmoid()
    return b.output("activity", x.fully_connected(weights["out"]).sigmoid().flatten()).build()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    random = np.random.default_rng(0)
    seconds = np.arange(RATE) / RATE
    sound = (np.sin(2000 * seconds**2) + random.normal(0, 0.1, RATE)).astype(np.float32)
    chunks = np.split(sound, np.sort(random.choice(np.arange(1, RATE), 99, replace=False)))

    session = xg.Session(detector(random_weights()), device=arguments.device)
    state = session.new_state()
    streamed = np.concatenate([session(chunk, state=state) for chunk in chunks])
    offline = session(sound, state=session.new_state())
    sizes = sorted(map(len, chunks))
    print(f"{len(chunks)} chunks of {sizes[0]} to {sizes[-1]} samples")
    print(f"largest difference from the offline result: {abs(streamed - offline).max():.1e}")


if __name__ == "__main__":
    main()
