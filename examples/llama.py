"""Chats with a Llama checkpoint from Hugging Face, with its weights quantized to 4 bits.

The default model is HuggingFaceTB/SmolLM2-135M-Instruct (Apache 2.0). Type a message on each line.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import xgraph as xg

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer*.json", "chat_template.jinja", "model*.safetensors"]
CHUNK = 512  # A prompt is read this many tokens at a time, which bounds the scratch memory.


class Llama:
    """Builds the graph that reads tokens and picks the next. Its state is the keys and values."""

    def __init__(
        self, config: Mapping[str, Any], weights: Mapping[str, np.ndarray], cache: Any = np.float16
    ) -> None:
        self.config, self.weights, self.cache = config, weights, cache
        self.channels = (
            config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        )

    @classmethod
    def load(cls, folder: Path, cache: Any = np.float16) -> Llama:
        from safetensors.numpy import load_file

        config = json.loads((folder / "config.json").read_text("utf-8"))
        if config["model_type"] != "llama":
            raise ValueError(f"{folder} holds a {config['model_type']} model, not a Llama")
        shards = map(load_file, folder.glob("model*.safetensors"))
        return cls(config, {name: w for shard in shards for name, w in shard.items()}, cache)

    def graph(self, temperature: float = 0) -> xg.Graph:
        b = xg.Builder()
        logits, uniform = self.logits(b), b.input("uniform", ())
        if temperature:
            # Each token owns a stretch of the running sum, and a random point falls in one.
            sums = (logits / temperature).softmax().cumsum()
            return b.output("next", (sums < uniform * sums[-1]).sum(keepdims=True)).build()
        return b.output("next", logits.argmax(keepdims=True)).build()

    def logits(self, b: xg.Builder) -> xg.Value:
        """The score of each token of the vocabulary, to follow the last of the input's."""
        x = self.embed(b, b.input("tokens", ("n",), np.int64))[None]
        rotations = b.constant(self.rotations())
        layers = [f"model.layers.{index}" for index in range(self.config["num_hidden_layers"])]
        for layer in layers:
            x += self.attend(b, self.norm(x, f"{layer}.input_layernorm"), layer, rotations)
            if layer == layers[-1]:
                x = x[:, -1, None]  # The other tokens have left their keys and values.
            y = self.norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self.linear(y, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            x += self.linear(gate.silu() * up, f"{layer}.mlp.down_proj")
        head = "model.embed_tokens" if self.config.get("tie_word_embeddings") else "lm_head"
        return self.linear(self.norm(x, "model.norm"), head).flatten()

    def attend(self, b: xg.Builder, x: xg.Value, layer: str, rotations: xg.Value) -> xg.Value:
        n = x.shape[1]
        query, key, value = (
            self.linear(x, f"{layer}.self_attn.{name}_proj").reshape(1, n, -1, self.channels)
            for name in "qkv"
        )
        shape = (1, key.shape[2], "past", self.channels)
        keys, values = (b.state(f"{layer}.{name}", shape, self.cache) for name in "kv")
        positions = b.arange(keys.shape[2], keys.shape[2] + n)[None]
        query, key = query.rope(rotations, positions), key.rope(rotations, positions)

        def append(past: xg.Value, new: xg.Value) -> xg.Value:
            whole = past.concatenate(new.swapaxes(1, 2).astype(self.cache), axis=2)
            b.update(past, whole)
            return whole

        y = query.swapaxes(1, 2).attention(append(keys, key), append(values, value), causal="end")
        return self.linear(y.swapaxes(1, 2).reshape(1, n, -1), f"{layer}.self_attn.o_proj")

    def embed(self, b: xg.Builder, tokens: xg.Value) -> xg.Value:
        return b.gather(self.weights["model.embed_tokens.weight"], tokens).astype(np.float32)

    def linear(self, x: xg.Value, name: str) -> xg.Value:
        return x.fully_connected(self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, x: xg.Value, name: str) -> xg.Value:
        weight = self.weights[f"{name}.weight"].astype(np.float32)
        return x.rms_norm(weight, eps=self.config["rms_norm_eps"])

    def rotations(self) -> np.ndarray:
        """The cosines and sines by which `rope` turns a head at each position."""
        rope = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        base = rope.get("rope_theta", self.config.get("rope_theta", 10000.0))
        frequencies = base ** -np.linspace(0, 1, self.channels // 2, endpoint=False)
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "llama3":
            # Slow channels are slowed further, to reach beyond the context that was trained on.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
            band = rope["low_freq_factor"], rope["high_freq_factor"]
            frequencies *= np.interp(turns, band, (1 / rope["factor"], 1))
        elif kind != "default":
            raise ValueError(f"this example lacks the rope scaling {kind!r}")
        angles = np.outer(np.arange(self.config["max_position_embeddings"]), frequencies)
        return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def generate(
    session: xg.Session, state: xg.State, prompt: Sequence[int], seed: int | None = None
) -> Iterator[int]:
    """Yields the tokens that follow, without end. The state has read all but the latest."""
    random = np.random.default_rng(seed)
    for start in range(0, len(prompt), CHUNK):
        token = session(prompt[start : start + CHUNK], random.random(), state=state)
    while True:
        yield token.item()
        token = session(token, random.random(), state=state)


def chat(session: xg.Session, folder: Path, limit: int) -> None:
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    source = settings.get("chat_template") or (folder / "chat_template.jinja").read_text("utf-8")
    template = jinja.from_string(source, settings)
    state, seen, messages = session.new_state(), [], []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        text = template.render(messages=messages, add_generation_prompt=True)
        prompt = list(tokenizer.encode(text, add_special_tokens=False).ids)
        # The state keeps the start of the conversation, as far as it is tokenized as before.
        pairs = zip(seen, prompt[:-1], strict=False)
        kept = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        state.truncate(past=kept)
        reply, stream = [], tokenizer.decode_stream(skip_special_tokens=True)
        for token in itertools.islice(generate(session, state, prompt[kept:]), limit):
            reply.append(token)
            print(stream.step(token) or "", end="", flush=True)
            if token == tokenizer.token_to_id(settings["eos_token"]):
                break
        print()
        seen = prompt + reply[:-1]
        messages.append({"role": "assistant", "content": tokenizer.decode(reply)})


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=REPOSITORY)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--float32", action="store_true", help="round neither weights nor cache")
    parser.add_argument("--temperature", type=float, default=0, help="0 picks the likeliest token")
    parser.add_argument("--limit", type=int, default=512, help="the most tokens in a reply")
    arguments = parser.parse_args()

    if not (folder := Path(arguments.model)).is_dir():
        folder = Path(snapshot_download(arguments.model, allow_patterns=FILES))
    cache = np.float32 if arguments.float32 else np.float16
    graph = Llama.load(folder, cache).graph(arguments.temperature)
    if not arguments.float32:
        graph = xg.quantize(graph, "int4")
    # The program for one token is compiled now, so that a reply does not pause after its first.
    session = xg.Session(graph, device=arguments.device, sizes={"n": 1})
    chat(session, folder, arguments.limit)


if __name__ == "__main__":
    main()
