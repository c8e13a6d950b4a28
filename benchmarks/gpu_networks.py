"""Networks with seeded random weights, for machines that can download none. It needs PyTorch.

python -m benchmarks.gpu_networks NAME FOLDER [int8] writes the files of one of them.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import xgraph as xg
from benchmarks.catalog import UNTRAINED
from benchmarks.networks import TextEncoder, imitate_training

_SAMPLES = 3


def build(name: str) -> torch.nn.Module:
    """Returns the same weights on every call."""
    torch.manual_seed(0)
    network = UNTRAINED[name]
    if network.configuration is not None:
        import transformers

        config = transformers.BertConfig(**network.configuration)
        module = TextEncoder(transformers.BertModel(config, add_pooling_layer=False))
    else:
        import torchvision

        module = torchvision.models.get_model(network.architecture)
    module.requires_grad_(False)
    _condition(module)
    imitate_training(module, torch.randn(2, 3, 224, 224))
    return module.eval()


def _condition(module: torch.nn.Module) -> None:
    """Lets every layer affect the output, and none magnify the rounding errors before it."""
    for name, parameter in module.named_parameters():
        if name.endswith("layer_scale"):
            parameter.fill_(0.2)
        elif parameter.ndim > 1 and not parameter.any():
            parameter.normal_(std=0.02)
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # A deep network that cuts off half of each layer's activations is chaotic.
            layer.bias.fill_(1)


def write(name: str, folder: Path, int8: bool = False) -> None:
    """Writes the graph, with a dynamic batch, and a few inputs with PyTorch's output for them."""
    module, inputs = build(name), UNTRAINED[name].inputs(_SAMPLES).sample()
    tensors = tuple(map(torch.from_numpy, inputs.values()))
    shapes = [{0: torch.export.Dim("batch", max=1024)}] * len(tensors)
    graph = xg.load(torch.export.export(module, tensors, dynamic_shapes=shapes))
    graph.save(folder / f"{name}.xg")
    named = {port.name: array for port, array in zip(graph.inputs, inputs.values(), strict=True)}
    if int8:
        xg.quantize(graph, "int8", [named], progress=False).save(folder / f"{name}_int8.xg")
    np.savez(folder / f"{name}.npz", **named, expected=module(*tensors).numpy())


if __name__ == "__main__":
    torch.set_num_threads(2)  # The networks are written side by side.
    write(sys.argv[1], Path(sys.argv[2]), "int8" in sys.argv[3:])
