"""Small models that between them reach every TFLite rule. Each takes a Model and gives outputs."""

import functools
import zlib

import numpy as np
import pytest
from tflite_models import Model

CASES = {}
IMAGE = (2, 7, 6, 4)
INT8, UINT8 = (0.05, -3), (0.05, 120)
QUANTS = {"float32": None, "int8": INT8, "uint8": UINT8}


def case(*rows):
    def add(function):
        for row in rows or [()]:
            row = row if isinstance(row, tuple) else (row,)
            name = "-".join([function.__name__, *map(str, row)]).replace(" ", "")
            CASES[name] = functools.partial(lambda row, m: function(m, *row), row)
        return function

    return add


def build(name):
    """The model's bytes, and arrays for its inputs."""
    m = Model(zlib.crc32(name.encode()))
    return m.to_bytes(CASES[name](m)), m.arrays


@case("ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGISTIC", "LOG_SOFTMAX", "NEG")
@case("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "ROUND", "SIGN", "SIN", "SQUARE", "TANH")
@case("ZEROS_LIKE")
def unary(m, name):
    return m.op(name, m.input(m.random((3, 17)) * 4))


@case("LOG", "SQRT", "RSQRT")
def positive(m, name):
    return m.op(name, m.input(abs(m.random((3, 17))) + 0.1))


@case(
    ("LOGISTIC", 1 / 256, -128),
    ("TANH", 1 / 128, 0),
    ("HARD_SWISH", 0.03, -90),
    ("RELU6", 0.03, -128),
)
def quantized_unary(m, name, *quant):
    return m.op(name, m.input((3, 70), "int8", INT8), quant=quant)


@case(
    ("GELU", "Gelu", "approximate", True),
    ("GELU", "Gelu", "approximate", False),
    ("LEAKY_RELU", "LeakyRelu", "alpha", 0.3),
    ("SOFTMAX", "Softmax", "beta", 1.0),
    ("SOFTMAX", "Softmax", "beta", 0.4),
    ("L2_NORMALIZATION", "L2Norm", "activation", "NONE"),
    ("SPACE_TO_DEPTH", "SpaceToDepth", "block_size", 2),
    ("DEPTH_TO_SPACE", "DepthToSpace", "block_size", 2),
    ("SQUEEZE", "Squeeze", "squeeze_dims", (0,)),
    ("RESHAPE", "Reshape", "new_shape", (4, -1)),
)
def one_option(m, name, options, key, setting):
    return m.op(name, m.input((1, 4, 6, 8)), options=options, **{key: setting})


@case("SAME", "VALID")
def conv3d(m, padding):
    steps = {"stride_d": 2, "stride_h": 1, "stride_w": 3, "dilation_h": 2}
    operands = m.input((2, 6, 7, 8, 3)), m.random((3, 2, 3, 3, 5)), m.random((5,))
    return m.op("CONV_3D", *operands, options="Conv3D", padding=padding, activation="RELU", **steps)


@case(("int8", -128), ("uint8", 0))
def quantized_softmax(m, dtype, zero):
    x = m.input((9, 5), dtype, QUANTS[dtype])
    return m.op("SOFTMAX", x, options="Softmax", beta=1.0, quant=(1 / 256, zero))


@case(*[(name, dtype) for name in ("ADD", "SUB", "MUL") for dtype in QUANTS], ("DIV", "float32"))
def fused_binary(m, name, dtype):
    x, y = (m.input(shape, dtype, QUANTS[dtype]) for shape in [(2, 1, 9), (5, 9)])
    quant = QUANTS[dtype] and (0.08, 7)
    return m.op(name, x, y, options=name.title(), activation="RELU6", quant=quant)


@case("MAXIMUM", "MINIMUM", "PRELU", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD")
def binary(m, name):
    return m.op(name, m.input((2, 3, 9)), m.input((3, 1)))


@case("POW", "ATAN2")
def same_shapes(m, name):
    return m.op(name, m.input(abs(m.random((3, 9)))), m.input((3, 9)))


@case("DIV", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT")
def integers(m, name):
    divisors = [1, 2, 3, 7] if name == "RIGHT_SHIFT" else [-7, -2, 3, 7]
    return m.op(name, m.input((9, 4), "int32"), divisors)


@case("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def compare(m, name):
    return m.op(name, m.input(np.int32([[1], [2], [3]])), [1, 2, 3], dtype="bool")


@case()
def logic(m):
    p, q = m.input((4, 5), "bool"), m.input((4, 5), "bool")
    reduced = [m.op(name, p, [0], options="Reducer") for name in ("REDUCE_ANY", "REDUCE_ALL")]
    return [m.op("LOGICAL_AND", p, q), m.op("LOGICAL_OR", p, q), m.op("LOGICAL_NOT", p), *reduced]


@case("SELECT", "SELECT_V2")
def select(m, name):
    condition = m.input(np.array([True, False, True]))
    return m.op(name, condition, m.input((3, 3)), m.input((3, 3)), dtype="float32")


@case()
def add_many(m):
    return m.op("ADD_N", *(m.input((3, 4)) for _ in range(3)))


@case()
def conversions(m):
    x = m.input(m.random((5, 9)) * 4)
    signed = m.op("QUANTIZE", x, dtype="int8", quant=INT8)
    unsigned = m.op("QUANTIZE", signed, dtype="uint8", quant=(0.05, 125))
    return [unsigned, m.op("DEQUANTIZE", unsigned, dtype="float32"), m.op("CAST", x, dtype="int32")]


@case(
    *[
        (name, keep)
        for name in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
        for keep in (0, 1)
    ]
)
def reduce(m, name, keep):
    return m.op(name, m.input((2, 3, 4)), [0, -1, 2], options="Reducer", keep_dims=keep)


@case()
def integer_mean(m):
    return m.op("MEAN", m.input((3, 9), "int32"), [0], options="Reducer")


@case("int8", "uint8")
def quantized_mean(m, dtype):
    x = m.input(IMAGE, dtype, QUANTS[dtype])
    return m.op("MEAN", x, [1, 2], options="Reducer", keep_dims=True, quant=(0.02, 100))


@case(("ARG_MAX", "ArgMax", "int32"), ("ARG_MIN", "ArgMin", "int64"))
def position(m, name, options, dtype):
    return m.op(
        name, m.input((3, 9, 2)), [1], options=options, dtype=dtype, output_type=dtype.upper()
    )


@case((0, 0), (0, 1), (1, 0), (1, 1))
def cumsum(m, exclusive, reverse):
    return m.op(
        "CUMSUM", m.input((3, 5)), -1, options="Cumsum", exclusive=exclusive, reverse=reverse
    )


def layer(m, kind, shape, filter, axis=0):
    """An input, weights, a bias and the result's parameters, in one of TFLite's schemes."""
    channels = filter[axis]
    scales = np.linspace(0.004, 0.008, channels)
    if kind in ("int8", "uint8"):
        scales, zero = (scales, 0) if kind == "int8" else (0.004, 131)
        weights = m.constant(m.random(filter, kind), (scales, zero, axis))
        bias = m.constant(m.random(channels, "int32") * 40, (scales * 0.05, 0))
        return m.input(shape, kind, QUANTS[kind]), weights, bias, (0.2, QUANTS[kind][1])
    if kind == "float16":
        narrow = m.constant(m.random(filter, kind))
        weights = m.op("DEQUANTIZE", narrow, dtype="float32", shape=filter)
    elif kind == "dynamic":
        weights = m.constant(m.random(filter, "int8"), (scales, 0, axis))
    else:
        weights = m.random(filter)
    return m.input(shape), weights, m.random(channels), None


SCHEMES = ["float32", "float16", "int8", "uint8", "dynamic"]
WINDOWS = [(kind, padding) for kind in SCHEMES for padding in ("SAME", "VALID")]


@case(*WINDOWS)
def conv(m, kind, padding):
    *operands, quant = layer(m, kind, IMAGE, (5, 2, 3, 4))
    window = {"padding": padding, "stride_h": 2, "stride_w": 1, "dilation_w": 2}
    return m.op("CONV_2D", *operands, options="Conv2D", activation="RELU6", quant=quant, **window)


@case()
def grouped_conv(m):
    operands = layer(m, "float32", IMAGE, (6, 3, 3, 2))[:3]
    return m.op("CONV_2D", *operands, options="Conv2D", stride_h=1, stride_w=2)


@case(*WINDOWS)
def depthwise(m, kind, padding):
    *operands, quant = layer(m, kind, IMAGE, (1, 3, 2, 8), axis=3)
    window = {"padding": padding, "stride_h": 1, "stride_w": 2, "depth_multiplier": 2}
    return m.op("DEPTHWISE_CONV_2D", *operands, options="DepthwiseConv2D", quant=quant, **window)


@case(
    *[(kind, "SAME", 8, 9) for kind in ("float32", "int8")],
    ("float32", "SAME", 7, 7),
    ("float32", "VALID", 9, 9),
    ("float32", "VALID", 10, 10),
)
def transposed_conv(m, kind, padding, height, width):
    x, weights, bias, quant = layer(m, kind, (2, 4, 3, 4), (5, 3, 2, 4))
    window = {"padding": padding, "stride_h": 2, "stride_w": 3, "activation": "RELU"}
    operands = [2, height, width, 5], weights, x, bias
    return m.op(
        "TRANSPOSE_CONV", *operands, options="TransposeConv", dtype=x.dtype, quant=quant, **window
    )


@case(*[(kind, keep) for kind in SCHEMES for keep in (0, 1)])
def fully_connected(m, kind, keep):
    *operands, quant = layer(m, kind, (2, 3, 16), (5, 16))
    settings = {"keep_num_dims": keep, "asymmetric_quantize_inputs": True, "activation": "RELU"}
    return m.op("FULLY_CONNECTED", *operands, options="FullyConnected", quant=quant, **settings)


@case("FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP")
def int8_weights_declared_as_uint8(m, name):
    shape = (5, 3, 3, 4) if name == "CONV_2D" else (5, 4)
    weights = m.constant(m.random(shape, "int8").view(np.uint8), (0.01, 0))
    if name == "EMBEDDING_LOOKUP":
        return m.op(name, m.input(np.int32([4, 0])), weights, dtype="float32")
    # LiteRT's range is symmetric here. It holds these numbers exactly, and so does ours.
    x = m.input(np.resize(np.float32([0, 3, 3]), IMAGE))
    window = {"options": "Conv2D", "stride_h": 1, "stride_w": 1}
    options = window if name == "CONV_2D" else {"options": "FullyConnected"}
    return m.op(name, x, weights, m.random(5), **options)


@case()
def channel_with_a_scale_of_zero(m):
    scales = np.array([0.01, 0, 0.02])
    weights = m.constant(m.random((3, 1, 1, 4), "int8"), (scales, 0))
    operands = m.input(IMAGE, "int8", INT8), weights, m.constant([5, 6, 7], (scales * 0.05, 0))
    return m.op("CONV_2D", *operands, options="Conv2D", stride_h=1, stride_w=1, quant=(0.2, 3))


@case()
def bias_as_a_row(m):
    operands = m.input((2, 16)), m.random((4, 16)), m.random((1, 4))
    return m.op("FULLY_CONNECTED", *operands, options="FullyConnected")


@case()
def int4_weights(m):
    weights = m.constant(m.random((5, 16), "int4"), (np.linspace(0.1, 0.2, 5), 0))
    x = m.input((3, 16), "int8", INT8)
    return m.op("FULLY_CONNECTED", x, weights, None, options="FullyConnected", quant=(0.2, 0))


@case(("float32", 0, 0), ("float32", 1, 0), ("float32", 0, 1), ("int8", 1, 1))
def batch_matmul(m, dtype, adj_x, adj_y):
    x, y = (m.input(shape, dtype, QUANTS[dtype]) for shape in [(2, 3, 4, 4), (3, 4, 4)])
    quant = QUANTS[dtype] and (0.5, 3)
    return m.op("BATCH_MATMUL", x, y, options="BatchMatMul", adj_x=adj_x, adj_y=adj_y, quant=quant)


@case(*[(name, dtype) for name in ("MAX", "AVERAGE") for dtype in QUANTS], ("L2", "float32"))
def pool(m, name, dtype):
    window = {"stride_h": 2, "stride_w": 1, "filter_h": 3, "filter_w": 2, "activation": "RELU6"}
    x = m.input(IMAGE, dtype, QUANTS[dtype])
    return m.op(f"{name}_POOL_2D", x, options="Pool2D", quant=QUANTS[dtype], **window)


@case(
    *[
        (name, *flags)
        for name in ("BILINEAR", "NEAREST_NEIGHBOR")
        for flags in [(0, 0), (0, 1), (1, 0)]
    ]
)
def resize(m, name, corners, centers):
    options = "Resize" + name.title().replace("_", "")
    flags = {"align_corners": corners, "half_pixel_centers": centers}
    return m.op(f"RESIZE_{name}", m.input(IMAGE), [13, 3], options=options, **flags)


@case(1, 9)
def local_response(m, radius):
    settings = {"radius": radius, "bias": 1.5, "alpha": 0.3, "beta": 0.75}
    name, options = "LOCAL_RESPONSE_NORMALIZATION", "LocalResponseNormalization"
    return m.op(name, m.input(IMAGE), options=options, **settings)


@case("plain", "time_major", "coupled", "peepholes", "projected", "normalized")
def lstm(m, form):
    cells, size = 5, 3 if form == "projected" else 5

    def gates(shape):
        return [None if form == "coupled" and not i else m.random(shape) for i in range(4)]

    peepholes = [m.random(cells) if form == "peepholes" else None for _ in range(3)]
    projection = [m.random((size, cells)), m.random(size)] if form == "projected" else [None] * 2
    batch = 4 if form == "time_major" else 2
    state = [m.tensor((batch, n), is_variable=True) for n in (size, cells)]
    weights = *gates((cells, 6)), *gates((cells, size)), *peepholes, *gates(cells), *projection
    norms = gates(cells) if form == "normalized" else []
    return m.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        *(m.input((2, 4, 6)), *weights, *state, *norms),
        options="UnidirectionalSequenceLSTM",
        cell_activation="TANH",
        cell_clip=1.2,
        projection_clip=0.9,
        time_major=form == "time_major",
    )


@case("plain", "time_major", "coupled", "peepholes", "projected", "normalized", "saturated")
def int8_lstm(m, form, steps=6):
    cells, size = 16, 8 if form == "projected" else 16
    x_quant, state_quant = (0.3 if form == "saturated" else 0.02, 5), (1 / 140, -9)
    hidden_quant = (1 / 128, 4) if form == "projected" else state_quant

    def numbers(shape, dtype, bound, scale):
        return m.constant(m.rng.integers(-bound, bound + 1, shape).astype(dtype), (scale, 0))

    def gates(*settings):
        return [None if form == "coupled" and not i else numbers(*settings) for i in range(4)]

    weights = *gates((cells, 6), "int8", 127, 0.004), *gates((cells, size), "int8", 127, 0.002)
    peepholes = [
        numbers(cells, "int16", 30000, 2e-5) if form == "peepholes" else None for _ in "ifo"
    ]
    biases, norms = gates(cells, "int32", 5000, 0.004 * x_quant[0]), [None] * 4
    if form == "normalized":
        biases, norms = (
            gates(cells, "int32", 10**7, 3e-5 / 1024),
            gates(cells, "int16", 30000, 3e-5),
        )
    projection = [None] * 2
    if form == "projected":
        projection = (
            numbers((size, cells), "int8", 127, 0.004),
            numbers(size, "int32", 5000, 0.004 / 128),
        )
    shape = (steps, 3, 6) if form == "time_major" else (3, steps, 6)
    state = m.tensor((3, size), "int8", state_quant, is_variable=True)
    cell = m.tensor(
        (3, cells), "int16", (2.0 ** (-14 if form == "saturated" else -11), 0), is_variable=True
    )
    y = m.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        *(m.input(shape, "int8", x_quant), *weights, *peepholes, *biases, *projection),
        *(state, cell, *norms),
        options="UnidirectionalSequenceLSTM",
        quant=state_quant,
        cell_activation="TANH",
        cell_clip=0 if form == "saturated" else 1.2,
        projection_clip=0.3,
        time_major=form == "time_major",
    )
    scales = [m.tensor((0,), "int16", (2.0**-12, 0)) for _ in range(4)]
    m.operators[-1]["intermediates"] = [
        t.index for t in (*scales, m.tensor((0,), "int8", hidden_quant))
    ]
    return y


@case((1, 2, 2, 8, 6), (1, 3, 4, 8, 6), (1, 3, 3, 7, 5), (2, 3, 2, 9, 6), (2, 1, 1, 7, 5))
def mediapipe_transposed_conv(m, padding, height, width, *size):
    operands = layer(m, "float32", (2, 4, 3, 4), (5, height, width, 4))[:3]
    return m.custom("Convolution2DTransposeBias", [padding, 2, 2], *operands, shape=(2, *size, 5))


@case((1, 4, 2), (2, 3, 2))
def mediapipe_pooling(m, padding, rows, columns):
    window, shape = [3, 2, 3, 2, 0, 0, 0, 0, 0], (2, rows, columns, 4)
    pooled = m.custom(
        "MaxPoolingWithArgmax2D", [padding, *window], m.input(IMAGE), shape=shape, count=2
    )
    return m.custom("MaxUnpooling2D", [2, *window], *pooled, shape=(2, 2 * rows, 3 * columns, 4))


@case(
    ("RESHAPE", [-1, 12]),
    ("TRANSPOSE", [2, 0, 3, 1]),
    ("EXPAND_DIMS", -2),
    ("TILE", [1, 2, 1, 3]),
    ("BROADCAST_TO", [3, *IMAGE]),
    ("REVERSE_V2", [1]),
    ("SLICE", [0, 2, 1, 0], [-1, 3, -1, 2]),
    ("PAD", [[0, 1], [2, 0], [1, 1], [0, 3]]),
    ("PADV2", [[0, 1], [2, 0], [1, 1], [0, 3]], 2.5),
    ("GATHER_ND", [[[1, 6], [0, 2]]]),
    ("SPACE_TO_BATCH_ND", [2, 3], [[1, 0], [1, 2]]),
    ("BATCH_TO_SPACE_ND", [1, 2], [[1, 0], [1, 2]]),
)
def move(m, name, *settings):
    return m.op(name, m.input(IMAGE), *settings)


@case((1, 0, 2), (9, 0, -4))
def update_slice(m, *start):
    return m.op(
        "DYNAMIC_UPDATE_SLICE", m.input((4, 3, 5)), m.input((2, 3, 2)), m.input(np.int32(start))
    )


@case("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def sequence_blocks(m, name):
    return m.op(name, m.input((4, 5, 3)), [2], [[1, 2]])


@case("int8", "uint8")
def quantized_moves(m, dtype):
    x, quant = m.input((3, 4), dtype, QUANTS[dtype]), QUANTS[dtype]
    padded = m.op("PAD", m.op("TRANSPOSE", x, [1, 0], quant=quant), [[1, 0], [0, 1]], quant=quant)
    return m.op("CONCATENATION", x, padded, options="Concatenation", axis=0, quant=quant)


@case(("RESHAPE", [12]), ("TRANSPOSE", [1, 0]), ("PAD", [[1, 0], [0, 1]]))
def moves_keep_their_bytes_under_other_parameters(m, name, setting):
    return m.op(name, m.input((3, 4), "uint8", UINT8), setting, quant=(0.2, 9))


@case()
def squeeze_of_an_open_batch(m):
    return m.op("SQUEEZE", m.input((1, 1, 5), shape_signature=(-1, 1, 5)), options="Squeeze")


@case(0, 1)
def mirror_pad(m, symmetric):
    return m.op(
        "MIRROR_PAD", m.input((3, 4)), [[2, 1], [0, 3]], options="MirrorPad", symmetric=symmetric
    )


@case(
    ([0, 5, -1], [2, 1, -99], [1, -2, -1], "offset", 0),
    ([1, 2, 3], [2, 4, 4], [1, 1, 1], "begin_mask", 5),
    ([1, 2, 3], [2, 4, 4], [1, 1, -1], "end_mask", 6),
    ([1, -2, 3], [2, -1, 4], [1, 1, 1], "shrink_axis_mask", 2),
    ([1, 0, 1], [2, 0, 3], [1, 1, 1], "ellipsis_mask", 2),
    ([1, 0, 1], [2, 0, 3], [1, 1, 1], "new_axis_mask", 2),
    ([1, 2, 1, 0], [1, 3, 2, 4], [1, 1, 1, 1], "offset", 1),
    ([-1, -3, -99, -4], [1, 3, 2, 4], [1, 2, 1, 3], "offset", 1),
    ([1, 99, -2, 3], [1, -3, -3, -2], [1, -1, -2, 1], "offset", 1),
)
def strided_slice(m, starts, ends, steps, key, setting):
    x = m.input(IMAGE)
    return m.op("STRIDED_SLICE", x, starts, ends, steps, options="StridedSlice", **{key: setting})


@case()
def masked_offset(m):
    spans = [1, 2, 3, 1], [1, 2, 2, 2], [1, 1, 1, 1]
    return m.op(
        "STRIDED_SLICE", m.input(IMAGE), *spans, options="StridedSlice", offset=1, begin_mask=6
    )


@case()
def shifts_out_of_range(m):
    return m.op("RIGHT_SHIFT", m.input(np.int32([-80, 80, 80, -80])), [-1, -2, 40, 40])


@case()
def long_float_range(m):
    return m.op("ADD", m.op("RANGE", 0.0, 1000.0, 0.1), m.input(1))


@case()
def sum_of_a_scalar(m):
    return m.op("SUM", m.input(()), [0], options="Reducer")


@case((1, 32), (2, 32), (2, 16), (4, 64))
def block_shapes(m, *block):
    weights = m.constant(m.random((4, 64), "int4"))
    scales = m.constant(abs(m.random((4 // block[0], 64 // block[1]), "float16")))
    details = {"scales": scales.index, "zero_points": -1, "block_size": 32, "block_shape": block}
    m.tensors[weights.index]["quantization"] = {"details": ("BlockwiseQuantization", details)}
    return m.op("ADD", m.op("DEQUANTIZE", weights, dtype="float32"), m.input(1))


@case()
def one_value_as_two_outputs(m):
    y = m.op("NEG", m.input(3))
    return [y, y]


@case()
def float64_moved_and_cast(m):
    wide = m.op("RESHAPE", m.op("CAST", m.input(m.random((2, 3)) * 9), dtype="float64"), [3, 2])
    table = m.op("RESHAPE", np.float64([2**24 + 1, 1 - 1e-12]), [2, 1])
    return [m.op("CAST", x, dtype=dtype) for x in (wide, table) for dtype in ("float32", "int32")]


@case()
def split_and_join(m):
    x = m.input(IMAGE)
    thirds = m.op("SPLIT", 2, x, options="Split", num_splits=3, count=3, dtype="float32")
    uneven = m.op("SPLIT_V", x, [2, -1, 1], -3, options="SplitV", num_splits=3, count=3)
    unpacked = m.op("UNPACK", x, options="Unpack", num=4, axis=-1, count=4)
    return [m.op("PACK", *thirds, options="Pack", values_count=3, axis=-2), *uneven, *unpacked]


@case((0, 0), (2, 0), (1, 1), (2, 1))
def gather(m, axis, batch_dims):
    indices = m.input(np.int32([[[1, 0, 1]], [[0, 0, 1]]]))
    return m.op(
        "GATHER", m.input(IMAGE), indices, options="Gather", axis=axis, batch_dims=batch_dims
    )


@case(("float32", 0), ("int8", 1), ("int8", 6), ("int4", 6))
def embedding(m, dtype, scales):
    quant = (np.linspace(0.1, 0.2, scales), 0) if scales else None
    table = m.constant(m.random((6, 8), dtype), quant)
    return m.op("EMBEDDING_LOOKUP", m.input(np.int32([5, 0, 3, 3])), table, dtype="float32")


@case()
def sparse_blocks(m):
    """Blocks of 1 by 2, in the columns 0 and 2 of row 0 and the column 1 of row 2."""
    stored = m.constant(m.random(6))
    rows, block = {"dense_size": 3}, {"dense_size": 2}
    columns = {"is_sparse": True, "segments": ("Uint16Vector", {"values": [0, 2, 2, 3]})}
    columns["indices"] = "Uint8Vector", {"values": [0, 2, 1]}
    layout = {
        "traversal_order": [0, 1, 2],
        "block_map": [1],
        "dim_metadata": [rows, columns, block],
    }
    m.tensors[stored.index] |= {"shape": (3, 6), "sparsity": layout}
    return m.op("ADD", m.op("DENSIFY", stored, shape=(3, 6)), m.input(6))


@case(-1, 1)
def one_hot(m, axis):
    x = m.input(np.int32([[0, 3, -1], [2, 9, 1]]))
    return m.op("ONE_HOT", x, 4, 2.0, -1.0, options="OneHot", axis=axis, dtype="float32")


def typed(m, outputs, *dtypes):
    for output, dtype in zip(outputs, dtypes, strict=True):
        m.tensors[output.index]["type"] = dtype.upper()
    return outputs


@case(*QUANTS)
def top_k(m, dtype):
    x = m.input((3, 70), dtype, QUANTS[dtype])
    values, indices = typed(m, m.op("TOPK_V2", x, 40, count=2, quant=QUANTS[dtype]), dtype, "int32")
    m.tensors[indices.index].pop("quantization", None)
    return [values, indices]


@case()
def where_and_unique(m):
    found = m.op("UNIQUE", m.input(m.random((40,), "int32") % 9), count=2)
    m.operators[-1]["options"] = "UniqueOptions", {"idx_out_type": "INT32"}
    return [m.op("WHERE", m.input((3, 4, 5), "bool"), dtype="int64"), *found]


@case((4, 0.25, None), (4, 0.0, None), (5, 0.25, 0.0), (5, 0.75, 0.5))
def suppression(m, version, overlap, sigma):
    """On a coarse grid, some overlaps are just the threshold."""
    corners, sides = np.rint(m.random((50, 2))), m.rng.choice(np.float32([-2, 1, 2, 4]), (50, 2))
    boxes, scores = m.input(np.hstack([corners, corners + sides])), m.input((50,))
    settings = [30, overlap, -0.5, *[sigma] * (version - 4)]
    outputs = m.op(f"NON_MAX_SUPPRESSION_V{version}", boxes, scores, *settings, count=version - 2)
    return typed(m, outputs, "int32", *["float32"] * (version - 4), "int32")


@case((False, 1, "float32"), (False, 2, "float32"), (True, 1, "float32"), (False, 1, "uint8"))
def detection_postprocess(m, is_regular, classes_each, dtype):
    options = {
        **{"max_detections": 8, "max_classes_per_detection": classes_each, "num_classes": 3},
        **{"use_regular_nms": is_regular, "detections_per_class": 4},
        **{"nms_score_threshold": 0.1, "nms_iou_threshold": 0.3},
        **{"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0},
    }
    data = bytes(pytest.importorskip("flatbuffers.flexbuffers").Dumps(options))
    inputs = [m.input((1, 60, 4), dtype, QUANTS[dtype]) for _ in range(2)]
    steps = m.rng.integers(5, 40, (60, 4))
    anchors = m.constant(
        (steps / 20 if dtype == "float32" else steps + 120).astype(dtype), QUANTS[dtype]
    )
    return m.custom(
        "TFLite_Detection_PostProcess", data, *inputs, anchors, count=4, dtype="float32"
    )


@case()
def from_sizes(m):
    x = m.input((3, 1, 4))
    shape = m.op("SHAPE", x, options="Shape", out_type="INT32", dtype="int32")
    return [
        m.op("FILL", m.op("BROADCAST_ARGS", shape, [5, 1]), 1.5, dtype="float32"),
        m.op("RANGE", 9, m.op("RANK", x, dtype="int32"), -2),
        m.op("RANGE", 0.5, 2.0, 0.4),
    ]


@case()
def open_sizes(m):
    """As Keras flattens an image whose batch size is unknown."""
    x = m.input((1, 3, 2), shape_signature=(-1, -1, 2))
    m.arrays[0] = m.random((4, 5, 2))
    shape = m.op("SHAPE", x, options="Shape", out_type="INT32", dtype="int32")
    batch, rows = (
        m.op("STRIDED_SLICE", shape, [i], [i + 1], [1], options="StridedSlice", shrink_axis_mask=1)
        for i in range(2)
    )
    flat = m.op("PACK", batch, m.op("MUL", rows, 2), options="Pack", values_count=2)
    return m.op("RESHAPE", x, flat)
