"""Takes timm and transformers architectures from a module to a session, and checks the results.

It needs `torch`, `timm` and `transformers`. The weights are random, and deep models are cut short.
"""

import argparse
import sys
import time
import traceback
import warnings

import numpy as np
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import xgraph as xg
from xgraph.torch_backend import backend

TOLERANCE = 1e-4

#: Each architecture's settings, and the side of its image.
TIMM = {
    "resnet18": ({}, 64),
    "resnext50_32x4d": ({"layers": (1, 1, 1, 1)}, 64),
    "resnest14d": ({}, 64),
    "res2net50_26w_4s": ({"layers": (1, 1, 1, 1)}, 64),
    "resnetv2_50x1_bit": ({}, 64),
    "densenet121": ({"block_config": (2, 2, 2, 2)}, 64),
    "vgg11_bn": ({}, 64),
    "inception_v3": ({}, 107),
    "mobilenetv3_small_100": ({}, 64),
    "mobilenetv4_conv_small": ({}, 64),
    "tf_efficientnet_b0": ({}, 65),
    "regnety_002": ({}, 64),
    "ghostnetv2_100": ({}, 64),
    "nf_regnet_b0": ({}, 64),
    "repvgg_a0": ({}, 64),
    "convnext_atto": ({}, 64),
    "convnextv2_atto": ({}, 64),
    "vit_tiny_patch16_224": ({"depth": 2}, 224),
    "deit_tiny_distilled_patch16_224": ({"depth": 2}, 224),
    "beit_base_patch16_224": ({"depth": 1}, 224),
    "eva02_tiny_patch14_224": ({"depth": 2}, 224),
    "cait_xxs24_224": ({"depth": 2}, 224),
    "xcit_nano_12_p16_224": ({"depth": 2}, 224),
    "swin_tiny_patch4_window7_224": ({"depths": (2, 2, 1, 1)}, 224),
    "swinv2_tiny_window8_256": ({"depths": (2, 2, 1, 1)}, 256),
    "maxvit_pico_rw_256": ({"depths": (1, 1, 1, 1)}, 256),
    "pvt_v2_b0": ({"depths": (1, 1, 1, 1)}, 96),
    "levit_128s": ({"depth": (1, 1, 1)}, 224),
    "mobilevit_xxs": ({}, 128),
    "efficientvit_b0": ({}, 128),
    "edgenext_xx_small": ({}, 96),
    "poolformer_s12": ({}, 64),
    "mixer_s16_224": ({}, 224),
    "crossvit_tiny_240": ({}, 224),
    "volo_d1_224": ({}, 224),
    "halonet26t": ({}, 256),
}

_SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
_TEXT = {**_SMALL, "vocab_size": 500, "pad_token_id": 0}
_WIDE = {**_TEXT, "intermediate_size": 128}
_DECODER = {**_WIDE, "num_key_value_heads": 2}
_SEQ2SEQ = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 96, "vocab_size": 500}
_SEQ2SEQ |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "pad_token_id": 0}
_AUDIO = {**_WIDE, "conv_dim": (32,) * 7}

