"""A BERT of MiniLM's size in plain PyTorch, so that a GPU machine has nothing to download."""

import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.catalog import Arrays, Tokens
from benchmarks.engines import Call, Engine, Settings

_LAYERS, _WIDTH, _HEADS = 6, 384, 12
_VOCABULARY, _POSITIONS = 30_522, 512


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(3))
        self.merge = nn.Linear(_WIDTH, _WIDTH)
        self.feed_forward = nn.Sequential(
            nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )
        self.attention_norm, self.output_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        batch, length, _ = x.shape
        heads = (batch, length, _HEADS, _WIDTH // _HEADS)
        q, k, v = (project(x).view(heads).transpose(1, 2) for project in self.projections)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
        x = self.attention_norm(x + self.merge(attended.reshape(batch, length, _WIDTH)))
        return self.output_norm(x + self.feed_forward(x))


class Bert(nn.Module):
    """Every instance has the same random weights."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Embedding(_POSITIONS, _WIDTH)
        self.types = nn.Embedding(2, _WIDTH)
        self.norm = nn.LayerNorm(_WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(_LAYERS))
        self.eval().requires_grad_(False)
        # NumPy's generator, because the exported file may outlive this release of PyTorch.
        random = np.random.default_rng(0)
        for name, parameter in self.named_parameters():
            noise = torch.from_numpy(random.standard_normal(parameter.shape, np.float32))
            parameter.copy_(0.04 * noise + name.endswith("norm.weight"))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        positions = self.positions(torch.arange(ids.shape[1], device=ids.device))
        x = self.norm(self.words(ids) + self.types(types) + positions)
        additive_mask = (1 - mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
        for layer in self.layers:
            x = layer(x, additive_mask)
        return x


def export(path: Path) -> None:
    inputs = Tokens(2, 16).sample()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            Bert(),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in [*inputs, "output"]},
            opset_version=17,
            dynamo=False,  # The other exporter needs more packages.
        )


class TorchEager(Engine):
    """The module itself on CUDA, from host arrays to a host array."""

    name = module = "torch"
    suffix = ".onnx"

    def __init__(self, path: Path, inputs: Arrays, settings: Settings) -> None:
        self.model = Bert().cuda()

    def called(self, inputs: Arrays) -> Call:
        @torch.inference_mode()
        def call() -> np.ndarray:
            tensors = (torch.from_numpy(array).cuda() for array in inputs.values())
            return self.model(*tensors).cpu().numpy()

        return call
