"""Runs the programs in examples/."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xgraph as xg

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def run(tmp_path):
    def output_of(name, *arguments):
        command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    return output_of


def test_quickstart(run):
    lines = run("quickstart").splitlines()
    assert sum(map(float, lines[0].strip("[] ").split())) == pytest.approx(1, abs=1e-5)
    assert "GFLOP/s" in lines[2]


def test_transformer_block(run, example):
    assert "agree with the reference" in run("transformer_block", "--tokens", "9")
    module = example("transformer_block")
    w, x = module.random_weights(), np.random.default_rng(0).standard_normal((5, 256), np.float32)

    def norm(rows):
        return rows / np.sqrt(np.mean(rows**2, 1, keepdims=True) + 1e-5)

    q, k, v = (norm(x.astype(float)) @ w["qkv"].T).reshape(5, 3, 4, 64).swapaxes(0, 1)
    scores = np.exp(np.einsum("ihc,jhc->hij", q, k) / 8) * np.tri(5)
    mixed = np.einsum("hij,jhc->ihc", scores / scores.sum(2, keepdims=True), v)
    y = x + mixed.reshape(5, 256) @ w["out"].T
    gate = norm(y) @ w["gate"].T
    y += (gate / (1 + np.exp(-gate)) * (norm(y) @ w["up"].T)) @ w["down"].T
    np.testing.assert_allclose(xg.Session(module.decoder_block(w))(x[None])[0], y, atol=1e-4)


def test_gemm_sweep(run, tmp_path):
    run("gemm_sweep", "--sizes", "16", "48", "--seconds", "0.002")
    assert [r.settings["size"] for r in xg.Results.load(tmp_path / "gemm.json")] == [16, 16, 48, 48]
    assert len(list(tmp_path.glob("*.png"))) == 2


def test_each_dask_worker_compiles_once(run, example):
    from dask.distributed import Client

    assert "scored 700 rows on 1 workers" in run("score_with_dask", "--rows=700", "--workers=1")
    module = example("score_with_dask")
    graph = module.scorer()
    rows = np.random.default_rng(0).standard_normal((12 * module.BATCH, 64), np.float32)

    def count_compilations(dask_worker):
        from xgraph.cpu.backend import CpuBackend

        original, dask_worker.compilations = CpuBackend.compile, 0

        def counted(self, graph):
            dask_worker.compilations += 1
            return original(self, graph)

        CpuBackend.compile = counted

    with module.local_cluster(2) as cluster, Client(cluster) as client:
        client.run(count_compilations)
        scores = module.score(client, graph, rows)
        counts = client.run(lambda dask_worker: dask_worker.compilations)
    assert list(counts.values()) == [1, 1]
    np.testing.assert_allclose(scores, xg.Session(graph, device="reference")(rows), atol=1e-5)


@pytest.mark.network
@pytest.mark.parametrize("options", [[], ["--int8"]], ids=["float32", "int8"])
def test_classify_image(options, run):
    from skimage import data

    photos = Path(data.__file__).parent
    lines = run("classify_image", photos / "chelsea.png", photos / "coffee.png", *options)
    best_for_cat, best_for_coffee = lines.splitlines()[::3]
    assert "cat" in best_for_cat and "espresso" in best_for_coffee


@pytest.mark.network
def test_embed_sentences(run, example):
    import onnxruntime

    assert "Quantizing" in run("embed_sentences", "--quantize", "dynamic-int8").splitlines()[0]
    module = example("embed_sentences")
    path = module.hf_hub_download(module.REPOSITORY, "onnx/model.onnx")
    together = module.embed(xg.Session(xg.load(path)), module.SENTENCES)
    oracle = onnxruntime.InferenceSession(path)
    for sentence, vector in zip(module.SENTENCES, together, strict=True):
        mean = oracle.run(None, module.tokenize([sentence]))[0][0].mean(0)
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-5)