#: Each model type's kind of input, and its settings.
TRANSFORMERS = {
    "bert": ("text", _WIDE),
    "roberta": ("text", _WIDE),
    "distilbert": ("text", _TEXT),
    "albert": ("text", _WIDE),
    "electra": ("text", _WIDE),
    "mpnet": ("text", _WIDE),
    "deberta-v2": ("text", {**_WIDE, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "modernbert": ("text", {**_WIDE, "local_attention": 8}),
    "gpt2": ("text", _TEXT),
    "gpt_neox": ("text", _WIDE),
    "gptj": ("text", {**_TEXT, "rotary_dim": 8}),
    "opt": ("text", {**_TEXT, "word_embed_proj_dim": 64}),
    "bloom": ("text", _TEXT),
    "falcon": ("text", _TEXT),
    "llama": ("text", _DECODER),
    "mistral": ("text", {**_DECODER, "sliding_window": 8}),
    "mixtral": ("text", _DECODER),
    "qwen3": ("text", _DECODER),
    "gemma2": ("text", _DECODER),
    "phi3": ("text", _DECODER),
    "t5": ("translation", {"num_layers": 1, "d_model": 64, "d_ff": 128, "vocab_size": 500}),
    "bart": ("translation", _SEQ2SEQ),
    "whisper": ("transcription", {**_SEQ2SEQ, "max_source_positions": 50}),
    "wav2vec2": ("audio", _AUDIO),
    "wavlm": ("audio", _AUDIO),
    "vit": ("image", _SMALL),
    "dinov2": ("image", {**_SMALL, "image_size": 112}),
    "swin": ("image", {"depths": [2, 1], "num_heads": [2, 2], "embed_dim": 32}),
    "segformer": ("image", {"depths": [1, 1, 1, 1]}),
    "siglip_vision_model": ("image", _SMALL),
    "clip": ("caption", {"text_config": _WIDE, "vision_config": _SMALL}),
    "videomae": ("video", {**_SMALL, "image_size": 32, "num_frames": 4}),
}


def inputs_of(kind, batch, length):
    ids = torch.randint(3, 500, (batch, length))
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    text["attention_mask"][-1, -3:] = 0
    target = {"decoder_input_ids": torch.randint(3, 500, (batch, 5))}
    image = {"pixel_values": torch.randn(batch, 3, 224, 224)}
    return {
        "text": text,
        "translation": text | target,
        "transcription": {"input_features": torch.randn(batch, 80, 100)} | target,
        "audio": {"input_values": torch.randn(batch, 400 * length)},
        "image": image,
        "caption": text | image,
        "video": {"pixel_values": torch.randn(batch, 4, 3, 32, 32)},
    }[kind]


def build(name):
    """A module, and a function from a batch size and a length to its inputs."""
    torch.manual_seed(0)
    if name in TIMM:
        import timm

        settings, side = TIMM[name]
        module = timm.create_model(name, **settings)
        return module, lambda batch, _: {"x": torch.randn(batch, 3, side, side)}
    import transformers

    kind, settings = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, use_cache=False, **settings)
    return transformers.AutoModel.from_config(config), lambda *sizes: inputs_of(kind, *sizes)


@torch.no_grad()
def error_of(name, route):
    module, draw = build(name)
    for parameter in module.eval().parameters():
        if parameter.ndim == 1 or not parameter.any():  # Zeros would hide whole branches.
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    inputs = draw(2, 12)
    if route == "compile":
        torch.compiler.reset()
        results = tree_leaves(torch.compile(module, backend=backend)(**inputs))
    else:
        free = {key: {0: Dim.AUTO, 1: Dim.AUTO} for key in inputs} if route == "dynamic" else None
        session = xg.Session(xg.load(torch.export.export(module, (), inputs, dynamic_shapes=free)))
        inputs = draw(3, 17) if free else inputs
        results = session.run(inputs).values()
    expected = [x for x in tree_leaves(module(**inputs)) if x is not None]
    pairs = zip((x for x in results if x is not None), expected, strict=True)
    return max(np.abs(np.asarray(a) - b.numpy()).max() / b.abs().max().item() for a, b in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*TIMM, *TRANSFORMERS])
    parser.add_argument(
        "--routes",
        nargs="+",
        choices=["export", "dynamic", "compile"],
        default=["export"],
        help="torch.export with fixed or dynamic shapes, or torch.compile",
    )
    arguments, failures = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    for name in arguments.names:
        for route in arguments.routes:
            start = time.monotonic()
            try:
                error = error_of(name, route)
                outcome = f"{error:.1e}" + " WRONG" * (not error <= TOLERANCE)
            except Exception:
                error, outcome = np.inf, f"FAILED\n{traceback.format_exc(limit=-3)[-1500:]}"
            failures += not error <= TOLERANCE
            print(f"{name:32} {route:8} {time.monotonic() - start:5.1f} s  {outcome}", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
