"""The models that get traffic, and the ranges from which their requests' shapes are drawn.

Each function's default count keeps an engine busy for a few seconds on one core.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.catalog import (
    DYNAMIC_MODELS,
    MODELS,
    SMOLLM2_PROMPT,
    Arrays,
    Clip,
    Images,
    Prompt,
    Tokens,
)
from benchmarks.gpu_engines import XGraphVulkan
from benchmarks.prepare import cached_file, model_file
from benchmarks.traffic.clients import concurrently, generating, one_by_one
from benchmarks.traffic.replay import UNTIMED_CALLS, Stream

CALLERS = 16
BERT_SIZES = {"batch": (1, 8), "tokens": (4, 128)}
_GENERATED_TOKENS = 16


class Draw:
    """Draws shapes and inputs from one seed."""

    def __init__(self, seed: int, count: int | None) -> None:
        self._random, self._count = np.random.default_rng(seed), count

    def between(self, low: int, high: int) -> int:
        return int(self._random.integers(low, high, endpoint=True))

    def requests(
        self, shape: Callable[[], Images | Tokens | Clip | Prompt], default_count: int
    ) -> tuple[list[Arrays], list[Arrays]]:
        """Returns the requests for the untimed calls, and the rest."""
        count = UNTIMED_CALLS + (self._count or default_count)
        drawn = [shape().sample(self.between(0, 2**32)) for _ in range(count)]
        return drawn[:UNTIMED_CALLS], drawn[UNTIMED_CALLS:]


def _single_calls(name: str, path: Path, first: list[Arrays], rest: list[Arrays]) -> Stream:
    return Stream(name, path, (one_by_one, first), one_by_one, rest)


def _exported(name: str) -> Path:
    return model_file(DYNAMIC_MODELS[name], ".onnx")


def minilm(draw: Draw, count: int = 400) -> Stream:
    requests = draw.requests(lambda: Tokens(draw.between(1, 4), draw.between(4, 64)), count)
    return _single_calls("minilm", model_file(MODELS["minilm"], ".onnx"), *requests)


def minilm_int8(draw: Draw) -> Stream:
    stream = minilm(draw, 1000)
    path = model_file(MODELS["minilm_int8"], ".onnx")
    return replace(stream, name="minilm_int8", path=path, quantized_from=stream.path)


def resnet18(draw: Draw) -> Stream:
    sides = partial(draw.between, 128, 384)
    requests = draw.requests(lambda: Images(1, sides(), sides()), 100)
    return _single_calls("resnet18", _exported("resnet18_dynamic"), *requests)


def lraspp(draw: Draw) -> Stream:
    sides = partial(draw.between, 192, 512)
    requests = draw.requests(lambda: Images(1, sides(), sides()), 100)
    return _single_calls("lraspp (random weights)", _exported("lraspp_dynamic"), *requests)


def wav2vec2(draw: Draw) -> Stream:
    requests = draw.requests(lambda: Clip(draw.between(16_000, 64_000)), 16)
    return _single_calls("wav2vec2", _exported("wav2vec2_dynamic"), *requests)


def smollm2(draw: Draw) -> Stream:
    first, rest = draw.requests(lambda: replace(SMOLLM2_PROMPT, length=draw.between(8, 64)), 12)
    return Stream(
        f"smollm2, a prompt and {_GENERATED_TOKENS} tokens",
        _exported("smollm2_dynamic"),
        (partial(generating, tokens=UNTIMED_CALLS), first[:1]),
        partial(generating, tokens=_GENERATED_TOKENS),
        rest,
    )


def callers(draw: Draw) -> Stream:
    client = partial(concurrently, callers=CALLERS)
    return replace(minilm(draw, 640), name=f"minilm, {CALLERS} callers", client=client)


class XGraphAhead(XGraphVulkan):
    """For `bert`."""

    sizes = BERT_SIZES


def bert_file() -> Path:
    from benchmarks.traffic.bert import export  # It imports PyTorch.

    return cached_file("bert.onnx", export)


def bert(draw: Draw) -> Stream:
    requests = draw.requests(
        lambda: Tokens(*(draw.between(*ends) for ends in BERT_SIZES.values())), 1000
    )
    return _single_calls("bert (random weights)", bert_file(), *requests)
