"""How the models that take more than one plain call are used. These run inside a worker."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from benchmarks.catalog import Arrays
from benchmarks.engines import Engine
from benchmarks.traffic.clients import Answer, excerpt_error

# Start of transcript, English, transcribe, no timestamps.
_WHISPER_PROMPT = 50258, 50259, 50359, 50363
_WHISPER_END = 50257
_WHISPER_MOST_TOKENS = 64
_WHISPER_PAST = [
    f"past_key_values.{layer}.{source}.{part}"
    for layer in range(4)
    for source in ("decoder", "encoder")
    for part in ("key", "value")
]


def listening(model: Engine, requests: Sequence[Arrays]) -> list[Answer]:
    return [Answer.of(partial(_listen, model, **request)) for request in requests]


def _listen(model: Engine, sound: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """Silero's probability of speech in each chunk of 32 ms, which it reads with the 4 before."""
    step, overlap = int(rate) * 32 // 1000, int(rate) * 4 // 1000
    state, probabilities = np.zeros((2, len(sound), 128), np.float32), []
    for start in range(0, sound.shape[1] - step - overlap, step):
        chunk = np.ascontiguousarray(sound[:, start : start + overlap + step])
        probability, state = model.all_outputs({"input": chunk, "state": state, "sr": rate})
        probabilities.append(probability)
    return np.array(probabilities)


def transcribing(decoder: Engine, encoder: Engine, requests: Sequence[Arrays]) -> list[Answer]:
    return [Answer.of(partial(_transcribe, decoder, encoder, request)) for request in requests]


def _transcribe(decoder: Engine, encoder: Engine, features: Arrays) -> np.ndarray:
    """Decodes greedily to the end of the text, and returns the logits that chose each token."""
    inputs = {
        "input_ids": np.array([_WHISPER_PROMPT]),
        "encoder_hidden_states": encoder.called(features)(),
        **{name: np.zeros((1, 6, 0, 64), np.float32) for name in _WHISPER_PAST},
        "use_cache_branch": np.array([False]),
    }
    rows: list[np.ndarray] = []
    while len(rows) < _WHISPER_MOST_TOKENS:
        logits, *present = decoder.all_outputs(inputs)
        for name, array in zip(_WHISPER_PAST, present, strict=True):
            # Only the first step gives the keys and values of the audio.
            if ".decoder." in name or not rows:
                inputs[name] = array
        rows.append(logits[0, -1].copy())
        if (token := rows[-1].argmax()) == _WHISPER_END:
            break
        inputs |= {"input_ids": np.array([[token]]), "use_cache_branch": np.array([True])}
    return np.stack(rows)


def detecting(model: Engine, requests: Sequence[Arrays]) -> list[Answer]:
    return [Answer.of(partial(model.all_outputs, inputs), _detections) for inputs in requests]


def _detections(outputs: Sequence[np.ndarray]) -> np.ndarray:
    """A row for each box: its corners, its score and its class."""
    return np.column_stack([x.reshape(-1, x.shape[-1]) if x.ndim > 1 else x for x in outputs])


def detection_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Scores are compared in order, and each box with the nearest of the other's.

    Rounding may swap two boxes whose scores nearly tie, or keep the other one as the last.
    """
    ours, theirs = actual.reshape(-1, 6), expected.reshape(-1, 6)
    scores = theirs[:, 4]
    certain = theirs[scores > scores.min() * (1 + 1e-3)]
    nearest = ours[np.linalg.norm(certain[:, None] - ours, axis=-1).argmin(1)]
    pairs = (ours[:, 4], scores), *zip(nearest.T, certain.T, strict=True)
    return float(np.max([excerpt_error(*pair) for pair in pairs]))
