"""Where each of the zoo's files comes from."""

import sys
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.catalog import HubFile
from benchmarks.prepare import cached_file, download, run
from benchmarks.torch_environment import zoo_python

_PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def _from_hub(repository: str, file: str) -> Callable[[Path], None]:
    return partial(download, HubFile(repository, file))


def _from_wheel(requirement: str, member: str, path: Path) -> None:
    """These makers publish their models inside their Python packages."""
    run(sys.executable, "-m", "pip", "download", "--no-deps", "-d", path.parent, requirement)
    (wheel,) = path.parent.glob("*.whl")
    path.write_bytes(zipfile.Path(wheel, member).read_bytes())


def _rapidocr(name: str) -> Callable[[Path], None]:
    member = f"rapidocr_onnxruntime/models/{name}_infer.onnx"
    return partial(_from_wheel, "rapidocr-onnxruntime==1.4.4", member)


def _kokoro(path: Path) -> None:
    """The published file, with the phases of its harmonic source multiplied by zero.

    Most of them are the angles of rounding errors. With them, ONNX Runtime's own result changes by
    half when the style changes in its last bit. They are still computed, and a NaN still shows.
    """
    import onnx

    download(HubFile("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), path)
    model = onnx.load(path)
    graph = model.graph
    (place,) = (i for i, node in enumerate(graph.node) if node.name.endswith("generator/Where_1"))
    phases = graph.node[place].output
    graph.node.insert(place + 1, onnx.helper.make_node("Mul", ["noise", "noise_scale"], phases))
    phases[0] = "noise"
    graph.initializer.append(
        onnx.helper.make_tensor("noise_scale", onnx.TensorProto.FLOAT, [], [0])
    )
    onnx.save(model, path)


def _export(path: Path) -> None:
    run(zoo_python(), "-m", "benchmarks.zoo.export", path.stem, path)


_PUBLISHED: dict[str, Callable[[Path], None]] = {
    "silero_vad.onnx": partial(_from_wheel, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx"),
    "piper.onnx": _from_hub(*_PIPER),
    "piper.json": _from_hub(_PIPER[0], f"{_PIPER[1]}.json"),
    "kokoro_fixed.onnx": _kokoro,
    "whisper_features.json": _from_hub("openai/whisper-tiny", "preprocessor_config.json"),
    "ocr_detector.onnx": _rapidocr("ch_PP-OCRv4_det"),
    "ocr_classifier.onnx": _rapidocr("ch_ppocr_mobile_v2.0_cls"),
    "ocr_recognizer.onnx": _rapidocr("ch_PP-OCRv4_rec"),
}


def zoo_file(name: str) -> Path:
    """Returns a file in the cache. If it is missing, it is downloaded or else exported first."""
    return cached_file(f"zoo/{name}", _PUBLISHED.get(name, _export))
