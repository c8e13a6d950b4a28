"""How far each engine's 4-bit model is from the float32 one, and how large its file is."""

import math
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import xgraph as xg
from benchmarks.decode import prepare
from benchmarks.decode.decoders import Setup
from benchmarks.prepare import cached_file, run

# Chapters of Python's language reference, which is prose that every installation has.
_TOPICS = ("objects", "naming", "exceptions", "execmodel")
_PASSAGES, _PASSAGE_TOKENS = 4, 512
# llama-perplexity leaves out the tokens whose log probability in float32 is below this.
_LEAST_LOG_PROBABILITY = -16


def bits_a_weight(model: str, file: Path) -> float:
    from safetensors import safe_open

    with safe_open(prepare.checkpoint(model) / "model.safetensors", "numpy") as weights:
        names = weights.keys()
        count = sum(math.prod(weights.get_slice(name).get_shape()) for name in names)
    return 8 * file.stat().st_size / count


def llama_cpp_divergence(model: str) -> float:
    def measure(path: Path) -> None:
        base = ["--kl-divergence-base", _float32_results(model), "--kl-divergence"]
        path.write_text(_perplexity(prepare.gguf_q4_0(model), *base))

    output = cached_file(f"llama.cpp/{model}.divergence.txt", measure).read_text()
    return float(re.findall(r"Mean\s+KLD:\s*(\S+)", output)[0])


def xgraph_divergence(model: str, setup: Setup) -> float:
    """The mean KL divergence from the same float32 results, at the same tokens, as llama.cpp's."""
    session = setup.session(xg.load(prepare.xgraph_file(model, "logits")))
    divergences = []
    for tokens, rows in zip(*_read_results(_float32_results(model)), strict=True):
        state, first = session.new_state(), len(tokens) // 2
        session(tokens[:first], state=state)
        for token, row in zip(tokens[first:-1], rows, strict=True):
            logits = session([token], state=state).astype(np.float64)
            logits -= logits.max()
            ours = logits - np.log(np.exp(logits).sum())
            exact = row["least"] + row["scale"] * row["steps"][: len(ours)]
            terms = np.exp(exact) * (exact - ours)
            divergences.append(terms[exact > _LEAST_LOG_PROBABILITY].sum())
    return float(np.mean(divergences))


def _perplexity(file: Path, *options: object) -> str:
    sizes = ["--ctx-size", _PASSAGE_TOKENS, "--chunks", _PASSAGES]
    return run(prepare.llama_cpp("llama-perplexity"), "--model", file, *sizes, *options)


def _float32_results(model: str) -> Path:
    def record(path: Path) -> None:
        text = path.with_suffix(".txt")
        text.write_text(" ".join(word for name in _TOPICS for word in topics[name].split()))
        _perplexity(prepare.gguf_float32(model), "--file", text, "--kl-divergence-base", path)

    return cached_file(f"llama.cpp/{model}.f32.logits", record)


def _read_results(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each passage's tokens, and 16-bit log probabilities for its second half."""
    with path.open("rb") as file:
        file.seek(len("_logits_"))
        length, vocabulary, passages = np.fromfile(file, np.int32, 3)
        tokens = np.fromfile(file, np.int32, passages * length).astype(np.int64)
        row = [("scale", "f4"), ("least", "f4"), ("steps", "u2", (vocabulary + vocabulary % 2,))]
        return tokens.reshape(passages, -1), np.fromfile(file, row).reshape(passages, -1)
