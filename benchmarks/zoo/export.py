"""Exports one model of the zoo in the way that its makers describe. Runs in the zoo's environment.

python -m benchmarks.zoo.export MODEL DESTINATION
"""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.networks import OneOutput, imitate_training
from benchmarks.zoo.images import patchwork


def _trace(
    module: torch.nn.Module,
    inputs: Mapping[str, torch.Tensor],
    axes: Mapping[int, str],
    path: Path,
) -> None:
    """Exports by tracing, which is how nearly all published files were made."""
    torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        dynamic_axes=dict.fromkeys(inputs, axes),
        opset_version=17,
        dynamo=False,
    )


@torch.no_grad()
def _imitate_detector(module: torch.nn.Module, scorers: list[torch.nn.Module], mean: float) -> None:
    """Gives fresh weights a trained detector's scores, so that post-processing has its usual work.

    `scorers` are the layers that give the classes' logits. Each then gives this mean and a
    deviation of 1.
    """

    def standardize(layer: torch.nn.Conv2d, _: object, logits: torch.Tensor) -> None:
        deviation = logits.std((0, 2, 3))
        layer.weight /= deviation.view(-1, 1, 1, 1)
        layer.bias.copy_((layer.bias - logits.mean((0, 2, 3))) / deviation + mean)

    images = torch.from_numpy(patchwork(np.random.default_rng(0), (8, 384, 512)))
    hooks = [layer.register_forward_hook(standardize) for layer in scorers]
    imitate_training(module, images)
    for hook in hooks:
        hook.remove()


def yolo(architecture: str, path: Path, *, nms: bool) -> None:
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    from ultralytics import YOLO

    os.chdir(path.parent)  # It writes to the working folder.
    detector = YOLO(f"{architecture}.yaml")
    head = detector.model.model[-1]
    scorers = [branch[-1] for branch in (head.cv3 if nms else head.one2one_cv3)]
    _imitate_detector(detector.model, scorers, mean=-4.6)
    Path(detector.export(format="onnx", dynamic=True, nms=nms)).replace(path)


class _Predictions(torch.nn.Module):
    """A torchvision detector up to its head, since in training the whole of it needs targets."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> object:
        features = self.model.backbone(self.model.transform(images)[0].tensors)
        return self.model.head(list(features.values()))


def ssdlite(path: Path) -> None:
    import torchvision

    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    scorers = [branch[-1] for branch in model.head.classification_head.module_list]
    _imitate_detector(_Predictions(model), scorers, mean=0)
    for layer in scorers:
        layer.bias.data[::91] += 9  # The first of each anchor's classes is the background.
    _trace(model, {"image": torch.rand(1, 3, 480, 640)}, {2: "height", 3: "width"}, path)


class Tagger(torch.nn.Module):
    """Two bidirectional LSTM layers over word embeddings, of the sizes of Flair's taggers."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(30_000, 300)
        self.lstm = torch.nn.LSTM(300, 256, num_layers=2, bidirectional=True, batch_first=True)
        self.tags = torch.nn.Linear(512, 17)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.tags(self.lstm(self.embedding(ids))[0]).log_softmax(-1)


def tagger(path: Path) -> None:
    ids = torch.ones(1, 8, dtype=torch.int64)
    _trace(Tagger(), {"input_ids": ids}, {0: "batch", 1: "tokens"}, path)


def _optimum(repository: str, task: str, folder: Path, **options: object) -> None:
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task, do_validation=False, **options)


def whisper(path: Path) -> None:
    """The encoder and the decoder are two files, so `path` becomes a folder."""
    _optimum("openai/whisper-tiny", "automatic-speech-recognition-with-past", path.parent / "all")
    path.mkdir()
    for name in ("encoder_model.onnx", "decoder_model_merged.onnx"):
        shutil.move(path.parent / "all" / name, path)


def dinov2(path: Path) -> None:
    import transformers

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    image = {"image": torch.rand(1, 3, 224, 252)}
    _trace(
        OneOutput(model, "last_hidden_state"), image, {0: "batch", 2: "height", 3: "width"}, path
    )


def reranker(path: Path) -> None:
    """Level O2 is the highest whose fusions are exact and run on any processor."""
    folder = path.parent / "all"
    _optimum("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification", folder, optimize="O2")
    (folder / "model.onnx").replace(path)


EXPORTERS: dict[str, Callable[[Path], None]] = {
    "yolo11n": partial(yolo, "yolo11n", nms=True),
    "yolo26n": partial(yolo, "yolo26n", nms=False),
    **{export.__name__: export for export in (ssdlite, tagger, whisper, dinov2, reranker)},
}

if __name__ == "__main__":
    torch.manual_seed(0)
    EXPORTERS[sys.argv[1]](Path(sys.argv[2]))
