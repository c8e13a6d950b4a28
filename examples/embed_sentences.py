"""Ranks sentences by their likeness to a query, with MiniLM loaded from ONNX.

The model is Xenova/all-MiniLM-L6-v2 (Sentence Transformers, Apache 2.0), from Hugging Face.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import xgraph as xg

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my model run faster?"
SENTENCES = [
    "The cat slept on the warm windowsill.",
    "Quantizing a neural network speeds up inference.",
    "Bake the bread for forty minutes.",
]


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encoded = tokenizer.encode_batch(sentences, padding=Padding(), truncation=Truncation(256))
    return {
        "input_ids": np.array([sentence.ids for sentence in encoded]),
        "attention_mask": np.array([sentence.attention_mask for sentence in encoded]),
        "token_type_ids": np.array([sentence.type_ids for sentence in encoded]),
    }


def embed(session: xg.Session, sentences: list[str]) -> np.ndarray:
    """A unit vector for each sentence: the direction of the mean of its tokens."""
    inputs = tokenize(sentences)
    tokens = session.run(inputs)["last_hidden_state"]
    sums = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantize", choices=["dynamic-int8", "int4"])
    arguments = parser.parse_args()

    graph = xg.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    if arguments.quantize:
        graph = xg.quantize(graph, arguments.quantize)
    session = xg.Session(graph, device=arguments.device)
    query, *others = embed(session, [arguments.query, *arguments.sentences])
    for score, sentence in sorted(zip(others @ query, arguments.sentences, strict=True))[::-1]:
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
