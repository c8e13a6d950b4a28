"""Weights in every narrow form, and inputs that quantize exactly."""

import ml_dtypes
import numpy as np

import xgraph as xg

#: The stored dtype, what shares a scale, and whether there are zero points.
FORMS = {
    "float32": (np.float32, None, False),
    "float16": (np.float16, None, False),
    "bfloat16": (ml_dtypes.bfloat16, None, False),
    "int8": (np.int8, "row", False),
    "uint8_zeros": (np.uint8, "row", True),
    "int8_blocks": (np.int8, 32, True),
    "int4": (ml_dtypes.int4, 32, False),
    "int4_zeros": (ml_dtypes.int4, 64, True),
    "int4_short": (ml_dtypes.int4, 8, False),
}


def weights(builder, form, shape, seed=0):
    """A constant, and the numbers that it stands for."""
    (dtype, sharing, has_zeros), random = FORMS[form], np.random.default_rng(seed)
    if sharing is None:
        stored = random.standard_normal(shape).astype(dtype)
        return builder.constant(stored), stored.astype(np.float64)
    info = ml_dtypes.iinfo(dtype)
    block = shape[-1] if sharing == "row" else sharing
    grid = (*shape[:-1], -(-shape[-1] // block))
    stored = random.integers(int(info.min), int(info.max) + 1, shape)
    zeros = random.integers(int(info.min), int(info.max) + 1, grid) * has_zeros
    scales = random.uniform(0.5, 1, grid) / int(info.max)
    if sharing == "row" and len(shape) == 4:
        scales, zeros = (np.broadcast_to(a[:, :1, :1], grid) for a in (scales, zeros))
    if sharing == "row" and len(shape) != 3:
        where = {"axis": 0}
    else:
        where, scales = {"block": block}, scales * random.choice([-1, 1, 1, 0], grid)
    narrow = {32: ml_dtypes.bfloat16, 64: np.float16}.get(block, np.float32)
    scales = scales.astype(narrow).astype(np.float32)
    given = (a.reshape(len(a), -1)[:, 0] if "axis" in where else a for a in (scales, zeros))
    constant = builder.constant(stored.astype(dtype), quant=xg.Quant(*given, **where))
    scales, zeros = (a.repeat(block, -1)[..., : shape[-1]] for a in (scales, zeros))
    return constant, (stored - zeros) * scales.astype(np.float64)


def exact_inputs(shape, mode):
    """Floats that the mode quantizes with no error, at scales far apart."""
    random = np.random.default_rng(1)
    block = mode if isinstance(mode, int) else shape[-1]
    whole = random.integers(-100, 101, (*shape[:-1], shape[-1] // block, block))
    whole[..., :2] = (-127, 127) if isinstance(mode, int) else (-100, 155)
    return (whole * 2.0 ** random.integers(-9, -4, (*whole.shape[:-1], 1))).reshape(shape)


def prepared(x, mode):
    if mode == "float":
        return x
    return x.quantize_dynamic() if mode == "row" else x.quantize_dynamic(block=mode)
