"""Models of Llama 3's shapes with random 4-bit weights, for xgraph and for llama.cpp."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import xgraph as xg
from benchmarks.decode.decoders import Setup, random_tokens
from benchmarks.measure import relative_error
from benchmarks.prepare import cached_file
from examples.llama import Llama

Config = Mapping[str, Any]

_BLOCK = 32
_LLAMA3 = {
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
}


def _config(layers: int, width: int, inner: int, **others: Any) -> Config:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    return _LLAMA3 | sizes | others


CONFIGS = {
    "llama3-1B": _config(16, 2048, 8192, tie_word_embeddings=True),
    "llama3-8B": _config(32, 4096, 14336),
    "tiny": _config(2, 128, 256, vocab_size=1024, num_attention_heads=2, num_key_value_heads=1),
}


def _shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each weight's name in a checkpoint, and its shape."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    yield "model.embed_tokens", (config["vocab_size"], width)
    yield "model.norm", (width,)
    if not config.get("tie_word_embeddings"):
        yield "lm_head", (config["vocab_size"], width)
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    for index in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in layer.items())


def _scale(inputs: int) -> float:
    """Keeps a layer's results about as large as its inputs."""
    return 2.0 ** round(np.log2(0.25 / inputs**0.5))


class _RandomLlama(Llama):
    """Has the layers that `xg.quantize` would make, without rounding billions of floats."""

    def __init__(self, config: Config) -> None:
        b, random = xg.Builder(), np.random.default_rng(0)
        # Drawing every weight takes minutes. Each matrix repeats this pool from a start of its own.
        pool = random.integers(-7, 8, 1_000_003, np.int8).astype(ml_dtypes.int4)
        weights: dict[str, Any] = {}
        for name, shape in _shapes(config):
            if len(shape) == 1:
                weights[f"{name}.weight"] = random.uniform(0.5, 1.5, shape)
                continue
            stored = np.resize(np.roll(pool, random.integers(len(pool))), shape)
            scales = np.full((shape[0], shape[1] // _BLOCK), _scale(shape[1]), np.float32)
            weights[f"{name}.weight"] = b.constant(stored, quant=xg.Quant(scales, block=_BLOCK))
        super().__init__(config, weights)

    def embed(self, b: xg.Builder, tokens: xg.Value) -> xg.Value:
        table = self.weights["model.embed_tokens.weight"].data.astype(np.int8)
        return b.gather(table, tokens).astype(np.float32) / 8

    def linear(self, x: xg.Value, name: str) -> xg.Value:
        return super().linear(x.quantize_dynamic(block=_BLOCK), name)


def graph(config: Config) -> xg.Graph:
    return _RandomLlama(config).graph()


def error_against_cpu(config: Config, setup: Setup) -> float:
    """Of the scores from the first two layers, after a prompt and then after one more token."""
    b = xg.Builder()
    b.output("logits", _RandomLlama({**config, "num_hidden_layers": 2}).logits(b))
    results = []
    for session in (setup.session(b.build()), xg.Session(b.build())):
        state = session.new_state()
        results.append([session(part, state=state) for part in np.split(random_tokens(65), [64])])
    return relative_error(*results)


def gguf_file(name: str) -> Path:
    return cached_file(
        f"llama.cpp/{name}.random.gguf", lambda path: _write_gguf(CONFIGS[name], path)
    )


def _write_gguf(config: Config, path: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    # A Q4_0 block is a scale and 32 nibbles. Nibble 0 is -8, which would give the weights a mean.
    low, high = np.random.default_rng(0).integers(1, 16, (2, 100_003, _BLOCK // 2), np.uint8)
    pool = np.zeros(len(low), [("scale", np.float16), ("nibbles", np.uint8, _BLOCK // 2)])
    pool["nibbles"] = low | high << 4
    for name, shape in _shapes(config):
        tensor = f"{names.get_name(name)}.weight"
        if len(shape) == 1:
            writer.add_tensor(tensor, np.ones(shape, np.float32))
            continue
        pool["scale"] = _scale(shape[1])
        blocks = np.resize(pool.view(np.uint8), (shape[0], shape[1] // _BLOCK * pool.itemsize))
        writer.add_tensor(tensor, blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
