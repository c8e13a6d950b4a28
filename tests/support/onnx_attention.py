"""Models with the attention operators of ONNX Runtime, and inputs for them."""

import numpy as np
from onnx_models import model, normal

HEADS, SHARED, SIZE = 4, 2, 16


def call(operator, inputs, outputs, **attributes):
    settings = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    names = ", ".join(name or '""' for name in inputs)
    return f"{outputs} = com.microsoft.{operator} {f'<{settings}>' * bool(settings)} ({names})"


def declared(name, array, *sizes):
    kind = {"float32": "float"}.get(array.dtype.name, array.dtype.name)
    return f"{kind}[{', '.join(map(str, (*sizes, *array.shape[len(sizes) :])))}] {name}"


def tables(pairs, dtype=np.float32):
    angles = normal(40, pairs) * 3
    return {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}


def grouped(packed=True, extra=(), pairs=SIZE // 2, sizes=None, kind="float", **attributes):
    """As ONNX Runtime GenAI writes it: the lengths come from a mask, and the head size is named."""
    b, n, past, total = sizes or ("b", "n", "past", "total")
    widths = {"q": HEADS + 2 * SHARED} if packed else {"q": HEADS, "k": SHARED, "v": SHARED}
    inputs = [f"{kind}[{b}, {n}, {heads * SIZE}] {name}" for name, heads in widths.items()]
    inputs += [f"{kind}[{b}, {SHARED}, {past}, size] {name}" for name in ("pk", "pv")]
    inputs += [f"int64[{b}, {total}] mask"]
    inputs += [f"int64[{b}, {n}] places"] * ("places" in extra)
    inputs += [f"{kind}[{b}, 1, {n}, {total}] bias"] * ("bias" in extra)
    operands = ["q", *(["", ""] if packed else "kv"), "pk", "pv", "lengths", "count"]
    operands += ["cos", "sin"] if attributes.get("do_rotary") else ["", ""]
    operands += [name * (name in extra) for name in ("places", "bias", "sink")]
    settings = {"num_heads": HEADS, "kv_num_heads": SHARED, **attributes}
    return model(
        f"({', '.join(inputs)}) => ({kind}[] y, {kind}[] keys, {kind}[] values)",
        """sum = ReduceSum <keepdims = 0> (mask, axes)  last = Sub(sum, one)
        lengths = Cast <to = 6> (last)  shape = Shape(mask)  width = Gather(shape, one)
        count = Cast <to = 6> (width) """
        + call("GroupQueryAttention", operands, "y, keys, values", **settings),
        axes=[1],
        one=1,
        sink=normal(HEADS),
        **tables(pairs, np.float32 if kind == "float" else np.float16),
    )


def step(proto, tokens, past, total, lengths):
    """Inputs for `grouped`. Each sequence has this many keys afterwards, and zeros follow them."""
    batch, rng = len(lengths), np.random.default_rng([tokens, past, total])
    lengths = np.array(lengths)[:, None]
    held = np.arange(past) < (0 if tokens == total else lengths - tokens) + 0 * lengths
    arrays = []
    for i, port in enumerate(proto.graph.input):
        width = port.type.tensor_type.shape.dim[-1].dim_value
        if port.name in ("pk", "pv"):
            arrays.append(normal(batch, SHARED, past, SIZE, seed=i) * held[:, None, :, None])
        elif port.name == "mask":
            arrays.append((np.arange(total) < lengths).astype(np.int64))
        elif port.name == "places":
            arrays.append(rng.integers(0, 20, (batch, 1)) + np.arange(tokens))
        elif port.name == "bias":
            arrays.append(normal(batch, 1, tokens, total))
        else:
            arrays.append(normal(batch, tokens, width, seed=i))
    return arrays
