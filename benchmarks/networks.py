"""Builds the catalog's networks as PyTorch modules. Runs in the PyTorch environment."""

import importlib

import torch

from benchmarks.catalog import Network


class TextEncoder(torch.nn.Module):
    """Gives a transformers model positional inputs and one output, as the exporters need."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.applies_mask = True

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        options = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        if self.applies_mask:
            options["attention_mask"] = attention_mask
        return self.model(input_ids, **options).last_hidden_state


class OneOutput(torch.nn.Module):
    """Picks one of a model's named outputs."""

    def __init__(self, model: torch.nn.Module, key: str) -> None:
        super().__init__()
        self.model, self.key = model, key

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[self.key]


class FirstOutput(torch.nn.Module):
    """Keeps the first of the results that transformers and diffusers give in a record."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        result = self.model(*inputs)
        return result if isinstance(result, torch.Tensor) else result[0]


class BestScores(FirstOutput):
    """Each class's best score. Rounding may swap two boxes that a detector ranks nearly alike."""

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return super().forward(*inputs).amax(1)


class DetectorHeads(torch.nn.Module):
    """The scores and offsets of all of a torchvision detector's anchors, before any is chosen."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = model.backbone, model.head

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return torch.cat(list(self.head(list(self.backbone(image).values())).values()), -1)


class Decoder(torch.nn.Module):
    """Gives a language model each layer's keys and values as plain inputs and outputs."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        import transformers

        ids, mask, positions, *past = inputs
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(ids, mask, positions, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def build(network: Network, example: tuple[torch.Tensor, ...]) -> torch.nn.Module:
    """Returns the same weights on every call, so that all engines' files agree."""
    torch.manual_seed(0)
    module = _construct(network)
    if not network.pretrained:
        imitate_training(module, torch.randn(4, *example[0].shape[1:]))
    return module.eval().requires_grad_(False)


def _construct(network: Network) -> torch.nn.Module:
    # Each of these libraries takes seconds to import.
    if network.library == "timm":
        import timm

        return timm.create_model(network.name, pretrained=network.pretrained, **network.options)
    if network.library == "torchvision":
        return _from_torchvision(network)
    if network.pretrained:
        return _from_checkpoint(network)

    kind = getattr(importlib.import_module(network.library), network.name)
    if network.library == "diffusers":
        module = kind(**network.options)
    else:
        module = kind(kind.config_class(**network.options))
    # Most start with weights so small that the biases would decide the output.
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d):
            torch.nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
        elif type(layer).__name__ == "NoNorm":
            # MobileBERT only scales its sums of two branches, which would else grow to 1e13.
            torch.nn.init.constant_(layer.weight, 0.75)
    wrapper = BestScores if network.task == "detect" else FirstOutput
    return wrapper(module.get_submodule(network.part))


def _from_torchvision(network: Network) -> torch.nn.Module:
    import torchvision

    options = {"weights": "DEFAULT" if network.pretrained else None, **network.options}
    if network.task is None:
        return torchvision.models.get_model(network.name, **options)
    module = torchvision.models.get_model(network.name, weights_backbone=None, **options)
    return OneOutput(module, "out") if network.task == "segment" else DetectorHeads(module)


def _from_checkpoint(network: Network) -> torch.nn.Module:
    import transformers

    if network.task == "transcribe":
        return OneOutput(transformers.AutoModelForCTC.from_pretrained(network.name), "logits")
    if network.task == "generate":
        return Decoder(
            transformers.AutoModelForCausalLM.from_pretrained(network.name, dtype=torch.float32)
        )
    return TextEncoder(transformers.AutoModel.from_pretrained(network.name))


@torch.no_grad()
def imitate_training(module: torch.nn.Module, images: torch.Tensor) -> None:
    """Makes fresh weights behave like trained ones.

    Exporters drop biases of zero and scales of one, and without batch norm statistics the
    activations shrink layer by layer until the output says nothing about correctness.
    """
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    module.eval()
    norms = [m for m in module.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
        # With inputs centered on its activations, a random network multiplies rounding errors.
        norm.bias += 2
    if norms:
        module(images)
