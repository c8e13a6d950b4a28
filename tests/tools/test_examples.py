"""Runs the programs in examples/."""

import importlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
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
    def output_of(name, *arguments, typed=None):
        command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True, input=typed)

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


def test_image_features(run, example, tmp_path):
    from onnx_models import model, oracle, weights

    body = "maps = Conv(x, filter) flat = Flatten(maps) y = Gemm<transB=1>(flat, head)"
    parameters = {"filter": weights(4, 3, 3, 3), "head": weights(10, 48)}
    proto = model("(float[n, 3, 6, 5] x) => (float y)", body, **parameters)
    (tmp_path / "net.onnx").write_bytes(proto.SerializeToString())
    assert "prepare" in run("image_features", "net.onnx", "flat")

    module, pixels = example("image_features"), np.arange(180, dtype=np.uint8).reshape(2, 6, 5, 3)
    proto.graph.output[0].name = "flat"
    (flat,) = oracle(proto, ((pixels - module.MEAN) / module.DEVIATION).transpose(0, 3, 1, 2))
    features = xg.Session(xg.load(tmp_path / "features.xg"))(pixels)
    np.testing.assert_allclose(features, flat / np.linalg.norm(flat, axis=1)[:, None], atol=1e-5)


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

        original, dask_worker.compilations = CpuBackend._compile, 0

        def counted(*arguments):
            dask_worker.compilations += 1
            return original(*arguments)

        CpuBackend._compile = counted

    with module.local_cluster(2) as cluster, Client(cluster) as client:
        client.run(count_compilations)
        scores = module.score(client, graph, rows)
        counts = client.run(lambda dask_worker: dask_worker.compilations)
    assert list(counts.values()) == [1, 1]
    np.testing.assert_allclose(scores, xg.Session(graph, device="reference")(rows), atol=1e-5)


def test_chunks_of_audio_give_the_offline_result(device, example):
    module = example("stream_audio")
    w, sound = module.random_weights(), np.random.default_rng(0).standard_normal(400, np.float32)
    loudness = np.sqrt(np.cumsum(sound.astype(float) ** 2) / np.arange(1, 401) + 1e-6)
    x = np.outer(sound / loudness, w["in"])
    for dilation in module.DILATIONS:
        padded = np.pad(x, ((2 * dilation, 0), (0, 0)))
        y = sum(
            padded[tap * dilation :][:400] @ w[f"layer{dilation}"][:, tap].T for tap in range(3)
        )
        x = x + np.tanh(y[:, :16]) / (1 + np.exp(-y[:, 16:]))
    offline = 1 / (1 + np.exp(-x @ w["out"][0]))

    session = device(module.detector(w))
    state = session.new_state()
    streamed = [session(chunk, state=state) for chunk in np.split(sound, [0, 1, 2, 2, 101, 270])]
    np.testing.assert_allclose(np.concatenate(streamed), offline, atol=1e-5)


def test_stream_audio(run):
    assert float(run("stream_audio").split()[-1]) < 1e-4


LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 128,
    },
}
# What the transformers library computes for that configuration.
FREQUENCIES = [1, 0.31622776, 0.04275118, 0.00395285, 0.00125, 0.00039528, 0.000125, 0.00003953]


