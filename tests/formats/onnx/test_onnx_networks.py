"""Networks as exporters write them: the right results, from the few large ops that they mean."""

import numpy as np
import pytest
from onnx_models import check, load, model, normal, weights


def test_a_cnn_is_transposed_only_at_its_input(device):
    network = model(
        "(float[n, 3, 16, 16] x) => (float y)",
        """
        a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, stem)
        b = BatchNormalization(a, gamma, beta, mean, variance)
        gate = Sigmoid(b)
        c = Mul(b, gate)
        padded = Pad(c, pads)
        d = Conv <group = 8> (padded, depthwise)
        pooled = GlobalAveragePool(d)
        squeezed = Conv(pooled, excite, beta)
        scale = HardSigmoid <alpha = 0.16666667> (squeezed)
        e = Mul(scale, d)
        f = Add(e, c)
        left, right = Split <axis = 1, num_outputs = 2> (f)
        small = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (left)
        large = Resize(small, , twice)
        g = Concat <axis = 1> (right, large)
        h = PRelu(g, slopes)
        flat = Flatten(h)
        y = Gemm <transB = 1> (flat, classes)
        """,
        stem=weights(8, 3, 3, 3),
        gamma=normal(8, seed=1),
        beta=normal(8, seed=2),
        mean=normal(8, seed=3),
        variance=np.abs(normal(8)) + 1,
        pads=[0, 0, 1, 1, 0, 0, 1, 1],
        depthwise=weights(8, 1, 3, 3),
        excite=weights(8, 8, 1, 1),
        twice=[1.0, 1.0, 2.0, 2.0],
        slopes=normal(8, 1, 1),
        classes=weights(5, 512),
    )
    ops = check(network, [normal(1, 3, 16, 16)], [normal(3, 3, 16, 16)], device=device)
    wanted = {"transpose": 1, "silu": 1, "multiply": 1, "add": 1, "pad": 0}
    assert {name: ops[name] for name in wanted} == wanted


def test_a_unet_takes_images_of_any_size(device):
    network = model(
        "(float[n, 3, h, w] x) => (float y)",
        """
        a = Conv <auto_pad = "SAME_UPPER"> (x, first)
        shape = Shape(a)
        groups = Reshape(a, grouped)
        normalized = InstanceNormalization(groups, ones, zeros)
        b = Reshape(normalized, shape)
        c = Conv <auto_pad = "SAME_LOWER", strides = [2, 2]> (b, down)
        d = ConvTranspose <strides = [2, 2]> (c, up)
        e = Resize <mode = "linear"> (d, , , shape)
        f = Concat <axis = 1> (e, b)
        y = Softmax <axis = 1> (f)
        """,
        first=weights(4, 3, 3, 3),
        grouped=[0, 2, -1],
        ones=[1.0, 1.0],
        zeros=[0.0, 0.0],
        down=weights(6, 4, 3, 3),
        up=weights(6, 4, 2, 2),
    )
    ops = check(network, [normal(2, 3, 8, 12)], [normal(1, 3, 7, 5)], device=device)
    assert ops["transpose"] == 2
    assert load(network).outputs[0].shape == ("n", 8, "h", "w")


HEADS = """
    {0}_product = MatMul(h, {0}_weights)
    {0}_rows = Add(bias, {0}_product)
    {0}_heads = Reshape({0}_rows, heads_shape)
    {0} = Transpose <perm = {1}> ({0}_heads)
"""
ENCODER = f"""
    shape = Shape(ids)
    length = Gather(shape, one)
    lengths = Unsqueeze <axes = [0]> (length)
    places = Slice(all_places, start, lengths, second)
    words = Gather(vocabulary, ids)
    where = Gather(positions, places)
    x = Add(words, where)
    mean = ReduceMean <axes = [-1]> (x)
    centered = Sub(x, mean)
    squares = Pow(centered, two)
    variance = ReduceMean <axes = [-1]> (squares)
    shifted = Add(variance, eps)
    deviation = Sqrt(shifted)
    unit = Div(centered, deviation)
    scaled = Mul(unit, gain)
    h = Add(scaled, bias)
    heads_shape = Concat <axis = 0> (shape, per_head)
    {HEADS.format("q", [0, 2, 1, 3])}
    {HEADS.format("k", [0, 2, 3, 1])}
    {HEADS.format("v", [0, 2, 1, 3])}
    kept = Unsqueeze <axes = [1, 2]> (mask)
    kept_float = Cast <to = 1> (kept)
    dropped = Sub(unity, kept_float)
    penalty = Mul(dropped, lowest)
    products = MatMul(q, k)
    scores = Div(products, two)
    masked = Add(scores, penalty)
    shares = Softmax <axis = 3> (masked)
    mixed = MatMul(shares, v)
    by_token = Transpose <perm = [0, 2, 1, 3]> (mixed)
    rows_shape = Concat <axis = 0> (shape, rest)
    rows = Reshape(by_token, rows_shape)
    inner = Div(rows, root_two)
    erf = Erf(inner)
    gate = Add(erf, unity)
    gated = Mul(rows, gate)
    y = Mul(gated, half)
"""


