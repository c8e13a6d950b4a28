"""Turns an ONNX classifier into a graph from RGB bytes to image features, and saves that.

The model must take one normalized image [batch, 3, height, width], as those of torchvision and timm
do. Netron shows the name of the tensor before its head, which is often a Flatten's output.
"""

import argparse
from pathlib import Path

import numpy as np

import xgraph as xg

MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32) * 255


def feature_extractor(classifier: xg.Graph, before_head: str) -> xg.Graph:
    """From pixels [batch, height, width, 3], of any size, to features of length 1."""
    backbone = classifier.extract(outputs=[before_head])
    batch, _, *size = backbone.inputs[0].shape

    b = xg.Builder()
    pixels = b.input("pixels", (batch, "rows", "columns", 3), np.uint8)
    with b.scope("prepare"):
        image = (pixels.astype(np.float32) - MEAN) / DEVIATION
        if all(isinstance(length, int) for length in size):
            image = image.resize_bilinear(size)
    with b.scope("backbone"):
        features = backbone(image.transpose(0, 3, 1, 2))
    features = features.reshape(batch, -1)
    return b.output("features", features / features.square().sum(1, keepdims=True).sqrt()).build()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("before_head", help="the name of the tensor that holds the features")
    parser.add_argument("--output", type=Path, default="features.xg")
    arguments = parser.parse_args()

    graph = feature_extractor(xg.load(arguments.model), arguments.before_head)
    graph.save(arguments.output)
    print(f"saved {graph} as {arguments.output}")
    inputs = xg.random_inputs(graph, {"rows": 480, "columns": 640})
    print(xg.Session(graph).profile(inputs).by_scope(depth=2))


if __name__ == "__main__":
    main()
