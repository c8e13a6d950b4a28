"""The models that are benchmarked, and the input shapes at which they run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Network:
    """A PyTorch module, from which each engine's file is exported."""

    library: Literal["timm", "torchvision", "transformers", "diffusers"]
    name: str  # Without pretrained weights, that of a class in transformers or diffusers.
    pretrained: bool = True
    # By default, an image model classifies and a text model encodes.
    task: Literal["segment", "transcribe", "generate", "detect"] | None = None
    # Where the architecture differs from the library's defaults.
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    part: str = ""  # The submodule to keep, if not the whole.


@dataclass(frozen=True)
class HubFile:
    """A file published on Hugging Face."""

    repository: str
    path: str


@dataclass(frozen=True)
class Images:
    batch: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.height}x{self.width}"

    def sample(self, seed: int = 0) -> Arrays:
        shape = (self.batch, 3, self.height, self.width)
        return {"image": np.random.default_rng(seed).standard_normal(shape, np.float32)}


@dataclass(frozen=True)
class Tokens:
    batch: int
    length: int
    has_token_types: bool = True

    def __str__(self) -> str:
        return f"{self.batch}x{self.length}"

    def sample(self, seed: int = 0) -> Arrays:
        # BERT's vocabulary keeps its first thousand ids for special and unused tokens.
        ids = np.random.default_rng(seed).integers(1000, 30000, (self.batch, self.length), np.int64)
        arrays = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if self.has_token_types:
            arrays["token_type_ids"] = np.zeros_like(ids)
        return arrays


@dataclass(frozen=True)
class Clip:
    """One recording, at 16,000 samples a second."""

    length: int

    def sample(self, seed: int = 0) -> Arrays:
        return {"audio": np.random.default_rng(seed).standard_normal((1, self.length), np.float32)}


@dataclass(frozen=True)
class Features:
    """Any one float input, such as a spectrogram, a video or an image's latents."""

    shape: tuple[int, ...]

    def __str__(self) -> str:
        return "x".join(map(str, self.shape))

    def sample(self, seed: int = 0) -> Arrays:
        return {"features": np.random.default_rng(seed).standard_normal(self.shape, np.float32)}


@dataclass(frozen=True)
class NoisyImages(Features):
    """One step of a diffusion model, which may attend to an encoded text."""

    text: tuple[int, int] | None = None

    def sample(self, seed: int = 0) -> Arrays:
        batch = self.shape[0]
        arrays = super().sample(seed) | {"timestep": np.full(batch, 20, np.float32)}
        if self.text:
            arrays["text"] = Features((batch, *self.text)).sample(seed + 1)["features"]
        return arrays


@dataclass(frozen=True)
class Prompt:
    """New tokens for a decoder, with the keys and values of the `past` tokens before them."""

    length: int
    layers: int
    heads: int
    head_size: int
    past: int = 0

    def past_names(self) -> list[str]:
        layers = range(self.layers)
        return [f"past_key_values.{i}.{part}" for i in layers for part in ("key", "value")]

    def sample(self, seed: int = 0) -> Arrays:
        ids = Tokens(1, self.length).sample(seed)["input_ids"]
        shape = (1, self.heads, self.past, self.head_size)
        past = {name: np.zeros(shape, np.float32) for name in self.past_names()}
        return decoder_inputs(ids, self.past) | past


def decoder_inputs(ids: np.ndarray, past: int) -> Arrays:
    """What a decoder takes, besides the keys and values, to read `ids` after `past` tokens."""
    total = past + ids.shape[1]
    return {
        "input_ids": ids,
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(past, total)[None],
    }


@dataclass(frozen=True)
class Model:
    """One row of the results: a network at one input shape."""

    name: str
    inputs: Images | Tokens | Clip | Features | Prompt
    # Without a network, only the engines that read ONNX can run the model.
    network: Network | None = None
    # Where the ONNX file comes from, if it is not exported from the network.
    published: HubFile | None = None
    same_file_as: "Model | None" = None
    quantized_from: "Model | None" = None
    # Whether TorchScript's tracer exports the ONNX file, which is far quicker than torch.export.
    traced: bool = False
    # For each input, the axes that the ONNX export leaves dynamic, and their names.
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict, hash=False)

    def exists_as(self, suffix: str) -> bool:
        return suffix == ".onnx" or self.network is not None


