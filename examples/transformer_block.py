"""Builds a decoder block by hand, checks it against the reference, and profiles it."""

import argparse

import numpy as np

import xgraph as xg

WIDTH, HEADS, HIDDEN = 256, 4, 1024


def random_weights() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    shapes = {
        "qkv": (3 * WIDTH, WIDTH),
        "out": (WIDTH, WIDTH),
        "gate": (HIDDEN, WIDTH),
        "up": (HIDDEN, WIDTH),
        "down": (WIDTH, HIDDEN),
    }
    return {
        name: random.standard_normal(shape, np.float32) / shape[1] ** 0.5
        for name, shape in shapes.items()
    }


def decoder_block(weights: dict[str, np.ndarray]) -> xg.Graph:
    """Causal attention, then a gated feed-forward layer, for any batch size and length."""
    b = xg.Builder()
    x = b.input("x", ("batch", "tokens", WIDTH))
    batch, tokens, _ = x.shape

    query, key, value = (
        part.reshape(batch, tokens, HEADS, WIDTH // HEADS).swapaxes(1, 2)
        for part in x.rms_norm().fully_connected(weights["qkv"]).split(3, axis=-1)
    )
    mixed = query.attention(key, value, causal=True).swapaxes(1, 2).reshape(x.shape)
    x += mixed.fully_connected(weights["out"])

    h = x.rms_norm()
    h = h.fully_connected(weights["gate"]).silu() * h.fully_connected(weights["up"])
    return b.output("y", x + h.fully_connected(weights["down"])).build()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()

    graph = decoder_block(random_weights())
    inputs = xg.random_inputs(graph, {"tokens": arguments.tokens})
    print(xg.compare(graph, inputs, device=arguments.device), end="\n\n")
    print(xg.Session(graph, device=arguments.device).profile(inputs))


if __name__ == "__main__":
    main()
