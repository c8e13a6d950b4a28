"""Generates docs/ops.md, by trying every op. Run this file to bring the page up to date."""

import contextlib
import functools
import inspect
import itertools
import re
import textwrap
from pathlib import Path

import numpy as np

import xgraph as xg
from xgraph.compiler.lower.lower import lower
from xgraph.compiler.lower.widen import widen
from xgraph.formats import aten, tflite
from xgraph.formats.executorch import xnnpack_reader
from xgraph.formats.onnx import operators
from xgraph.ir import dtypes
from xgraph.ir.node import OPS
from xgraph.ops import Ops
from xgraph.ops.control import CONTROL_OPS
from xgraph.ops.method import method
from xgraph.ops.scatter import At

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"

LISTED = sorted(name for name, op in OPS.items() if op not in CONTROL_OPS)
TYPES = {
    "f32": dtypes.FLOAT32,
    "f16": dtypes.FLOAT16,
    "bf16": dtypes.BFLOAT16,
    "qi8": dtypes.INT8,
    "qu8": dtypes.UINT8,
    "i64": dtypes.INT64,
    "i32": dtypes.INT32,
    "i8": dtypes.INT8,
    "u8": dtypes.UINT8,
    "bool": dtypes.BOOL,
}
EXPORTS = ["onnx", "executorch-xnnpack", "executorch-vulkan", "torch-jit-xnnpack"]
QUANT = xg.Quant(0.05)
SHAPE = (1, 4, 4, 2)


def ones(x, *shape):
    return xg.Value.new_constant(np.ones(shape, x.dtype), x.quant)


#: A use of each op that its method alone cannot make from its operands.
USES = {
    "arange": lambda x: (x + xg.Builder().arange(2)).inputs[1],
    "argmax": lambda x: x.argmax(3),
    "argmin": lambda x: x.argmin(3),
    "argsort": lambda x: x.argsort(),
    "flatnonzero": lambda x: x.flatnonzero(size=3),
    "non_max_suppression": lambda x: (
        x.reshape(8, 4).non_max_suppression(np.ones(8), padded=True).inputs[0]
    ),
    "roi_align": lambda x: x.roi_align([[0, 0, 2, 2]], 2),
    "attention": lambda x, **q: x.attention(x, x, **q),
    "avg_pool2d": lambda x: x.avg_pool2d(2),
    "broadcast_to": lambda x: x.broadcast_to((3, *SHAPE[1:])),
    "cast": lambda x: x.astype(np.float16 if x.dtype == np.float32 else np.float32),
    "clamp": lambda x: x.relu6(),
    "concatenate": lambda x: x.concatenate(x, axis=3),
    "conv2d": lambda x, **q: x.conv2d(ones(x, 3, 3, 3, 2), **q),
    "conv_transpose2d": lambda x, **q: x.conv_transpose2d(ones(x, 3, 2, 2, 2), stride=2, **q),
    **{
        name: lambda x, name=name, **q: x.apply(OPS[name], x, axis=3, **q)
        for name in ("cumsum", "cumprod", "cummax", "cummin")
    },
    **{
        name: lambda x, name=name: x.apply(OPS[name], x, axes=(3,), keepdims=False)
        for name in ("nanmax", "nanmin")
    },
    **{
        name: lambda x, name=name: (x + x.apply(OPS[name])).inputs[1]
        for name in ("entropy", "run_count")
    },
    "fully_connected": lambda x, **q: x.fully_connected(ones(x, 3, 2), **q),
    "frames": lambda x: x.frames(2),
    "interpolate": lambda x: x.apply(
        OPS["interpolate"], x, x.lift(np.int32([0])), x.lift([[0.5, 0.5]]), axis=1
    ),
    "layer_norm": lambda x, **q: x.layer_norm(np.ones(2, x.real_dtype), [0, 1], **q),
    "matmul": lambda x, **q: x.matmul(ones(x, 1, 4, 2, 3), **q),
    "max_pool2d": lambda x: x.max_pool2d(2),
    "pad": lambda x: x.pad(((0, 0), (1, 1), (1, 1), (0, 0))),
    "prelu": lambda x, **q: x.prelu(ones(x, 2), **q),
    "quantize": lambda x: x.quantize(xg.Quant(0.1)),
    "quantize_dynamic": lambda x: x.quantize_dynamic().fully_connected(
        xg.Value.new_constant(np.ones((3, 2), np.int8), xg.Quant([1, 2, 3], axis=0))
    ),
    "reshape": lambda x: x.reshape(4, 8),
    "resize": lambda x: x.resize_bilinear(6),
    "rfft": lambda x: x.rfft(),
    "irfft": lambda x: x.irfft(),
    "scaled_elu": lambda x, **q: x.scaled_elu(1, **q),
    "scatter": lambda x: x.at[:, [1, 0]].set(x[:, 2:]),
    "slice": lambda x: x[:, 1:3],
    "take": lambda x: x.take(np.array([1, 0]), axis=1),
    "take_along_axis": lambda x: x.take_along_axis(np.zeros(SHAPE, np.int64)),
    "transpose": lambda x: x.transpose(0, 3, 1, 2),
    "where": lambda x, **q: (x > 0).where(x, x, **q),
    **{
        name: lambda x, name=name, **q: getattr(x, name)((1, 2), keepdims=True, **q)
        for name in ("sum", "prod", "mean", "max", "min")
    },
}


