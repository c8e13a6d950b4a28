"""Downloads, exports or quantizes the file that an engine needs for a model, once."""

import logging
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from benchmarks.catalog import Arrays, HubFile, Model
from benchmarks.paths import CACHE, CHECKOUT
from benchmarks.torch_environment import torch_python

_CALIBRATION_SEEDS = range(1, 9)


class ExportError(Exception):
    """A model could not be converted to an engine's format."""


def model_file(model: Model, suffix: str) -> Path:
    """Returns the model's file in the format that `suffix` names, making it if it is missing."""
    if suffix == ".onnx" and model.same_file_as:
        return model_file(model.same_file_as, suffix)
    return cached_file(f"{model.name}{suffix}", partial(_make, model))


def cached_file(name: str, make: Callable[[Path], None]) -> Path:
    """Returns a file in the cache. If it is missing, `make` writes it first."""
    path = CACHE / name
    if not path.exists():
        logging.getLogger(__name__).info("Preparing %s", path)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Only a finished file reaches the cache, and the exporters' by-products never do.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            draft = Path(scratch) / path.name
            make(draft)
            draft.replace(path)
    return path


def run(*command: object) -> str:
    """Runs a program in the checkout, and returns what it prints."""
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise ExportError(f"{' '.join(words)} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


def calibration_reader(samples: Iterable[Arrays]) -> SimpleNamespace:
    """The samples as ONNX Runtime's quantizer takes them."""
    return SimpleNamespace(get_next=partial(next, iter(samples), None))


def _make(model: Model, path: Path) -> None:
    if path.suffix == ".onnx" and model.published:
        download(model.published, path)
    elif path.suffix == ".onnx" and model.quantized_from:
        _quantize(model.quantized_from, path)
    else:
        _export(model, path)


def download(file: HubFile, path: Path) -> None:
    import huggingface_hub

    shutil.copyfile(huggingface_hub.hf_hub_download(file.repository, file.path), path)


def _export(model: Model, path: Path) -> None:
    run(torch_python(), "-m", "benchmarks.export", model.name, path)


def _quantize(model: Model, path: Path) -> None:
    from onnxruntime import quantization

    # Calibrated on the kind of input that is timed: these files measure speed and rounding
    # error, not accuracy on photographs.
    samples = (model.inputs.sample(seed) for seed in _CALIBRATION_SEEDS)
    quantization.quantize_static(
        model_file(model, ".onnx"),
        path,
        calibration_reader(samples),
        per_channel=True,
        # Unsigned activations with signed weights are what x86's dot product instructions take.
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
