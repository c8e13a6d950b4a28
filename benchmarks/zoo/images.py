"""Pictures for the zoo's models to look at, as [batch, 3, height, width]."""

import numpy as np

Shape = tuple[int, int, int]


def patchwork(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Numbers from 0 to 1. As in a photograph, there is detail at every scale."""
    batch, height, width = shape
    layers = []
    for side in 1, 3, 10, 30, 90:
        colors = random.random((batch, 3, height // side + 1, width // side + 1), np.float32)
        layers.append(colors.repeat(side, 2).repeat(side, 3)[..., :height, :width])
    return np.mean(layers, axis=0)


def page(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Lines of text from -1 to 1, since elsewhere a text detector gives only zeros to compare."""
    from PIL import Image, ImageDraw

    batch, height, width = shape
    sheet = Image.new("L", (width, height), "white")
    lines = (" ".join(map(str, random.integers(10**6, size=8))) for _ in range(height // 40))
    ImageDraw.Draw(sheet).text((8, 8), "\n".join(lines), "black", spacing=16, font_size=20)
    return np.tile(np.asarray(sheet, np.float32) / 127.5 - 1, (batch, 3, 1, 1))
