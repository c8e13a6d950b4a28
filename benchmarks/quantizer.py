"""Compares the error of `xg.quantize` with that of ONNX Runtime's quantizers, on real data."""

import argparse
import logging
import pydoc_data.topics
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import skimage.data
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from PIL import Image
from tokenizers import Tokenizer

import xgraph as xg
from benchmarks.catalog import MODELS, SUITES, Arrays
from benchmarks.measure import relative_error
from benchmarks.prepare import calibration_reader, model_file
from benchmarks.report import print_table

# From scikit-image. Half of them calibrate, and the other half are scored.
PHOTOGRAPHS = (
    "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png coins.png"
    " ihc.png hubble_deep_field.jpg retina.jpg grass.png brick.png"
)


def crops() -> list[Arrays]:
    random, samples = np.random.default_rng(0), []
    for name in PHOTOGRAPHS.split() * 4:
        image = Image.open(Path(skimage.data.__file__).parent / name).convert("RGB")
        side = int(min(image.size) * random.uniform(0.5, 1))
        left, top = (random.integers(size - side + 1) for size in image.size)
        pixels = np.asarray(image.resize((224, 224), box=(left, top, left + side, top + side)))
        scaled = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        samples.append({"image": scaled.transpose(2, 0, 1)[None].astype(np.float32, order="C")})
    return samples


def sentences() -> list[Arrays]:
    """From Python's language reference."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    chosen = [s for s in re.split(r"(?<=\.) ", text) if 40 < len(s) < 200][::20][:64]
    vocabulary = hf_hub_download(MODELS["minilm"].published.repository, "tokenizer.json")
    tokenizer = Tokenizer.from_file(vocabulary).compile()
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        for ids in (np.array([tokenizer.encode(s, padding=None).ids]) for s in chosen)
    ]


def quantize_with_peer(source: Path, scheme: str, samples: list[Arrays], path: Path) -> None:
    """Per channel for int8. For int4, in the form that xgraph uses: symmetric blocks of 32."""
    model = onnx.load(source)
    if scheme == "dynamic-int8":
        quantization.quantize_dynamic(model, path, per_channel=True)
    elif scheme == "int4":
        quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
        quantizer.process()
        onnx.save(quantizer.model.model, path)
    else:
        is_transformer = "input_ids" in samples[0]
        quantization.quantize_static(
            # Scales per channel came with opset 13.
            onnx.version_converter.convert_version(model, 13) if is_transformer else model,
            path,
            calibration_reader(samples),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=["MatMul"] if is_transformer else None,
        )


def peer_outputs(path: Path, samples: list[Arrays]) -> np.ndarray:
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, sample)[0].ravel() for sample in samples])


def errors(source: Path, scheme: str, samples: list[Arrays]) -> list[float]:
    calibration, scored = samples[::2], samples[1::2]
    session = xg.Session(xg.quantize(xg.load(source), scheme, calibration))
    ours = np.concatenate([next(iter(session.run(sample).values())).ravel() for sample in scored])
    with tempfile.TemporaryDirectory() as folder:
        quantize_with_peer(source, scheme, calibration, path := Path(folder) / "peer.onnx")
        theirs = peer_outputs(path, scored)
    expected = peer_outputs(source, scored)
    return [relative_error([actual], [expected]) for actual in (ours, theirs)]


def main() -> None:
    names = [model.name for model in SUITES["main"]]
    parser = argparse.ArgumentParser("python -m benchmarks.quantizer", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = [["model", "scheme", "xgraph", "onnxruntime"]]
    for name in arguments.models:
        source = model_file(MODELS[name], ".onnx")
        samples = sentences() if name == "minilm" else crops()
        for scheme in ["int8", "dynamic-int8", "int4"] if name == "minilm" else ["int8"]:
            rows.append([name, scheme, *(f"{e:.3f}" for e in errors(source, scheme, samples))])
    print_table("Relative error (by norm) of the first output against float32", rows)


if __name__ == "__main__":
    main()
