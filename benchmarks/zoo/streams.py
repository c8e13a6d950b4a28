"""The zoo's models, and the shapes at which each runs, smallest first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.catalog import Arrays, Tokens
from benchmarks.measure import Workload
from benchmarks.traffic.clients import Client, Metric, excerpt_error, one_by_one
from benchmarks.traffic.replay import Stream
from benchmarks.zoo import speech
from benchmarks.zoo.clients import detecting, detection_error, listening, transcribing
from benchmarks.zoo.files import zoo_file
from benchmarks.zoo.images import page, patchwork

Random = np.random.Generator


@dataclass(frozen=True)
class Entry:
    file: str
    # Draws a request of one of the shapes.
    request: Callable[[Random, Any], Arrays]
    shapes: Sequence[Any]
    client: Client = one_by_one
    tolerance: float = Workload.tolerance
    metric: Metric = excerpt_error

    @property
    def name(self) -> str:
        return self.file.removesuffix(".onnx").removesuffix("_fixed")

    def stream(self, seed: int, shapes: int | None, rounds: int) -> Stream:
        """One request of each shape to open with, and then another of each for every round."""
        random, chosen = np.random.default_rng(seed), self.shapes[:shapes]
        first, rest = ([self.request(random, s) for s in chosen * n] for n in (1, rounds))
        path = zoo_file(self.file)
        return Stream(
            self.name,
            path,
            (self.client, first),
            self.client,
            rest,
            None,
            self.tolerance,
            self.metric,
        )


def _pace(random: Random) -> float:
    """It varies the length of what is spoken, so that each request finds new sizes."""
    return random.uniform(0.9, 1.1)


def _clips(random: Random, shape: tuple[int, int]) -> Arrays:
    batch, rate = shape
    sound = speech.recording(speech.SENTENCES[2], _pace(random), rate)
    clips = np.stack([np.roll(sound, random.integers(rate)) for _ in range(batch)])
    return {"sound": clips, "rate": np.array(rate)}


def _phonemes(random: Random, sentence: str) -> Arrays:
    return speech.piper_inputs(sentence, _pace(random))


def _kokoro(random: Random, length: int) -> Arrays:
    """Its voices are files of their own, so the style is drawn, at about their scale."""
    return {
        "input_ids": np.pad(random.integers(43, 69, (1, length)), ((0, 0), (1, 1))),
        "style": 0.1 * random.standard_normal((1, 256), np.float32),
        "speed": np.array([_pace(random)], np.float32),
    }


def _features(random: Random, sentence: str) -> Arrays:
    return {"input_features": speech.whisper_features(sentence, _pace(random))}


def _images(name: str, draw: Callable[..., np.ndarray] = patchwork) -> Callable[..., Arrays]:
    return lambda random, shape: {name: draw(random, shape)}


def _words(random: Random, shape: tuple[int, int]) -> Arrays:
    return {"input_ids": random.integers(30_000, size=shape)}


def _pairs(random: Random, shape: tuple[int, int]) -> Arrays:
    """Pairs of a query and a passage, each padded after at least half of the tokens."""
    batch, length = shape
    arrays = Tokens(batch, length).sample(random.integers(2**32))
    arrays["attention_mask"] *= np.arange(length) <= random.integers(
        length // 2, length, (batch, 1)
    )
    arrays["token_type_ids"][:, length // 4 :] = 1
    return arrays


def _detector(file: str, input_name: str) -> Entry:
    shapes = (1, 256, 320), (1, 384, 640), (1, 640, 480), (1, 640, 640)
    return Entry(file, _images(input_name), shapes, detecting, metric=detection_error)


ZOO = {
    entry.name: entry
    for entry in (
        Entry("silero_vad.onnx", _clips, ((1, 8000), (1, 16_000), (4, 16_000)), listening),
        # Rounding alone moves either engine's waveform by several parts in 100,000.
        Entry("piper.onnx", _phonemes, speech.SENTENCES, tolerance=1e-3),
        # It takes the sine of angles in the thousands. ONNX Runtime's own results differ by 1%
        # between its levels of optimization.
        Entry("kokoro_fixed.onnx", _kokoro, (4, 12, 30), tolerance=0.05),
        Entry("whisper", _features, speech.SENTENCES, transcribing),
        _detector("yolo11n.onnx", "images"),
        _detector("yolo26n.onnx", "images"),
        _detector("ssdlite.onnx", "image"),
        Entry(
            "ocr_detector.onnx", _images("x", page), ((1, 160, 320), (1, 640, 480), (1, 736, 960))
        ),
        Entry("ocr_classifier.onnx", _images("x"), ((1, 48, 192), (3, 48, 192), (6, 48, 192))),
        Entry("ocr_recognizer.onnx", _images("x"), ((1, 48, 320), (2, 48, 731), (6, 48, 410))),
        Entry("tagger.onnx", _words, ((1, 9), (1, 40), (4, 25), (16, 33))),
        Entry("dinov2.onnx", _images("image"), ((1, 112, 154), (1, 224, 224), (2, 252, 336))),
        Entry("reranker.onnx", _pairs, ((1, 24), (4, 70), (8, 128), (2, 300))),
    )
}
