"""Sentences for Piper to speak, and the recordings of them that the listening models get."""
# ruff: noqa: RUF001 (phonetic letters look like others)

import json
from functools import cache

import numpy as np

from benchmarks.catalog import Arrays
from benchmarks.engines import OnnxRuntime, Settings
from benchmarks.zoo.files import zoo_file

# As eSpeak spells them, shortest first.
SENTENCES = (
    "ɡˈʊd mˈɔːɹnɪŋ.",
    "ðə tɹˈeɪn lˈiːvz æt sˈɛvən.",
    "plˈiːz klˈoʊz ðə wˈɪndoʊ bᵻfˌoːɹ juː ɡˌoʊ tə bˈɛd.",
    "wiː wˈɔːkt ɐlˈɔŋ ðə ɹˈɪvɚɹ ʌntˈɪl ðə sˈʌn wɛnt dˈaʊn, ænd ðˈɛn wiː tˈʊk ðə lˈæst bˈʌs hˈoʊm.",
)


def piper_inputs(sentence: str, pace: float) -> Arrays:
    """Both scales of noise are zero, so that engines can be compared."""
    table = json.loads(zoo_file("piper.json").read_text())["phoneme_id_map"]
    ids = np.array([[table[symbol][0] for symbol in "_".join(f"^{sentence}$")]])
    scales = np.array([0, pace, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}


def recording(sentence: str, pace: float, rate: int) -> np.ndarray:
    sound = _voice().called(piper_inputs(sentence, pace))().reshape(-1)
    spoken_at = json.loads(zoo_file("piper.json").read_text())["audio"]["sample_rate"]
    length = sound.size * rate // spoken_at
    resampled = np.fft.irfft(np.fft.rfft(sound), length)
    return (resampled * (0.8 / abs(resampled).max())).astype(np.float32)


@cache
def _voice() -> OnnxRuntime:
    return OnnxRuntime(zoo_file("piper.onnx"), {}, Settings())


def whisper_features(sentence: str, pace: float) -> np.ndarray:
    """The log-mel spectrogram of the recording, with silence after it to make 30 seconds."""
    settings = json.loads(zoo_file("whisper_features.json").read_text())
    sound, size = recording(sentence, pace, settings["sampling_rate"]), settings["n_fft"]
    padded = np.pad(sound, (size // 2, settings["n_samples"] - sound.size + size // 2 - 1))
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[:: settings["hop_length"]]
    power = abs(np.fft.rfft(frames * np.hanning(size + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(np.array(settings["mel_filters"]) @ power.T, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4)[None].astype(np.float32)
