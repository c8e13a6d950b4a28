"""Builds small .pte and .ptd files by hand."""

import struct

import numpy as np

import xgraph as xg
from xgraph.formats import flatbuffer as fb
from xgraph.formats.executorch import header


def _with_segments(schema, root, segments, make_header):
    """`make_header(base)` makes the extended header, which follows the file identifier."""
    offsets = np.cumsum([0] + [len(s) + -len(s) % 128 for s in segments]).tolist()
    root["segments"] = [
        {"offset": o, "size": len(s)} for o, s in zip(offsets, segments, strict=False)
    ]
    data = fb.write(fb.load_schema(schema), root)
    base = len(data) + 128 - len(data) % 128 + 128
    extended = make_header(base)
    start = struct.pack("<I", struct.unpack_from("<I", data)[0] + len(extended)) + data[4:8]
    front = (start + extended + data[8:]).ljust(base, b"\0")
    return front + b"".join(s + bytes(-len(s) % 128) for s in segments)


def data_file(named, **layout):
    entries = [{"key": key, "segment_index": i} for i, key in enumerate(named)]
    root = {"named_data": [entry | {"tensor_layout": layout or None} for entry in entries]}
    return _with_segments(
        "executorch_data",
        root,
        list(named.values()),
        lambda base: struct.pack("<4sI4Q8x", b"FH01", 40, 48, 0, base, 0),
    )


def program_file(root, segments):
    return _with_segments(
        "executorch_program",
        root,
        segments,
        lambda base: struct.pack("<4sI3Q", b"eh00", 32, 0, base, 0),
    )


class Index(int):
    """The position of a value in a program."""


class Program:
    """One method. Each call that makes a value returns its index."""

    def __init__(self):
        self.values, self.inputs, self.instructions = [], [], []
        self.operators, self.delegates, self.segments, self.named = [], [], [], []
        self.buffers = [{}]

    def value(self, kind, **fields):
        self.values.append({"val": (kind, fields)})
        return Index(len(self.values) - 1)

    def tensor(self, shape, dtype="float32", order=None, address=None, **fields):
        if address is not None:
            fields["allocation_info"] = {"memory_id": 1, "memory_offset_low": address}
        order = bytes(order or range(len(shape)))
        name = np.dtype(dtype).name.upper()
        return self.value("Tensor", scalar_type=name, sizes=shape, dim_order=order, **fields)

    def input(self, *args, **fields):
        self.inputs.append(self.tensor(*args, **fields))
        return self.inputs[-1]

    def argument(self, item):
        if isinstance(item, Index):
            return item
        if isinstance(item, np.ndarray):
            self.buffers.append({"storage": item.tobytes()})
            return self.tensor(item.shape, item.dtype, data_buffer_idx=len(self.buffers) - 1)
        if isinstance(item, tuple) and item and isinstance(item[0], float):
            return self.value("DoubleList", items=item)
        if isinstance(item, tuple | list):
            kind = "IntList" if isinstance(item, tuple) else "OptionalTensorList"
            return self.value(kind, items=[self.argument(x) for x in item])
        if item is None:
            return self.value("Null")
        return self.value(
            {bool: "Bool", int: "Int", float: "Double", str: "String"}[type(item)], value=item
        )

    def kernel(self, name, arguments, *outs):
        """A call of an `out` variant. Its arguments are indices."""
        self.operators.append(
            {"name": name if "::" in name else f"aten::{name}", "overload": "out"}
        )
        result = outs[0] if len(outs) == 1 else self.value("TensorList", items=outs)
        call = {"op_index": len(self.operators) - 1, "args": [*arguments, *outs, result]}
        self.instructions.append({"instr_args": ("KernelCall", call)})
        return outs[0]

    def call(self, name, *arguments, shape=(), dtype="float32", **fields):
        """`kernel` with a new result. Arguments that are not an `Index` are added as values."""
        indices = list(map(self.argument, arguments))
        out = self.value("Int") if dtype is int else self.tensor(shape, dtype, **fields)
        if dtype is not int:
            return self.kernel(name, indices, out)
        self.kernel(name, indices, out)
        self.instructions[-1]["instr_args"][1]["args"].pop()  # A size has no `out` parameter.
        return out

    def segment(self, data):
        self.segments.append(data)
        return len(self.segments) - 1

    def delegate(self, id, payload, args):
        self.delegates.append(
            {"id": id, "processed": {"location": 1, "index": self.segment(payload)}}
        )
        call = {"delegate_index": len(self.delegates) - 1, "args": args}
        self.instructions.append({"instr_args": ("DelegateCall", call)})

    def to_bytes(self, outputs, methods=("forward",)):
        plan = {"values": self.values, "inputs": self.inputs, "outputs": outputs}
        plan |= {"operators": self.operators, "delegates": self.delegates}
        plan["chains"] = [{"instructions": self.instructions}]
        root = {"execution_plan": [{"name": name, **plan} for name in methods]}
        root |= {"constant_buffer": self.buffers, "named_data": self.named}
        return program_file(root, self.segments)


def payload(format, function, shape=(2, 3), **input):
    b = xg.Builder()
    return (
        b.output("y", function(b.input("x", shape, **input)))
        .build()
        .to_bytes(f"executorch-{format}")
    )


def needs_named_data():
    """A program that computes (x + "offset") * "gain", from a delegate and from a kernel."""
    schema = fb.load_schema("executorch_xnnpack")
    root = fb.read(
        schema,
        header.split(memoryview(payload("xnnpack", lambda x: x + np.ones(3, np.float32))))[0],
    )
    root.constant_data = [{}, {"offset": 2**64 - 1, "size": 12, "named_key": "offset"}]
    named = header.join(header.XNNPACK, fb.write(schema, root), [])
    p = Program()
    x, total = p.input((2, 3)), p.tensor((2, 3))
    p.delegate("XnnpackBackend", named, [x, total])
    gain = p.tensor((), extra_tensor_info={"fully_qualified_name": "gain", "location": 1})
    return p.to_bytes([p.kernel("mul", [total, gain], p.tensor((2, 3)))]), named