def test_an_encoder_with_dynamic_batch_and_length(device):
    network = model(
        "(int64[batch, length] ids, int64[batch, length] mask) => (float y)",
        ENCODER,
        opset=11,
        **{f"{name}_weights": weights(8, 8, seed=ord(name)) for name in "qkv"},
        **{"one": 1, "start": [0], "second": [1], "per_head": [2, 4], "rest": [-1]},
        **{"two": 2.0, "unity": 1.0, "half": 0.5, "root_two": 2**0.5, "eps": 1e-12},
        lowest=np.finfo(np.float32).min,
        all_places=np.arange(32)[None],
        vocabulary=normal(50, 8),
        positions=normal(32, 8),
        gain=normal(8, seed=1),
        bias=normal(8, seed=2),
    )
    runs = [
        [np.arange(batch * length).reshape(batch, -1), np.tri(batch, length, 2, np.int64)]
        for batch, length in [(1, 1), (3, 7), (2, 20)]
    ]
    ops = check(network, *runs, device=device)
    wanted = {"layer_norm": 1, "attention": 1, "gelu": 1, "fully_connected": 3, "add": 1}
    assert {name: ops[name] for name in wanted} == wanted
    graph = load(network)
    assert graph.outputs[0].shape == ("batch", "length", 8)
    (attention,) = (node for node in graph.nodes if node.op.name == "attention")
    assert attention.inputs[3].shape == ("batch", 1, 1, "length")


def test_a_decoder_step_with_a_cache_and_grouped_heads(device):
    repeat = """
        {0}_all = Concat <axis = 2> ({0}_past, {0}_new)
        {0}_single = Unsqueeze({0}_all, third)
        {0}_copies = Expand({0}_single, copies)
        {0} = Reshape({0}_copies, merged)
    """
    network = model(
        """(float[b, 4, n, 8] q, float[b, 2, n, 8] k_new, float[b, 2, n, 8] v_new,
            float[b, 2, past, 8] k_past, float[b, 2, past, 8] v_past)
           => (float y, float k_all, float v_all)""",
        f"""
        {repeat.format("k")}
        {repeat.format("v")}
        total = Shape <start = 2, end = 3> (k)
        first = Shape <start = 2, end = 3> (k_past)
        rows = Slice(triangle, first, total, third)
        allowed = Slice(rows, start, total, fourth)
        columns = Transpose <perm = [0, 1, 3, 2]> (k)
        products = MatMul(q, columns)
        scores = Mul(products, scale)
        masked = Where(allowed, scores, lowest)
        shares = Softmax(masked)
        y = MatMul(shares, v)
        """,
        **{"start": [0], "third": [2], "fourth": [3], "scale": 0.35, "lowest": -3e38},
        copies=[1, 1, 2, 1, 1],
        merged=[0, 4, -1, 8],
        triangle=np.tri(16, dtype=bool)[None, None],
    )
    runs = [
        [
            normal(2, 4, n, 8),
            *(normal(2, 2, t, 8, seed=i) for i, t in enumerate((n, n, past, past))),
        ]
        for n, past in [(5, 0), (1, 5), (3, 6)]
    ]
    check(network, *runs, device=device)
    (attention,) = (node for node in load(network).nodes if node.op.name == "attention")
    assert attention.inputs[1].shape[1] == 2


@pytest.mark.parametrize("size", [4, 5, 6, 7])
def test_sizes_that_pass_through_floats(size):
    network = model(
        "(float[n] x) => (float y)",
        """
        shape = Shape(x)
        size = Cast <to = 1> (shape)
        thirds = Div(size, three)
        whole = Ceil(thirds)
        scaled = Mul(whole, factor)
        count = Cast <to = 7> (scaled)
        y = Tile(x, count)
        """,
        three=3.0,
        factor=1.5,
    )
    check(network, [normal(size)])