@pytest.fixture
def checkpoint(tmp_path):
    """Writes a small Llama with two heads of keys, in two files, and returns its weights."""
    from safetensors.numpy import save_file

    layer = {"input_layernorm": (64,), "post_attention_layernorm": (64,), "mlp.down_proj": (64, 96)}
    layer |= {f"self_attn.{name}_proj": (32 if name in "kv" else 64, 64) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (96, 64) for name in ("gate", "up")}
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (50, 64), "model.norm": (64,), "lm_head": (50, 64)}
    rng = np.random.default_rng(0)

    def draw(shape):
        if len(shape) == 1:
            return rng.normal(1, 0.15, shape)
        # Four bits hold these exactly, so a quantized model errs only in its activations.
        steps = rng.integers(-7, 8, shape)
        steps[:, ::32], steps[:, 1::32] = -8, 7
        return steps / 32

    weights = [(f"{name}.weight", draw(s).astype(ml_dtypes.bfloat16)) for name, s in shapes.items()]
    for shard in (0, 1):
        save_file(dict(weights[shard::2]), tmp_path / f"model-{shard}.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return {name.removesuffix(".weight"): array.astype(float) for name, array in weights}


def llama_logits(w, tokens):
    """For every position at once, with no cache."""

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, 1, keepdims=True) + 1e-5) * w[name]

    def turned(x):
        angles = np.outer(range(n), FREQUENCIES)[:, None]
        pairs = (x[..., :8] + 1j * x[..., 8:]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], -1)

    x, n = w["model.embed_tokens"][tokens], len(tokens)
    for layer in ("model.layers.0", "model.layers.1"):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((y @ w[f"{layer}.self_attn.{c}_proj"].T).reshape(n, -1, 16) for c in "qkv")
        scores = np.exp(np.einsum("ihc,jhc->hij", turned(q), turned(k).repeat(2, 1)) / 4) * np.tri(
            n
        )
        mixed = np.einsum("hij,jhc->ihc", scores / scores.sum(2, keepdims=True), v.repeat(2, 1))
        x = x + mixed.reshape(n, 64) @ w[f"{layer}.self_attn.o_proj"].T
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (y @ w[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj"].T
    return norm(x, "model.norm") @ w["lm_head"].T


def error_of_steps(session, weights):
    state, tokens = session.new_state(), np.random.default_rng(1).integers(0, 50, 25)
    ends = np.array([12, 13, 24, 25])
    actual = [session(part, state=state) for part in np.split(tokens, ends[:-1])]
    expected = llama_logits(weights, tokens)[ends - 1]
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_llama_in_float32(example, checkpoint, tmp_path):
    b = xg.Builder()
    b.output("logits", example("llama").Llama.load(tmp_path, np.float32).logits(b))
    assert error_of_steps(xg.Session(b.build()), checkpoint) < 1e-5


def test_llama_in_4_bits(device, example, checkpoint, tmp_path):
    b = xg.Builder()
    b.output("logits", example("llama").Llama.load(tmp_path).logits(b))
    assert error_of_steps(device(xg.quantize(b.build(), "int4")), checkpoint) < 0.05


def test_llama_samples_by_temperature(example, checkpoint, tmp_path):
    session = xg.Session(example("llama").Llama.load(tmp_path, np.float32).graph(temperature=0.7))
    picked = [session([3, 1, 4], u / 200, state=session.new_state())[0] for u in range(201)]
    odds = np.exp(llama_logits(checkpoint, [3, 1, 4])[-1] / 0.7)
    np.testing.assert_allclose(
        np.bincount(picked, minlength=50) / 200, odds / odds.sum(), atol=0.01
    )


def test_llama_chat_remembers_the_conversation(run, checkpoint, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }} {{ eos_token }} {% endfor %}"
    settings = {"chat_template": template, "eos_token": "w1"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    replies = run("llama", tmp_path, "--float32", "--limit=4", typed="w5 w6 w7\nw8 w9\n")

    tokens = []
    for message, reply in zip([[5, 6, 7], [8, 9]], replies.splitlines(), strict=True):
        tokens += [*message, 1]
        for _ in range(4):
            tokens.append(llama_logits(checkpoint, tokens)[-1].argmax())
        assert reply.split() == [f"w{token}" for token in tokens[-4:]]
        tokens.append(1)


@pytest.mark.network
def test_smollm2_picks_the_tokens_that_pytorch_does(run, example):
    from huggingface_hub import snapshot_download

    assert "Paris" in run("llama", "--limit=20", typed="What is the capital of France?\n")
    # From transformers in float32, for "Why is the sky blue?" in the model's chat template.
    prompt = """1 9690 198 2683 359 253 5356 5646 11173 3365 3511 308 34519 28 7018 411 407
        19712 8182 2 198 1 4093 198 4898 314 260 6376 4461 47 2 198 1 520 9531 198"""
    reply = """504 6376 314 4461 975 282 253 980 1217 13739 43464 24484 30 669 314 260 24484
        282 1420 411 5383 5469 281 260 5264 28 4170 9004 284 4983 6756 30 1550 8118
        13351 260 2591 506 5264 28 357 13242 623 5469 30 198 198 504"""
    prompt, reply = ([int(token) for token in text.split()] for text in (prompt, reply))
    module = example("llama")
    folder = Path(snapshot_download(module.REPOSITORY, allow_patterns=module.FILES))
    session = xg.Session(module.Llama.load(folder, np.float32).graph())
    tokens = module.generate(session, session.new_state(), prompt)
    assert list(itertools.islice(tokens, len(reply))) == reply


@pytest.mark.network
@pytest.mark.parametrize("options", [[], ["--int8"]], ids=["float32", "int8"])
def test_classify_image(options, run):
    from skimage import data

    photos = Path(data.__file__).parent
    lines = run("classify_image", photos / "chelsea.png", photos / "coffee.png", *options)
    best_for_cat, best_for_coffee = lines.splitlines()[::3]
    assert "cat" in best_for_cat and "espresso" in best_for_coffee


@pytest.mark.network
def test_detect_objects(run):
    from skimage import data

    lines = run("detect_objects", Path(data.__file__).parent / "coffee.png", "--side=500")
    (cup,) = (line for line in lines.splitlines() if "cup" in line)
    box = np.array(cup.partition("[")[2].strip("]").split(), int)
    np.testing.assert_allclose(box, [172, 19, 411, 283], atol=25)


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
