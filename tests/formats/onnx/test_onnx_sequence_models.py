"""Small models that read sequences of any length, in the forms that their exporters write."""

import numpy as np
from onnx_models import check_some, model, normal, weights


def attention(name, keys, values):
    return f"""
        {name}_turned = Transpose <perm = [0, 2, 1]> ({keys})
        {name}_scores = MatMul(x, {name}_turned)
        {name}_weights = Softmax({name}_scores)
        {name} = MatMul({name}_weights, {values})
    """


def test_a_merged_decoder_projects_the_audio_only_on_its_first_step(device):
    """As in Whisper from Optimum, whose later steps return an empty array for the audio's keys."""
    first = f"""first () => (float[] first_y, float[] first_keys, float[] first_heard) {{
        first_keys = MatMul(x, to_keys)
        first_heard = MatMul(audio, to_keys)
        {attention("first_own", "first_keys", "first_keys")}
        {attention("first_cross", "first_heard", "first_heard")}
        first_y = Add(first_own, first_cross)
    }}"""
    later = f"""later () => (float[] later_y, float[] later_keys, float[] later_heard) {{
        new = MatMul(x, to_keys)
        later_keys = Concat <axis = 1> (past, new)
        later_heard = Identity(nothing)
        {attention("later_own", "later_keys", "later_keys")}
        {attention("later_cross", "past_heard", "past_heard")}
        later_y = Add(later_own, later_cross)
    }}"""
    network = model(
        "(int64[n, tokens] ids, float[n, frames, 8] audio, float[n, before, 8] past,"
        " float[n, frames, 8] past_heard, bool[1] use_cache) => (float y, float keys, float heard)",
        f"""
        x = Gather(table, ids)
        y, keys, heard = If <then_branch = {later}, else_branch = {first}> (use_cache)
        """,
        table=normal(10, 8),
        to_keys=weights(8, 8),
        nothing=np.zeros((0, 1, 8), np.float32),
    )
    audio, empty = normal(1, 12, 8), normal(1, 0, 8)
    runs = [[np.array([[1, 2, 3]]), audio, empty, empty, np.array([False])]]
    runs += [[np.array([[n]]), audio, normal(1, n, 8), -audio, np.array([True])] for n in (3, 4)]
    check_some(network, runs, device, sampled=2)


def test_a_tagger_reads_sentences_in_both_directions(device):
    network = model(
        "(int64[n, tokens] ids) => (float y)",
        """
        words = Gather(table, ids)
        steps = Transpose <perm = [1, 0, 2]> (words)
        batch = Shape <end = 1> (ids)
        state_shape = Concat <axis = 0> (directions, batch, hidden)
        zeros = ConstantOfShape(state_shape)
        both = LSTM <direction = "bidirectional", hidden_size = 5> (steps, w, r, b, , zeros, zeros)
        by_word = Transpose <perm = [2, 0, 1, 3]> (both)
        joined = Reshape(by_word, rows)
        scores = MatMul(joined, tags)
        y = LogSoftmax(scores)
        """,
        table=normal(10, 6),
        directions=[2],
        hidden=[5],
        w=weights(2, 20, 6),
        r=weights(2, 20, 5),
        b=normal(2, 40),
        rows=[0, 0, -1],
        tags=normal(10, 3),
    )
    runs = [[np.arange(n * t).reshape(n, t) % 10] for n, t in ((2, 7), (3, 19), (1, 1))]
    check_some(network, runs, device)


def test_a_text_recognizer_reads_a_line_of_any_width(device):
    """As in PaddleOCR: convolutions leave one row of columns, which then attend to each other."""
    network = model(
        "(float[n, 3, 8, width] line) => (float y)",
        f"""
        a = Conv <strides = [2, 1], pads = [1, 1, 1, 1]> (line, stem)
        b = HardSwish(a)
        c = AveragePool <kernel_shape = [4, 2], strides = [4, 2]> (b)
        d = Conv <pads = [0, 1, 0, 1]> (c, along)
        columns = Squeeze(d, row)
        x = Transpose <perm = [0, 2, 1]> (columns)
        {attention("mixed", "x", "x")}
        letters = MatMul(mixed, alphabet)
        y = Softmax(letters)
        """,
        stem=weights(32, 3, 3, 3),
        along=weights(8, 32, 1, 3),
        row=[2],
        alphabet=normal(8, 11),
    )
    check_some(network, [[normal(n, 3, 8, w)] for n, w in ((2, 21), (3, 30), (1, 2))], device)


def test_a_vision_transformer_resizes_its_positions_to_the_image(device):
    """As in DINOv2."""
    network = model(
        "(float[n, 3, height, width] image) => (float y)",
        f"""
        patches = Conv <strides = [4, 4]> (image, patch)
        grid = Shape <start = 2> (patches)
        sizes = Concat <axis = 0> (leading, grid)
        resized = Resize <mode = "cubic"> (positions, , , sizes)
        placed = Add(patches, resized)
        columns = Reshape(placed, flat)
        tokens = Transpose <perm = [0, 2, 1]> (columns)
        x = LayerNormalization(tokens, gamma)
        {attention("y", "x", "x")}
        """,
        patch=weights(8, 3, 4, 4),
        leading=[1, 8],
        positions=normal(1, 8, 5, 5),
        flat=[0, 8, -1],
        gamma=normal(8),
    )
    shapes = (2, 3, 12, 28), (3, 3, 21, 16), (1, 3, 4, 4)
    check_some(network, [[normal(*shape)] for shape in shapes], device)


def test_a_reranker_from_the_optimizer_ignores_its_padding(device):
    network = model(
        "(int64[n, tokens] ids, int64[n, tokens] mask) => (float y)",
        """
        x = Gather(table, ids)
        narrow = Cast <to = 6> (mask)
        lengths = ReduceSum <keepdims = 0> (narrow, along)
        mixed = com.microsoft.Attention <num_heads = 2> (x, projections, offsets, lengths)
        a = com.microsoft.SkipLayerNormalization <epsilon = 1e-12> (mixed, x, gamma, beta, beta)
        b = com.microsoft.BiasGelu(a, beta)
        first = Gather <axis = 1> (b, zero)
        y = MatMul(first, score)
        """,
        table=normal(10, 8),
        along=[1],
        projections=weights(8, 24),
        offsets=normal(24),
        gamma=normal(8),
        beta=normal(8, seed=1),
        zero=0,
        score=normal(8, 1),
    )
    runs = [
        [np.arange(n * t).reshape(n, t) % 10, np.tri(n, t, t // 2, np.int64)]
        for n, t in ((2, 7), (3, 12), (1, 1))
    ]
    check_some(network, runs, device)
