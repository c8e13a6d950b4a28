"""The operators of ONNX Runtime that exported transformers use, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from devices import CPUS, DEVICES
from onnx_attention import HEADS, SHARED, SIZE, call, declared, grouped, step, tables
from onnx_models import check, load, model, normal, oracle

import xgraph as xg

#: Tokens, the length of the past, the total, and each sequence's length.
STEPS = [
    (5, 0, 5, [5, 5]),
    (5, 0, 5, [3, 5, 1]),  # Padded on the right.
    (1, 5, 6, [4, 6, 2]),
    (1, 0, 1, [1]),
    (3, 6, 9, [9]),
    (3, 6, 9, [7]),
    (4, 12, 4, [4, 2]),  # Buffers of the greatest length.
    (1, 12, 5, [5, 3]),
    (2, 12, 7, [7]),
]
GROUPED = {
    "packed": {},
    "apart": {"packed": False, "do_rotary": 1, "scale": 0.4},
    "rotary": {"do_rotary": 1},
    "interleaved": {"do_rotary": 1, "rotary_interleaved": 1},
    "window": {"local_window_size": 3},
    "softcap": {"softcap": 1.5, "extra": ["bias"], "local_window_size": 4},
    "smooth": {"smooth_softmax": 1},
    "sink": {"extra": ["sink"]},
    "positions": {"do_rotary": 1, "extra": ["places", "bias"]},
    "bidirectional": {"causal": 0},
}


def check_steps(proto, steps, device=None):
    """What a padding token gives is not specified."""
    graph = load(proto)
    session = device(graph) if device else xg.Session(graph, device="reference")
    for tokens, past, total, lengths in steps:
        arrays = step(proto, tokens, past, total, lengths)
        for i, (actual, wanted) in enumerate(
            zip(session(*arrays), oracle(proto, *arrays), strict=True)
        ):
            assert actual.shape == wanted.shape
            for row, length in enumerate(lengths):
                part = np.s_[row, :, :length] if i else np.s_[row, :length]
                np.testing.assert_allclose(actual[part], wanted[part], atol=2e-5)


@pytest.mark.parametrize("name", GROUPED)
def test_group_query_attention(name):
    check_steps(grouped(**GROUPED[name]), STEPS, CPUS[-1])


def test_group_query_attention_on_every_device(device):
    check_steps(grouped(do_rotary=1), STEPS[1:3] if device.sampled else STEPS, device)


@pytest.mark.parametrize("sizes", STEPS[1::2], ids=str)
def test_group_query_attention_with_fixed_sizes(sizes):
    check_steps(grouped(do_rotary=1, sizes=(len(sizes[3]), *sizes[:3])), [sizes], CPUS[-1])


@pytest.mark.parametrize("present", ["total", "past"])
def test_a_total_that_is_an_input(present):
    proto = model(
        """(float[1, n, 128] q, float[1, 2, past, 16] pk, float[1, 2, past, 16] pv,
        int32[1] lengths, int32 count) => (float[] y, float[] keys, float[] values)""",
        call(
            "GroupQueryAttention",
            ["q", "", "", "pk", "pv", "lengths", "count"],
            "y, keys, values",
            num_heads=HEADS,
            kv_num_heads=SHARED,
        ),
    )
    for output in proto.graph.output[1:]:
        output.type.CopyFrom(proto.graph.input[1].type)
        output.type.tensor_type.shape.dim[2].dim_param = present

    def arrays(past, total):
        caches = normal(2, 1, 2, past, 16) * (np.arange(past) < total - 2)[:, None]
        return normal(1, 2, 128), *caches, np.int32([total - 1]), np.array(total, np.int32)

    fits, misfits = arrays(3, 5), arrays(9, 5)
    if present == "past":
        fits, misfits = misfits, fits
    check(proto, fits)
    with pytest.raises(xg.Error, match="out of range"):
        xg.Session(load(proto))(*misfits)


def test_group_query_attention_without_a_past():
    names = ["q", "", "", "", "", "lengths", "count"]
    body = call("GroupQueryAttention", names, "y, k, v", num_heads=HEADS, kv_num_heads=SHARED)
    signature = "(float[1, 3, 128] q) => (float[] y, float[] k, float[] v)"
    check(model(signature, body, lengths=np.int32([2]), count=np.int32(3)), [normal(1, 3, 128)])


@pytest.mark.parametrize(
    "setting", [{"qk_output": 1}, {"sliding_window_cache": 1}, {"k_quant_type": '"PER_TENSOR"'}]
)
def test_what_group_query_attention_refuses(setting):
    with pytest.raises(xg.Error, match=next(iter(setting))):
        load(grouped(**setting))


WIDTH = HEADS * SIZE
KEYS = {"k": normal(2, 5, WIDTH), "v": normal(2, 5, WIDTH, seed=1)}
PAST = {"pk": normal(2, HEADS, 4, SIZE), "pv": normal(2, HEADS, 4, SIZE, seed=1)}
PADDING = np.int32([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1]])
MULTI_HEAD = {
    "plain": KEYS,
    "wider values": {**KEYS, "v": normal(2, 5, 2 * WIDTH), "bias": normal(4 * WIDTH)},
    "by heads": {"k": PAST["pk"], "v": PAST["pv"], "bias": normal(3 * WIDTH)},
    "padding": {**KEYS, "mask": PADDING},
    "lengths": {**KEYS, "mask": np.int32([2, 5])},
    "mask for each query": {**KEYS, "mask": (normal(2, 5, 5) > -1).astype(np.int32)},
    "added": {**KEYS, "added": normal(1, HEADS, 5, 5), "mask": PADDING},
    "past": {**KEYS, **PAST, "added": normal(2, 1, 5, 9), "bias": normal(3 * WIDTH)},
    "fewer keys": {name: array[:, :3] for name, array in KEYS.items()},
    "fewer keys, past": {**{name: array[:, :3] for name, array in KEYS.items()}, **PAST},
}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("name", MULTI_HEAD)
def test_multi_head_attention(name, unidirectional):
    given = {"q": normal(2, 5, WIDTH, seed=2), **MULTI_HEAD[name]}
    names = [x * (x in given) for x in ("q", "k", "v", "bias", "mask", "added", "pk", "pv")]
    outputs = ["y", "keys", "values"][: 3 if "pk" in given else 1]
    settings = {"num_heads": HEADS, "unidirectional": unidirectional}
    settings |= {"scale": 0.3, "mask_filter_value": -3.0} if "added" in given else {}
    for sizes in (), ("b",):
        inputs = [declared(x, a, *sizes * (a.shape[0] == 2)) for x, a in given.items()]
        signature = f"({', '.join(inputs)}) => ({', '.join(f'float[] {x}' for x in outputs)})"
        proto = model(signature, call("MultiHeadAttention", names, ", ".join(outputs), **settings))
        ops = check(proto, given.values(), tolerance=1e-3 if "mask" in given else 1e-5)
        assert ops["attention"] == 1


@pytest.mark.parametrize("count", [2, 3])
def test_packed_multi_head_attention(count):
    """ONNX Runtime's CPU takes these only apart."""
    q, k, v = normal(3, 2, 5, WIDTH)
    packed = np.stack([x.reshape(2, 5, HEADS, SIZE) for x in (q, k, v)[-count:]], 3)

    def attention(**given):
        inputs = ", ".join(declared(*item) for item in given.items())
        body = call("MultiHeadAttention", given, "y", num_heads=HEADS)
        return model(f"({inputs}) => (float[] y)", body), *given.values()

    proto, *arrays = attention(q=packed) if count == 3 else attention(q=q, k=packed)
    (wanted,) = oracle(*attention(q=q, k=k, v=v))
    np.testing.assert_allclose(xg.Session(load(proto))(*arrays), wanted, atol=1e-5)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("turned", [0, 8])
