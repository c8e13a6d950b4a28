"""Finds objects in photographs. One graph resizes the bytes, runs DETR and chooses the boxes.

The weights are facebook/detr-resnet-50 (Nicolas Carion et al., Apache 2.0), from Hugging Face.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import xgraph as xg

REPOSITORY = "facebook/detr-resnet-50"
MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32) * 255
WIDTH, HEADS, LAYERS = 256, 8, 6

Weights = dict[str, np.ndarray]


def resnet50(w: Weights, x: xg.Value) -> xg.Value:
    def conv(x: xg.Value, name: str, norm: str, stride: int = 1) -> xg.Value:
        name, norm = (f"backbone.conv_encoder.model.{part}" for part in (name, norm))
        filters = w[f"{name}.weight"].transpose(0, 2, 3, 1)
        scale = w[f"{norm}.weight"] / np.sqrt(w[f"{norm}.running_var"] + 1e-5)
        shift = w[f"{norm}.bias"] - w[f"{norm}.running_mean"] * scale
        return x.conv2d(filters, stride=stride, padding=filters.shape[1] // 2) * scale + shift

    x = conv(x, "conv1", "bn1", 2).relu().max_pool2d(3, stride=2, padding=1)
    for stage, blocks in enumerate([3, 4, 6, 3], 1):
        for block in range(blocks):
            name, stride, y = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1, x
            for i in 1, 2, 3:
                y = conv(y, f"{name}.conv{i}", f"{name}.bn{i}", stride if i == 2 else 1)
                y = y.relu() if i < 3 else y
            if not block:
                x = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = (x + y).relu()
    return x.fully_connected(w["input_projection.weight"][..., 0, 0], w["input_projection.bias"])


def positions(b: xg.Builder, features: xg.Value) -> xg.Value:
    """Sines and cosines of each pixel's row, and then of its column."""
    rates = (2 * np.pi / 1e4 ** np.linspace(0, 1, WIDTH // 4, endpoint=False)).astype(np.float32)
    waves = []
    for size, shape in zip(
        features.shape[1:3], [(-1, 1, WIDTH // 2), (-1, WIDTH // 2)], strict=True
    ):
        angles = b.arange(1, size + 1).astype(np.float32)[:, None] / size * rates
        wave = b.stack([angles.sin(), angles.cos()], axis=-1).reshape(shape)
        waves.append(wave.broadcast_to((*features.shape[1:3], WIDTH // 2)))
    return b.concatenate(waves, axis=-1).reshape(-1, WIDTH)


def detr(w: Weights, b: xg.Builder, image: xg.Value) -> tuple[xg.Value, xg.Value]:
    """For each of 100 queries: its classes' logits, and its center and size as fractions."""

    def dense(x: xg.Value, name: str) -> xg.Value:
        return x.fully_connected(w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x: xg.Value, name: str) -> xg.Value:
        return x.layer_norm(w[f"{name}.weight"], w[f"{name}.bias"])

    def attend(x: xg.Value, name: str, *sources: xg.Value) -> xg.Value:
        q, k, v = (
            dense(source, f"{name}.{role}_proj")
            .reshape(1, -1, HEADS, WIDTH // HEADS)
            .swapaxes(1, 2)
            for role, source in zip("qkv", sources, strict=True)
        )
        mixed = q.attention(k, v).swapaxes(1, 2).reshape(-1, WIDTH)
        return norm(x + dense(mixed, f"{name}.out_proj"), f"{name}_layer_norm")

    def feed_forward(x: xg.Value, name: str) -> xg.Value:
        y = dense(dense(x, f"{name}.fc1").relu(), f"{name}.fc2")
        return norm(x + y, f"{name}.final_layer_norm")

    features = resnet50(w, image)
    memory, places = features.reshape(-1, WIDTH), positions(b, features)
    for name in (f"encoder.layers.{i}" for i in range(LAYERS)):
        keys = memory + places
        memory = feed_forward(attend(memory, f"{name}.self_attn", keys, keys, memory), name)
    queries, keys = w["query_position_embeddings.weight"], memory + places
    x = b.constant(np.zeros_like(queries))
    for name in (f"decoder.layers.{i}" for i in range(LAYERS)):
        x = attend(x, f"{name}.self_attn", x + queries, x + queries, x)
        x = feed_forward(attend(x, f"{name}.encoder_attn", x + queries, keys, memory), name)
    x = norm(x, "decoder.layernorm")
    hidden = dense(dense(x, "bbox_predictor.layers.0").relu(), "bbox_predictor.layers.1").relu()
    return dense(x, "class_labels_classifier"), dense(hidden, "bbox_predictor.layers.2").sigmoid()


def detector(side: int = 800) -> xg.Graph:
    """From RGB bytes [height, width, 3] to boxes [x1, y1, x2, y2] with their classes and scores."""
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {name.removeprefix("model."): array for name, array in stored.items()}
    b = xg.Builder()
    photo = b.input("photo", ("height", "width", 3), np.uint8)
    threshold = b.input("threshold", ())
    height, width, _ = photo.shape
    # The two sides keep their ratio, and `side` becomes their mean.
    size = [2 * side * length // (height + width) for length in (height, width)]
    image = photo[None].resize_bilinear(size, antialias=True).astype(np.float32)
    logits, centered = detr(weights, b, (image - MEAN) / DEVIATION)

    scores = logits.softmax()[:, :-1].T  # The last class is "no object".
    kept = centered.non_max_suppression(scores, 0.7, score_threshold=threshold, centered=True)
    classes, queries = kept[:, 0], kept[:, 1]
    extent = b.stack([width, height]).astype(np.float32)
    centers, sizes = (half * extent for half in centered[queries].split(2, axis=1))
    b.output("boxes", b.concatenate([centers - sizes / 2, centers + sizes / 2], axis=1))
    return b.output("classes", classes).output("scores", scores[classes, queries]).build()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--side", type=int, default=800, help="the size that the model sees")
    parser.add_argument("--threshold", type=float, default=0.8, help="the least score to report")
    arguments = parser.parse_args()

    names = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())["id2label"]
    session = xg.Session(detector(arguments.side), device=arguments.device)
    for path in arguments.images:
        with Image.open(path) as image:
            photo = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
        for box, kind, score in zip(*session(photo, arguments.threshold), strict=True):
            print(f"{path.name}  {score:6.1%}  {names[str(kind)]}  {box.round().astype(int)}")


if __name__ == "__main__":
    main()
