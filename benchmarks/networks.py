"""Builds the catalog's networks as PyTorch modules. Runs in the PyTorch environment."""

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

        return timm.create_model(network.name, pretrained=network.pretrained)
    if network.library == "torchvision":
        import torchvision

        weights = "DEFAULT" if network.pretrained else None
        if network.task == "segment":
            segmenter = torchvision.models.get_model(
                network.name, weights=weights, weights_backbone=None
            )
            return OneOutput(segmenter, "out")
        return torchvision.models.get_model(network.name, weights=weights)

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
    norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for layer in norms:
        layer.momentum = 1.0
    if norms:
        module.train()(images)