@pytest.mark.parametrize("shape", [("b", "n", WIDTH), ("b", HEADS, "n", SIZE)], ids=len)
@pytest.mark.parametrize("places", ["1", "b, n"])
def test_rotary_embedding(interleaved, turned, shape, places):
    settings = {"rotary_embedding_dim": turned, "num_heads": HEADS} if turned else {}
    proto = model(
        f"(float[{', '.join(map(str, shape))}] x, int64[{places}] p) => (float[] y)",
        call("RotaryEmbedding", ["x", "p", "cos", "sin"], "y", interleaved=interleaved, **settings),
        **tables((turned or SIZE) // 2),
    )
    runs = [
        [
            normal(*({"b": b, "n": n}.get(size, size) for size in shape)),
            np.random.default_rng(n).integers(0, 30, 1 if places == "1" else (b, n)),
        ]
        for b, n in [(2, 3), (1, 1)]
    ]
    check(proto, *runs, device=CPUS[-1])


@pytest.mark.parametrize("skip", ["b, n, 24", "1, n, 24", "n, 24"])
@pytest.mark.parametrize("simplified", [False, True])
@pytest.mark.parametrize("optional", [False, True])
def test_skip_normalization(skip, simplified, optional):
    names = ["x", "skip", "gamma", *["beta", "bias"][simplified:] * optional]
    outputs = ["y", *["mean", "factor", "total"] * optional]
    proto = model(
        f"(float[b, n, 24] x, float[{skip}] skip) => (float[] {', float[] '.join(outputs)})",
        call(
            f"Skip{'Simplified' * simplified}LayerNormalization",
            names,
            ", ".join(outputs),
            **{"epsilon": 0.1} if optional else {},
        ),
        **{name: normal(24, seed=i) for i, name in enumerate(names[2:])},
    )
    shape = {"b": (2, 3, 24), "1": (1, 3, 24), "n": (3, 24)}[skip[0]]
    ops = check(proto, [normal(2, 3, 24), normal(*shape, seed=1)], device=CPUS[-1])
    assert ops["rms_norm" if simplified else "layer_norm"] == 1


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "axis", "blocked"),
    [
        *((np.uint8, bits, (9, 48), 0, 1) for bits in (2, 4, 8)),
        (np.uint8, 4, (9, 2, 40), 0, -1),
        (ml_dtypes.int4, 4, (9, 48), 0, 1),
        (ml_dtypes.uint4, 4, (9, 35), 0, 1),
        (ml_dtypes.int4, 4, (40, 6), 0, 0),
        (ml_dtypes.uint4, 4, (20, 3, 9), 2, 0),
        (ml_dtypes.int4, 4, (3, 9, 20), 1, 2),
    ],
)
def test_gather_block_quantized(dtype, bits, shape, axis, blocked, has_zeros):
    rng = np.random.default_rng(bits)
    blocks = list(shape)
    blocks[blocked] = -(-shape[blocked] // 16)

    def stored(shape):
        if dtype is np.uint8:
            return rng.integers(0, 256, (*shape[:-1], -(-shape[-1] * bits // 8)), np.uint8)
        return (rng.integers(0, 16, shape) - 8 * (dtype is ml_dtypes.int4)).astype(dtype)

    proto = model(
        "(int64[b, n] indices) => (float[] y)",
        call(
            "GatherBlockQuantized",
            ["table", "indices", "scales", *["zeros"] * has_zeros],
            "y",
            bits=bits,
            block_size=16,
            gather_axis=axis,
            quantize_axis=blocked,
        ),
        opset=21,
        table=stored(shape),
        scales=normal(*blocks),
        zeros=stored(blocks),
    )
    count = shape[axis]
    indices = np.array([[0, count - 1, -1], [-count, count, 3]])
    for device in CPUS[-1], *DEVICES[-1:] * (shape == (9, 48) and has_zeros):
        device.require()
        check(proto, [indices], device=device)
    constants = [x.data for x in load(proto).values if x.data is not None]
    assert max(a.nbytes for a in constants) <= max(np.prod(shape), 4 * np.prod(blocks))
