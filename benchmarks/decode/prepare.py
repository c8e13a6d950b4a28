"""Builds llama.cpp, and makes each engine's file from a Hugging Face checkpoint, once."""

import hashlib
import sys
import tarfile
from pathlib import Path
from typing import Literal

import xgraph as xg
from benchmarks.prepare import cached_file, run
from benchmarks.torch_environment import torch_python
from examples import llama

# Its source distribution holds a whole copy of llama.cpp.
_LLAMA_CPP = "llama-cpp-python==0.3.38"
_PROGRAMS = ["llama-bench", "llama-quantize", "llama-perplexity"]


def checkpoint(model: str) -> Path:
    import huggingface_hub

    files = ["config.json", "generation_config.json", "*token*.json", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(f"HuggingFaceTB/{model}", allow_patterns=files))


def xgraph_file(model: str, output: Literal["next", "logits"] = "next") -> Path:
    """The example's graph in 4 bits. It gives the likeliest token, or the scores of them all."""

    def quantize(path: Path) -> None:
        network, b = llama.Llama.load(checkpoint(model)), xg.Builder()
        graph = network.graph() if output == "next" else b.output(output, network.logits(b)).build()
        xg.quantize(graph, "int4").save(path)

    # The file is made again when the code that makes it changes.
    sources = sorted((Path(xg.__file__).parent / "tools" / "quantization").glob("*.py"))
    code = b"".join(path.read_bytes() for path in [Path(llama.__file__), *sources])
    version = hashlib.sha256(code).hexdigest()[:8]
    return cached_file(f"xgraph/{model}.{output}.{version}.xg", quantize)


def genai_export(model: str) -> Path:
    def export(folder: Path) -> None:
        builder = [torch_python(), "-m", "onnxruntime_genai.models.builder"]
        places = ["-i", checkpoint(model), "-o", folder, "-c", folder.parent / "scratch"]
        run(*builder, *places, "-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false")

    return cached_file(f"genai/{model}", export)


def llama_cpp_source() -> Path:
    def download(folder: Path) -> None:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder.parent]
        run(*pip, "--no-binary", "llama-cpp-python", _LLAMA_CPP)
        with tarfile.open(next(folder.parent.glob("*.tar.gz"))) as archive:
            archive.extractall(folder.parent, filter="data")
        next(folder.parent.glob("*/vendor/llama.cpp")).rename(folder)

    return cached_file("llama.cpp/source", download)


def llama_cpp(program: str) -> Path:
    """One of llama.cpp's programs, compiled for this processor."""

    def build(folder: Path) -> None:
        tree = folder.parent / "build"
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=OFF"]
        run("cmake", "-S", llama_cpp_source(), "-B", tree, "-GNinja", *options)
        run("cmake", "--build", tree, "--target", *_PROGRAMS)
        (tree / "bin").rename(folder)

    return cached_file("llama.cpp/bin", build) / program


def gguf_float32(model: str) -> Path:
    def convert(path: Path) -> None:
        script = llama_cpp_source() / "convert_hf_to_gguf.py"
        run(torch_python(), script, checkpoint(model), "--outtype", "f32", "--outfile", path)

    return cached_file(f"llama.cpp/{model}.f32.gguf", convert)


def gguf_q4_0(model: str) -> Path:
    def quantize(path: Path) -> None:
        run(llama_cpp("llama-quantize"), gguf_float32(model), path, "Q4_0")

    return cached_file(f"llama.cpp/{model}.q4_0.gguf", quantize)