def use_of(name, x):
    """A value that needs the op on x, or None if the op does not take x's type."""
    use = USES.get(name) or (lambda x, **q: getattr(x, name)(*[x] * (OPS[name].arity[0] - 1), **q))
    for options in [{"quant": QUANT}, {}] if x.quant else [{}]:
        with contextlib.suppress(xg.Error, TypeError):
            result = use(x, **options)
            if OPS[name] in (result.op, *(operand.op for operand in result.inputs)):
                return result
    return None


def graph_with(names, kind):
    """A graph with an output for each of these ops that takes this type; None if none does."""
    b = xg.Builder()
    x = b.input("x", SHAPE, TYPES[kind], quant=QUANT if kind[0] == "q" else None)
    uses = {name: use for name in names if (use := use_of(name, x)) is not None}
    for name, use in uses.items():
        b.output(name, use)
    return b.build() if uses else None


def types_where(attempt, name):
    kinds = []
    for kind in TYPES:
        if (graph := graph_with([name], kind)) is not None:
            with contextlib.suppress(xg.Error):
                attempt(graph)
                kinds.append(kind)
    return "all" if len(kinds) == len(TYPES) else " ".join(kinds)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        f"| {' | '.join(c.replace('|', chr(92) + '|') for c in row)} |" for row in lines
    )


def core_table():
    attempts = [lambda graph: lower(widen(graph))]
    attempts += [functools.partial(xg.Graph.to_bytes, format=format) for format in EXPORTS]
    rows = [[f"`{name}`", *(types_where(a, name) for a in attempts)] for name in LISTED]
    assert all(row[1] for row in rows), [f"add {row[0]} to USES" for row in rows if not row[1]]
    return table(["Op", "CPU, Vulkan, reference, `.xg`", *(f"`{f}`" for f in EXPORTS)], rows)


def method_tables():
    for group in Ops.__bases__:
        spellings = {}
        for name, member in vars(group).items():
            if isinstance(member, method):
                spellings.setdefault(member, []).append(name)
        rows = [
            [
                f"`{name}{signature_of(member)}`",
                " ".join(inspect.getdoc(member).split()).replace("*", "\\*"),
                ", ".join(f"`{alias}`" for alias in aliases),
            ]
            for member, (name, *aliases) in spellings.items()
        ]
        title = re.sub("Ops$", "", group.__name__)
        yield f"### {title}\n\n{table(['Method', 'Meaning', 'Also'], rows)}"


def at_table():
    rows = [
        [f"`x.at[index].{name}(updates)`", inspect.getdoc(member)]
        for name, member in vars(At).items()
        if name[0] != "_"
    ]
    return f"### Updates\n\n{table(['Method', 'Meaning'], rows)}"


def signature_of(member):
    parameters = inspect.signature(member.function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return re.sub(r"<class '(.*?)'>", r"\1", str(bare))


def imported_lists():
    sources = {
        "ONNX": operators.supported(),
        "TFLite": tflite.RULES | tflite.EFFECTS,
        "ExecuTorch's XNNPACK payloads": xnnpack_reader.RULES,
        "PyTorch and ExecuTorch": aten.RULES,
    }
    for title, names in sources.items():
        yield f"### {title}\n\n" + textwrap.fill(", ".join(f"`{n}`" for n in sorted(names)), 100)


METHODS = """\
# Ops

`python tests/scripts/ops_page.py` generates this page from the code.

## Methods

Each is a method of both `Value` and `Builder`: `x.relu()` is `b.relu(x)`. Arrays and numbers become
constants. [Building graphs](building-graphs.md) covers operators, indexing, `x.at[...]` and dynamic
dimensions, and [Quantization](quantization.md) covers `quant=`."""

CORE = """\
## Core ops by dtype, device and format

Every method is built from these ops, which are what files hold and reports name. A cell lists the
types of data that the op takes there: floats (`f32`, `f16`, `bf16`), quantized int8 and uint8
(`qi8`, `qu8`), plain integers and `bool`. All devices run the same set.

The last four columns are the formats that `graph.to_bytes` exports. Each cell was found with one
typical use of the op, so an export may still refuse other attributes or shapes."""

IMPORTS = """\
## Operators that `xg.load` reads

A variant that xgraph cannot compute is refused with an error that names it."""


def page():
    parts = [METHODS], method_tables(), [at_table(), CORE, core_table(), IMPORTS], imported_lists()
    return "\n\n".join(itertools.chain(*parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
