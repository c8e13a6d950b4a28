"""Names what is in photographs, with a ResNet-18 built from published weights.

The weights are timm/resnet18.a1_in1k (Ross Wightman et al., Apache 2.0), from Hugging Face.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import xgraph as xg

SIZE = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32) * 255


def resnet18() -> xg.Graph:
    """From RGB bytes [batch, height, width, 3] to the probabilities of ImageNet's classes."""
    state = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def conv(x: xg.Value, name: str, norm: str, stride: int = 1) -> xg.Value:
        filters = state[f"{name}.weight"].transpose(0, 2, 3, 1)  # PyTorch has [out, in, kh, kw].
        scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
        shift = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * scale
        return x.conv2d(filters, stride=stride, padding=filters.shape[1] // 2) * scale + shift

    def block(x: xg.Value, name: str, stride: int) -> xg.Value:
        y = conv(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        y = conv(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return (x + y).relu()

    b = xg.Builder()
    pixels = b.input("pixels", ("batch", SIZE, SIZE, 3), np.uint8)
    x = (pixels.astype(np.float32) - MEAN) / DEVIATION
    x = conv(x, "conv1", "bn1", 2).relu().max_pool2d(3, stride=2, padding=1)
    for stage, stride in enumerate([1, 2, 2, 2], 1):
        x = block(block(x, f"layer{stage}.0", stride), f"layer{stage}.1", 1)
    logits = x.global_avg_pool2d().fully_connected(state["fc.weight"], state["fc.bias"])
    return b.output("probs", logits.softmax()).build()


def class_names() -> dict[str, str]:
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    return json.loads(config.read_bytes())["id2label"]


def read_image(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    return np.asarray(ImageOps.fit(upright, (SIZE, SIZE)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--int8", action="store_true", help="quantize, calibrating on the images")
    parser.add_argument("--save", type=Path, metavar="FILE.xg", help="also write the graph")
    arguments = parser.parse_args()

    graph, names = resnet18(), class_names()
    samples = [{"pixels": read_image(path)[None]} for path in arguments.images]
    if arguments.int8:
        graph = xg.quantize(graph, "int8", samples)
    if arguments.save:
        graph.save(arguments.save)
    session = xg.Session(graph, device=arguments.device)
    for path, sample in zip(arguments.images, samples, strict=True):
        probs = session.run(sample)["probs"][0]
        for index in np.argsort(-probs)[:3]:
            print(f"{path.name}  {probs[index]:6.1%}  {names[str(index)]}")


if __name__ == "__main__":
    main()
