"""Every overload of every ATen operator with a rule gives what PyTorch gives, or is refused.

The calls are drawn from PyTorch's own schemas. These tests run only where it is installed.
"""

import contextlib
import random

import numpy as np
import pytest
from operator_cases import program_for
from promises import results_of

import xgraph as xg
from xgraph.formats import aten

torch = pytest.importorskip("torch")

DRAWS = 12
SHAPES = [(), (3,), (0,), (2, 3), (3, 3), (1, 3), (0, 3), (2, 1, 3), (3, 3, 3), (2, 3, 3, 3)]
DTYPES = ["float32"] * 4 + ["float16", "int64", "int32", "int8", "uint8", "bool"]
REFUSED = {
    "repeat_interleave.self_int",
    "repeat_interleave.self_Tensor",
    "where.default",
    "view_copy.dtype",
    "mm.dtype",
    "bmm.dtype",
    "addmm.dtype",
}
#: Their arguments must agree in too many ways to be drawn, so other tests have calls of them.
NOT_DRAWN = (
    "native_group_norm",
    "convolution",
    "sym_size",
    "as_strided",
    "upsample",
    "_upsample",
    "_grouped_mm",
    "_embedding_bag",
)
#: Their other results serve gradients and are refused, or choose freely among equal elements.
FIRST_RESULT_ONLY = ("adaptive_max_pool", "kthvalue")
#: Their results are whatever the memory held.
UNDEFINED = ("empty",)


def overloads():
    for name in aten.RULES:
        namespace, operator = name.split(".")
        if namespace == "aten" and not operator.startswith(NOT_DRAWN + UNDEFINED):
            packet = getattr(torch.ops.aten, operator)
            for overload in packet.overloads():
                schema = getattr(packet, overload)._schema
                kinds = {str(result.type) for result in schema.returns}
                is_functional = not any(argument.is_out for argument in schema.arguments)
                if is_functional and kinds in ({"Tensor"}, {"List[Tensor]"}):
                    yield f"{operator}.{overload}"


def draw(rng, argument, dtype, operator):
    kind, name = str(argument.type), argument.name
    if kind.startswith("Optional"):
        if (
            name in ("layout", "device", "pin_memory", "memory_format", "sorter")
            or rng.random() < 0.4
        ):
            return None
        kind = kind[len("Optional[") : -1]
    if name == "dropout_p":
        return 0.0
    if name == "reduce":
        return rng.choice(["add", "multiply", "sum", "prod", "mean", "amax", "amin"])
    if name.endswith("dtype"):
        return getattr(torch, rng.choice(["float32", "int64"]))
    if "Tensor" in kind:
        if name in ("index", "indices", "mask", "condition"):
            dtype = "int64" if name.startswith("ind") else "bool"
        elif rng.random() < 0.15:
            dtype = rng.choice(DTYPES)
        shape = (3,) if name.startswith(("running", "bias")) else rng.choice(SHAPES)
        numbers = [0, 1] if name.startswith(("ind", "running")) else [-3, -1.5, 0, 0.1, 1, 2, 7]
        array = np.reshape(rng.choices(numbers, k=int(np.prod(shape))), shape)
        tensor = torch.from_numpy(array.astype(np.int8 if dtype == "uint8" else np.float32))
        tensor = tensor.to(getattr(torch, dtype))
        tensor = tensor.sort()[0] if name == "sorted_sequence" else tensor
        return [tensor] * rng.choice([1, 2]) if kind.startswith("List") else tensor
    if kind == "List[int]":
        numbers = [-1, 0, 1, 2] if name.startswith("dim") else [-1, 0, 1, 1, 1, 2, 2, 3, 3]
        numbers = {"dilation": [1], "output_size": [1, 3]}.get(name, numbers)
        count = {"pad1d": 2, "pad2d": 4, "pad3d": 6}.get(operator[-5:]) or rng.choice(
            [0, 1, 1, 2, 2, 3]
        )
        return rng.choices(numbers, k=count)
    choices = {
        "int": [-1, 0, 1, 2],
        "bool": [False, True],
        "number": [0, 1, 2, -3, 0.25 if operator in ("remainder", "fmod") else 0.1, 2.5],
        "float": [0.5, 2.0],
        "List[float]": [[2.0, 2.0]],
        "str": ["floor", "trunc", "none", "tanh"],
    }
    return rng.choice(choices[kind])


def stored(item):
    """An argument or a result as a program holds it."""
    if isinstance(item, torch.Tensor):
        return item.contiguous().numpy()
    if isinstance(item, list):
        return (
            list(map(stored, item)) if item and isinstance(item[0], torch.Tensor) else tuple(item)
        )
    return {torch.int64: 4, torch.float32: 6}[item] if isinstance(item, torch.dtype) else item


def calls(name):
    """Calls that PyTorch accepts, with their results."""
    operator, overload = name.split(".")
    function, rng = getattr(getattr(torch.ops.aten, operator), overload), random.Random(name)
    found = 0
    for _ in range(400 * DRAWS):
        dtype = rng.choice(DTYPES)
        given = {a: draw(rng, a, dtype, operator) for a in function._schema.arguments}
        keywords = {a.name: item for a, item in given.items() if a.kwarg_only}
        try:
            results = function(*(item for a, item in given.items() if not a.kwarg_only), **keywords)
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        results = results if isinstance(results, tuple | list) else [results]
        results = results[:1] if operator.startswith(FIRST_RESULT_ONLY) else results
        if results:
            yield tuple(map(stored, given.values())), list(map(stored, results))
            if (found := found + 1) == DRAWS:
                return


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", list(overloads()))
def test_overload(name):
    imported = 0
    for arguments, expected in calls(name):
        data, arrays = program_for(name.split(".")[0], arguments, *expected)
        with contextlib.suppress(xg.Error):
            results = results_of(xg.Session(xg.load(data), device="reference"), arrays)
            imported += 1
            for actual, wanted in zip(results, expected, strict=True):
                tolerance = 4e-3 if wanted.dtype == np.float16 else 1e-4
                np.testing.assert_allclose(
                    actual, wanted, tolerance, tolerance, err_msg=repr(arguments), strict=True
                )
    assert bool(imported) == (name not in REFUSED)