def _timm(name: str, architecture: str, inputs: Images) -> Model:
    return Model(name, inputs, Network("timm", architecture))


_RESNET50 = _timm("resnet50", "resnet50.a1_in1k", Images(1, 224, 224))
_MOBILENETV2 = _timm("mobilenetv2", "mobilenetv2_100.ra_in1k", Images(1, 224, 224))
_MINILM = Model(
    "minilm",
    Tokens(1, 128),
    Network("transformers", "sentence-transformers/all-MiniLM-L6-v2"),
    published=HubFile("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
)

SUITES: dict[str, tuple[Model, ...]] = {
    "main": (
        _timm("resnet18", "resnet18.a1_in1k", Images(1, 224, 224)),
        _RESNET50,
        _MOBILENETV2,
        _timm("efficientnet_b0", "efficientnet_b0.ra_in1k", Images(1, 224, 224)),
        _MINILM,
    ),
    "short": (Model("minilm_16", Tokens(1, 16), _MINILM.network, same_file_as=_MINILM),),
    "int8": (
        Model("resnet50_int8", _RESNET50.inputs, quantized_from=_RESNET50),
        Model("mobilenetv2_int8", _MOBILENETV2.inputs, quantized_from=_MOBILENETV2),
        Model(
            "minilm_int8",
            _MINILM.inputs,
            published=HubFile("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
            quantized_from=_MINILM,
        ),
    ),
}

MODELS: dict[str, Model] = {model.name: model for suite in SUITES.values() for model in suite}


@dataclass(frozen=True)
class Untrained:
    """A network that is built on the spot: one of torchvision's, or a BERT."""

    architecture: str
    # Where it is a BERT, how it differs from BERT-base.
    configuration: Mapping[str, int] | None = None
    has_int8: bool = False

    def inputs(self, batch: int) -> Images | Tokens:
        return Images(batch, 224, 224) if self.configuration is None else Tokens(batch, 128)


UNTRAINED = {
    "resnet18": Untrained("resnet18"),
    "resnet50": Untrained("resnet50", has_int8=True),
    "mobilenetv2": Untrained("mobilenet_v2"),
    "mobilenetv3": Untrained("mobilenet_v3_large"),
    "efficientnet_b0": Untrained("efficientnet_b0"),
    "convnext_t": Untrained("convnext_tiny"),
    "vit_b16": Untrained("vit_b_16"),
    "minilm": Untrained(
        "bert", {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    ),
    "bert_base": Untrained("bert", {}, has_int8=True),
}

_ANY_IMAGE = {"image": {2: "height", 3: "width"}}
SMOLLM2_PROMPT = Prompt(8, layers=30, heads=3, head_size=64)

# Exported for `traffic`. Their inputs here are only the examples that the exporter traces.
DYNAMIC_MODELS: dict[str, Model] = {
    model.name: model
    for model in (
        Model(
            "resnet18_dynamic",
            Images(1, 224, 256),
            MODELS["resnet18"].network,
            dynamic_axes=_ANY_IMAGE,
        ),
        Model(
            "lraspp_dynamic",
            Images(1, 224, 256),
            Network("torchvision", "lraspp_mobilenet_v3_large", pretrained=False, task="segment"),
            dynamic_axes=_ANY_IMAGE,
        ),
        Model(
            "wav2vec2_dynamic",
            Clip(16_000),
            Network("transformers", "facebook/wav2vec2-base-960h", task="transcribe"),
            dynamic_axes={"audio": {1: "samples"}},
        ),
        Model(
            "smollm2_dynamic",
            replace(SMOLLM2_PROMPT, past=5),
            Network("transformers", "HuggingFaceTB/SmolLM2-135M-Instruct", task="generate"),
            dynamic_axes={
                "input_ids": {1: "tokens"},
                "attention_mask": {1: "total"},
                "position_ids": {1: "tokens"},
                **{name: {2: "past"} for name in SMOLLM2_PROMPT.past_names()},
            },
        ),
    )
}
