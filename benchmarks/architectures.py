"""The architectures of the sweep, each with random weights and at two sizes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from benchmarks.catalog import Features, Images, Model, Network, NoisyImages, Tokens

Inputs = Images | Tokens | Features


def _rows(
    name: str, network: Network, sizes: Sequence[Inputs], *, dynamic: bool = True
) -> list[Model]:
    """A model for each size. With `dynamic`, one file serves both, else each has its own."""
    first, second = (Model(f"{name}_{size}", size, network, traced=True) for size in sizes)
    if not dynamic:
        return [first, second]
    one, other = (size.sample() for size in sizes)
    axes = {
        key: {i: f"axis{i}" for i, n in enumerate(array.shape) if n != other[key].shape[i]}
        for key, array in one.items()
    }
    first = replace(first, dynamic_axes=axes)
    return [first, replace(second, same_file_as=first)]


def _timm(name: str, *sizes: Inputs, dynamic: bool = True) -> list[Model]:
    return _rows(name, Network("timm", name, pretrained=False), sizes, dynamic=dynamic)


def _torchvision(
    name: str, *sizes: Inputs, task: Literal["segment", "detect"] | None = None, **options: Any
) -> list[Model]:
    return _rows(name, Network("torchvision", name, False, task, options), sizes)


def _transformers(
    name: str, kind: str, *sizes: Inputs, part: str = "", dynamic: bool = True, **options: Any
) -> list[Model]:
    task: Any = "detect" if kind.endswith("ObjectDetection") else None
    return _rows(
        name, Network("transformers", kind, False, task, options, part), sizes, dynamic=dynamic
    )


def _diffusers(name: str, kind: str, *sizes: Inputs, part: str = "", **options: Any) -> list[Model]:
    network = Network("diffusers", kind, pretrained=False, options=options, part=part)
    return _rows(name, network, sizes)


def _square(side: int, batch: int = 1) -> Images:
    return Images(batch, side, side)


def _text(batch: int, length: int) -> Tokens:
    return Tokens(batch, length, has_token_types=False)


def _encoder(layers: int, width: int, heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": 4 * width,
    }


_RESNET18 = {
    "model_type": "resnet",
    "layer_type": "basic",
    "depths": [2, 2, 2, 2],
    "hidden_sizes": [64, 128, 256, 512],
}
_STAGES = ["stage1", "stage2", "stage3", "stage4"]

_CONVOLUTIONAL = [
    _torchvision("squeezenet1_1", _square(227), _square(160, 4)),
    _torchvision("densenet121", _square(224), _square(128)),
    _torchvision("mobilenet_v3_large", _square(224), _square(256, 2)),
    _torchvision("regnet_y_400mf", _square(224), _square(160, 4)),
    _torchvision("shufflenet_v2_x1_0", _square(224), _square(320)),
    _torchvision("googlenet", _square(224), _square(160, 2), aux_logits=False, init_weights=True),
    _timm("resnext26ts", _square(256), _square(160)),
    _timm("res2net50_26w_4s", _square(224), _square(128)),
    _timm("resnest14d", _square(224), _square(128, 2)),
    _timm("hrnet_w18_small", _square(224), _square(320)),
    _timm("convnext_atto", _square(224), _square(288, 2)),
    _timm("convnextv2_femto", _square(224), _square(320)),
    _timm("tf_efficientnetv2_b0", _square(224), _square(288), dynamic=False),
    _timm("mobilenetv4_conv_small", _square(224), _square(256, 4)),
    _timm("ghostnetv2_100", _square(224), _square(320)),
    _timm("mixnet_s", _square(224), _square(160, 2)),
    _timm("rexnet_100", _square(224), _square(320)),
    _timm("inception_next_atto", _square(224), _square(288)),
    _timm("poolformer_s12", _square(224), _square(160)),
]
_VISION_TRANSFORMERS = [
    _timm("deit_tiny_patch16_224", _square(224), _square(224, 3)),
    _timm("swin_tiny_patch4_window7_224", _square(224), _square(224, 2)),
    _timm("mobilevit_xs", _square(256), _square(192, 2), dynamic=False),
    _timm("levit_128s", _square(224), _square(224, 4)),
    _timm("maxvit_pico_rw_256", _square(256), _square(256, 2)),
    _timm("edgenext_xx_small", _square(256), _square(320), dynamic=False),
    _timm("efficientformer_l1", _square(224), _square(224, 2)),
    _timm("pvt_v2_b0", _square(224), _square(320)),
    _timm("efficientvit_b1", _square(224), _square(288)),
    _timm("xcit_nano_12_p16_224", _square(224), _square(320)),
]
_SEGMENTERS = [
    _torchvision("deeplabv3_mobilenet_v3_large", _square(256), Images(1, 384, 512), task="segment"),
    _torchvision("lraspp_mobilenet_v3_large", _square(256), _square(520), task="segment"),
    _transformers(
        "segformer_b0", "SegformerForSemanticSegmentation", _square(256), _square(384),
        num_labels=150,
    ),
    _transformers(
        "depth_anything_small", "DepthAnythingForDepthEstimation", _square(140), _square(196),
        dynamic=False,
    ),
]  # fmt: skip
_DETECTORS = [
    _torchvision("ssdlite320_mobilenet_v3_large", _square(320), _square(320, 2), task="detect"),
    _torchvision("fcos_resnet50_fpn", _square(128), Images(1, 160, 224), task="detect"),
    _transformers(
        "detr_resnet18", "DetrForObjectDetection", _square(256), Images(1, 320, 416),
        backbone_config=_RESNET18 | {"out_features": _STAGES[3:]}, num_labels=91,
    ),
    _transformers(
        "rt_detr_resnet18", "RTDetrForObjectDetection", _square(192), _square(320), dynamic=False,
        backbone_config=_RESNET18 | {"model_type": "rt_detr_resnet", "out_features": _STAGES[1:]},
        encoder_in_channels=[128, 256, 512], hidden_expansion=0.5, decoder_layers=3, num_labels=80,
    ),
]  # fmt: skip
_AUDIO = [
    _transformers(
        "distilhubert", "HubertModel", Features((1, 16_000)), Features((1, 40_000)),
        num_hidden_layers=2,
    ),
    _transformers(
        "whisper_tiny_encoder", "WhisperModel", Features((1, 80, 1000)), Features((2, 80, 1000)),
        part="encoder", max_source_positions=500,
    ),
    _transformers(
        "conformer", "Wav2Vec2BertModel", Features((1, 100, 160)), Features((1, 400, 160)),
        **_encoder(6, 256, 4),
    ),
    _transformers("hifigan", "SpeechT5HifiGan", Features((1, 12, 80)), Features((1, 40, 80))),
    _transformers(
        "encodec_decoder", "EncodecModel", Features((1, 128, 40)), Features((1, 128, 150)),
        part="decoder", dynamic=False,
    ),
]  # fmt: skip
_GENERATORS = [
    _diffusers(
        "ddpm_unet", "UNet2DModel", NoisyImages((1, 3, 32, 32)), NoisyImages((1, 3, 64, 64)),
        block_out_channels=(64, 128, 128, 256), attention_head_dim=32,
    ),
    _diffusers(
        "text_to_image_unet", "UNet2DConditionModel",
        NoisyImages((1, 4, 32, 32), (77, 512)), NoisyImages((2, 4, 40, 40), (77, 512)),
        block_out_channels=(64, 128, 256, 256), cross_attention_dim=512, attention_head_dim=2,
        layers_per_block=1,
    ),
    _diffusers(
        "vae_decoder", "AutoencoderKL", Features((1, 4, 16, 16)), Features((1, 4, 24, 32)),
        part="decoder", block_out_channels=(64, 128, 256),
        down_block_types=("DownEncoderBlock2D",) * 3, up_block_types=("UpDecoderBlock2D",) * 3,
    ),
    _diffusers(
        "taesd_decoder", "AutoencoderTiny", Features((1, 4, 12, 12)), Features((1, 4, 16, 24)),
        part="decoder",
    ),
    _transformers(
        "swin2sr_lightweight", "Swin2SRForImageSuperResolution", _square(32), Images(1, 48, 64),
        dynamic=False, embed_dim=60, depths=[6] * 4, num_heads=[6] * 4,
        upsampler="pixelshuffledirect",
    ),
]  # fmt: skip
_TEXT = [
    _transformers("distilbert", "DistilBertModel", _text(1, 128), _text(2, 24)),
    _transformers("mobilebert", "MobileBertModel", _text(1, 128), _text(1, 32)),
    _transformers(
        "deberta_v3", "DebertaV2Model", _text(1, 128), _text(4, 48), **_encoder(6, 384, 6),
        vocab_size=30_000, relative_attention=True, position_buckets=256, share_att_key=True,
        pos_att_type=["p2c", "c2p"], norm_rel_ebd="layer_norm", position_biased_input=False,
    ),
    _transformers("t5_small_encoder", "T5EncoderModel", _text(1, 256), _text(2, 32)),
    _transformers(
        "modernbert", "ModernBertModel", _text(1, 384), _text(2, 40), **_encoder(6, 384, 6)
    ),
]  # fmt: skip

_FAMILIES = (
    _CONVOLUTIONAL, _VISION_TRANSFORMERS, _SEGMENTERS, _DETECTORS, _AUDIO, _GENERATORS, _TEXT
)  # fmt: skip
SWEEP: dict[str, Model] = {
    model.name: model for family in _FAMILIES for rows in family for model in rows
}
