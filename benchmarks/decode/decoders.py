"""The engines that generate text. Each imports its library on loading, in a process of its own."""

import json
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import Column

_CHUNK = 512


@dataclass(frozen=True)
class Case:
    """After `context` tokens, times reading `prompt` more and then picking `generated`."""

    context: int
    prompt: int = 1
    generated: int = 1

    @property
    def tokens(self) -> int:
        """How many pass through the model. The last one that is picked does not."""
        return self.prompt + self.generated - 1

    def __str__(self) -> str:
        if self.prompt > 1:
            return f"{self.prompt}-token prompt"
        return f"generating after {self.context:,} tokens"


@dataclass(frozen=True)
class Setup:
    threads: int
    device: str = "cpu"
    precision: str = "float32"

    def session(self, graph: Any) -> Any:
        import xgraph as xg

        return xg.Session(graph, device=self.device, threads=self.threads, precision=self.precision)


def random_tokens(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(100, 1000, count)


class Decoder(Column):
    @abstractmethod
    def time(self, case: Case, repeats: int) -> list[float]:
        """The seconds that each run of the case takes."""


class Loop(Decoder):
    """An engine that is driven from Python, a token at a time."""

    @abstractmethod
    def begin(self, capacity: int) -> None:
        """Starts a text that will have at most so many tokens."""

    @abstractmethod
    def generate(self, prompt: np.ndarray) -> Iterator[int]:
        """Adds the prompt to the text, and yields the likeliest tokens to follow it."""

    @abstractmethod
    def rewind(self, length: int) -> None: ...

    def time(self, case: Case, repeats: int) -> list[float]:
        context, prompt = np.split(random_tokens(case.context + case.prompt), [case.context])
        self.begin(case.context + case.tokens + 2)
        if case.context:
            next(self.generate(context))
        seconds = []
        for _ in range(repeats):
            self.rewind(case.context)
            start = time.perf_counter()
            tokens = list(islice(self.generate(prompt), case.generated))
            seconds.append(time.perf_counter() - start)
            assert len(tokens) == case.generated
        return seconds


class XGraph(Loop):
    """The graph and the loop of examples/llama.py."""

    name = module = "xgraph"

    def __init__(self, make_graph: Callable[[], Any], setup: Setup) -> None:
        self.session = setup.session(make_graph())

    def begin(self, capacity: int) -> None:
        self.state = self.session.new_state()

    def generate(self, prompt: np.ndarray) -> Iterator[int]:
        from examples import llama

        return llama.generate(self.session, self.state, prompt)

    def rewind(self, length: int) -> None:
        self.state.truncate(past=length)


class XGraphOnExport(Loop):
    """Runs the file that ONNX Runtime GenAI runs, with its past keys and values as state."""

    name, module = "xgraph-on-export", "xgraph"

    def __init__(self, folder: Path, setup: Setup) -> None:
        import xgraph as xg

        graph = xg.load(folder / "model.onnx")
        pasts = [port.name for port in graph.inputs if port.name.startswith("past_key_values")]
        pairs = {name: name.replace("past_key_values", "present") for name in pasts}
        self.session = setup.session(graph.with_state(pairs))

    def begin(self, capacity: int) -> None:
        self.state, self.length = self.session.new_state(), 0
        self.mask = np.ones((1, capacity), np.int64)

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        self.length += len(tokens)
        return self.session(tokens[None], self.mask[:, : self.length], state=self.state)[0, -1]

    def generate(self, prompt: np.ndarray) -> Iterator[int]:
        for start in range(0, len(prompt), _CHUNK):
            logits = self.logits(prompt[start : start + _CHUNK])
        while True:
            token = logits.argmax(keepdims=True)
            yield token.item()
            logits = self.logits(token)

    def rewind(self, length: int) -> None:
        self.state.truncate(past_sequence_length=length)
        self.length = length


class GenAI(Loop):
    name, module = "genai", "onnxruntime_genai"
    in_torch_environment = True

    def __init__(self, folder: Path, setup: Setup) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(str(folder))
        options = {"session_options": {"intra_op_num_threads": setup.threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self.model = genai.Model(config)

    def begin(self, capacity: int) -> None:
        import onnxruntime_genai as genai

        parameters = genai.GeneratorParams(self.model)
        # The least length keeps it from ending the text.
        parameters.set_search_options(do_sample=False, min_length=capacity, max_length=capacity)
        self.generator = genai.Generator(self.model, parameters)

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        self.generator.append_tokens(tokens.astype(np.int32))
        return self.generator.get_logits().ravel()

    def generate(self, prompt: np.ndarray) -> Iterator[int]:
        for start in range(0, len(prompt), _CHUNK):
            self.generator.append_tokens(prompt[start : start + _CHUNK].astype(np.int32))
        while True:
            self.generator.generate_next_token()
            yield self.generator.get_next_tokens()[0]

    def rewind(self, length: int) -> None:
        self.generator.rewind_to(length)


class LlamaCpp(Decoder):
    """llama-bench, which times itself. It has no Python in its loop, and does not sample."""

    name, module = "llama.cpp", "subprocess"

    def __init__(self, program_and_model: tuple[Path, Path], setup: Setup) -> None:
        program, model = program_and_model
        self.command = [program, "--model", model, "--threads", setup.threads, "--flash-attn", 1]
        if setup.device == "vulkan":
            self.command += ["--device", "Vulkan0"]

    def time(self, case: Case, repeats: int) -> list[float]:
        from benchmarks.prepare import run

        prompt, generated = (case.tokens, 0) if case.prompt > 1 else (0, case.tokens)
        sizes = ["--n-depth", case.context, "--n-prompt", prompt, "--n-gen", generated]
        output = run(*self.command, *sizes, "-r", repeats, "--no-warmup", "--output", "json")
        return [nanoseconds / 1e9 for nanoseconds in json.loads(output)[0]["samples_ns"]]


_loaded: Any


def load(decoder: Callable[[Any, Setup], Decoder], source: Any, setup: Setup) -> None:
    global _loaded
    _loaded = decoder(source, setup)


def take_turn(case: Case, repeats: int) -> list[float]:
    """Returns the seconds for a token in each run, after one run that warms up."""
    return [seconds / case.tokens for seconds in _loaded.time(case, repeats + 1)[1:]]


def logits_of_steps() -> list[np.ndarray]:
    """The scores after a short prompt, and after each of a few more tokens."""
    _loaded.begin(32)
    return [_loaded.logits(tokens).copy() for tokens in np.split(random_tokens(19), [16, 17, 18])]
