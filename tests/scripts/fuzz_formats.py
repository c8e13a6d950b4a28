"""Damages TFLite models, ExecuTorch files and JIT graphs, then loads and runs them.

python tests/scripts/fuzz_formats.py --count 1000000
"""

import functools
import random
import sys
import tempfile
from pathlib import Path

import fuzz_files
import payload_cases
import tflite_cases
from fuzz_files import FLOATS, NUMBERS, mutate_bytes, thaw
from operator_cases import CALLS, program_for
from programs import data_file, needs_named_data, program_file

import xgraph as xg
from xgraph.formats import aten
from xgraph.formats import flatbuffer as fb
from xgraph.formats.executorch import header
from xgraph.formats.executorch.container import Container
from xgraph.formats.flatbuffer.schema import BYTE, Scalar, String, TableType, Union, Vector
from xgraph.graph import Graph

SCHEMAS = {b"TFL3": "tflite", b"XH00": "executorch_xnnpack", b"VH00": "executorch_vulkan"}
WORDS = [*aten.RULES, "", "\x1b", "tanh", "floor", "XnnpackBackend", "VulkanBackend"]


@functools.cache
def _payloads(format, cases):
    """One payload for each output of each case, so that most damage meets a node that is read."""
    graphs = [payload_cases.build(name)[0] for name in cases]
    parts = (Graph.of(graph.inputs, [port]) for graph in graphs for port in graph.outputs)
    return [part.to_bytes(format) for part in parts]


@functools.cache
def _originals():
    b = xg.Builder()
    sums = b.output("y", b.input("a", (2, 3)).add([1.0, 2.0, 3.0]) + b.input("b", (1,))).build()
    models = [tflite_cases.build(name)[0] for name in tflite_cases.CASES]
    calls = [program_for(*call)[0] for call in CALLS]
    return [
        *(models, models, calls, calls),
        _payloads("executorch-xnnpack", (*payload_cases.SHARED, *payload_cases.QUANTIZED)),
        _payloads("executorch-vulkan", (*payload_cases.SHARED, *payload_cases.VULKAN)),
        [
            path.read_bytes()
            for path in sorted(Path(__file__).parents[1].glob("formats/samples/**/*.pte"))
        ]
        + [sums.to_bytes("torch-jit-xnnpack")] * 3
        + [None],
    ]


def _places(table, kind):
    """Each field and element below a table, as (holder, key, type)."""
    for name, item in table.items():
        type = kind.fields[name].type
        yield table, name, type
        if isinstance(type, Vector) and type.item is not BYTE:
            for index, element in enumerate(item or ()):
                yield item, index, type.item
                if isinstance(type.item, TableType):
                    yield from _places(element, type.item)
        elif item and isinstance(type, TableType):
            yield from _places(item, type)
        elif item and isinstance(type, Union):
            yield from _places(item[1], type.members[type.tags[item[0]]][1])


def _replacement(rng, old, type):
    if isinstance(type, Scalar):
        if type.names:
            return rng.choice([*type.names, 99])
        if type.layout.format[1] in "fd":
            return rng.choice(FLOATS)
        return rng.choice([old + 1, old - 1, rng.randrange(12), rng.choice(NUMBERS)])
    if isinstance(type, String):
        return rng.choice(WORDS)
    if isinstance(type, Union):
        name, table = rng.choice(list(type.members.values()))
        kept = old[1].items() if old else ()
        return name, {
            k: v for k, v in kept if k in table.fields and k not in ("value", "items", "scale")
        }
    if isinstance(type, Vector) and old:
        if type.item is BYTE:
            return mutate_bytes(rng, old)
        return rng.choices(old, k=rng.randrange(len(old) + 2))
    return {} if isinstance(type, TableType) else None


def _edited(rng, name, data):
    schema = fb.load_schema(name)
    root = thaw(fb.read(schema, data))
    for holder, key, type in rng.choices(
        list(_places(root, schema.root)), k=rng.choice([1, 1, 2, 3])
    ):
        holder[key] = _replacement(rng, holder[key], type)
    return schema, root


def _mutate_fields(rng, data):
    data, magic = memoryview(data), data[4:8]
    if magic == b"ET12":
        container = Container(data, None, ())
        segments = [bytes(container.segment(i)) for i in range(len(container.root.segments))]
        payloads = [i for i, segment in enumerate(segments) if segment[4:8] in SCHEMAS]
        if payloads and rng.random() < 0.7:
            segments[payloads[0]] = _mutate_fields(rng, segments[payloads[0]])
            return program_file(thaw(container.root), segments)
        return program_file(_edited(rng, "executorch_program", data)[1], segments)
    if magic in (header.XNNPACK, header.VULKAN):
        flatbuffer, section = header.split(data)
        return header.join(magic, fb.write(*_edited(rng, SCHEMAS[magic], flatbuffer)), [section])
    return fb.write(*_edited(rng, SCHEMAS.get(magic, "torch_jit"), data))


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


def _beside_damaged_data_file(rng):
    path = Path(_folder().name) / "model.pte"
    path.write_bytes(needs_named_data()[0])
    sound = data_file({"offset": bytes(12), "gain": bytes(4)})
    path.with_suffix(".ptd").write_bytes(mutate_bytes(rng, sound))
    return path


def damaged(seed):
    """Bytes or, for a program that needs a .ptd file, a path."""
    rng = random.Random(seed)
    data = rng.choice(rng.choice(_originals()))
    if data is None:
        return _beside_damaged_data_file(rng)
    if rng.random() < 0.7:
        try:
            return _mutate_fields(rng, data)
        except xg.Error:  # The number does not fit its field.
            pass
    return mutate_bytes(rng, data)


if __name__ == "__main__":
    sys.exit(fuzz_files.main(damaged, __doc__))
