"""The graph file: round trips, canonical bytes, and damage."""

import copy
import hashlib
import json
import os
import pickle
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import xxhash
from fuzz_files import MUTATIONS, damaged, exercise, rewritten, thaw
from random_graphs import generate
from specimens import RECIPES, inputs_for, ramp, specimen

import xgraph as xg
from xgraph.formats import arrays, flatbuffer
from xgraph.formats.binary import container
from xgraph.formats.flatbuffer.schema import SCHEMAS, parse_schema


def constant_graph(array, quant=None):
    """Holds `array` as it is laid out, as importers do."""
    value = xg.Value.new_constant(array, quant)
    return xg.Builder().output("y", value.dequantize()).build()


def facts(graph):
    """All that a graph is, gathered without any of the code that writes or compares graphs."""
    ids = {value: index for index, value in enumerate(graph.values)}
    ports = [(p.name, p.external_id, ids[p.value]) for p in graph.inputs + graph.outputs]
    return ports, [
        (v.op, [ids[o] for o in v.inputs], dict(v.attrs), v.shape, v.dtype, v.quant)
        if v.data is None
        else (v.shape, v.dtype, v.quant, v.data.tobytes())
        for v in graph.values
    ]


@pytest.mark.parametrize("format", ["xgraph", "text"])
def test_graphs_load_back_as_they_were(format):
    for graph in [*map(specimen, RECIPES), *(generate(seed)[0] for seed in range(100))]:
        loaded = xg.load(graph.to_bytes(format))
        assert facts(loaded) == facts(graph)
        assert loaded.to_bytes() == graph.to_bytes()


def test_a_loaded_graph_gives_the_same_results(device):
    graph = specimen("conv2d", "int4_per_block", "int8_per_channel", "bool", "bfloat16")
    inputs = inputs_for(graph)
    expected, actual = (device(g).run(inputs) for g in (graph, xg.load(graph.to_bytes())))
    assert {k: a.tobytes() for k, a in actual.items()} == {
        k: a.tobytes() for k, a in expected.items()
    }


def test_other_processes_write_the_same_bytes():
    code = "import specimens as s; print(s.specimen(*s.RECIPES).digest)"
    expected = hashlib.sha256(specimen(*RECIPES).to_bytes()).hexdigest()
    for seed in "1", "2":
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        assert subprocess.check_output([sys.executable, "-c", code], env=environment).split() == [
            expected.encode()
        ]


def test_bytes_do_not_depend_on_how_the_graph_was_built():
    def build(order, shared):
        b = xg.Builder()
        x, quant = b.input("x", (2,)), xg.Quant(0.5)
        made = {name: getattr(x, name)() for name in order}
        parts = (made[name].quantize(quant if shared else xg.Quant(0.5)) for name in ("sin", "cos"))
        return b.output("y", b.concatenate(list(parts))).build()

    assert build(["sin", "cos"], True).to_bytes() == build(["cos", "exp", "sin"], False).to_bytes()


def test_a_name_that_spells_a_sum_stays_a_name():
    b = xg.Builder()
    padded, named = b.input("x", ("n",)).pad((0, 1)), b.input("z", ("n + 1",)).pad(0)
    graph = b.output("padded", padded).output("named", named).build()
    for loaded in xg.load(graph.to_bytes()), xg.load(graph.to_text()):
        results = xg.Session(loaded, device="reference")(ramp((2,)), ramp((7,)))
        assert [result.shape for result in results] == [(3,), (7,)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4", "bool"])
@pytest.mark.parametrize("chunk", [8, 64, 1 << 20])
def test_any_layout_is_stored_as_a_contiguous_copy(dtype, chunk, monkeypatch):
    base, quant = ramp((3, 5, 21), dtype), xg.Quant(1) if dtype == "int4" else None
    views = [base.T, base[::-1, ::2], np.broadcast_to(base[0, 0], (4, 21)), base[1, 1, 1, ...]]
    expected = [constant_graph(view.copy("C"), quant).to_bytes() for view in views]
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", chunk)
    assert [constant_graph(view, quant).to_bytes() for view in views] == expected
    for view, data in zip(views, expected, strict=True):
        assert np.array_equal(xg.load(data).values[0].data, view)


def test_int4_takes_half_a_byte():
    weights = np.array([[1, -2, 7], [-8, 0, -1]], ml_dtypes.int4)
    assert constant_graph(weights, xg.Quant(1)).to_bytes()[-20:-16] == b"\xe1\x07\x08\x0f"


def test_any_true_byte_is_stored_as_one():
    odd = np.array([0, 1, 200], np.uint8).view(bool)
    assert constant_graph(odd) == constant_graph(np.array([False, True, True]))


def test_constants_are_aligned_and_read_only(tmp_path):
    specimen(*RECIPES).save(tmp_path / "all.xg")
    stored = [v.data for v in xg.load(tmp_path / "all.xg").values if v.data is not None]
    assert {a.ctypes.data % 64 for a in stored if a.dtype != ml_dtypes.int4} == {0}
    assert not any(array.flags.writeable for array in stored)


@pytest.mark.skipif(not shutil.which("flatc"), reason="flatc is not installed")
def test_flatc_decodes_the_file(tmp_path):
    specimen("fully_connected").save(tmp_path / "net.xg")
    command = ["flatc", "--json", "--strict-json", SCHEMAS / "xgraph.fbs", "--", "net.xg"]
    subprocess.run(command, cwd=tmp_path, check=True)
    _, bias, product = json.loads((tmp_path / "net.json").read_text())["nodes"]
    assert product == {
        "op": "fully_connected",
        "operands": [0, 1, 2],
        "type": {"dtype": "float32", "shape": [{"expression": "n"}, {"size": 2}]},
    }
    data = (tmp_path / "net.xg").read_bytes()
    start = -(-struct.unpack_from("<I", data, 12)[0] // 64) * 64 + bias["data"]["offset"]
    assert data[start:-16] == ramp((2,)).tobytes()
    assert data[-16:] == xxhash.xxh3_128_digest(data[:-16])


def test_graphs_compare_hash_and_pickle_by_content():
    graph = specimen("conv2d", "int4_per_block")
    twins = [specimen("conv2d", "int4_per_block"), pickle.loads(pickle.dumps(graph))]
    assert {graph, *twins, copy.deepcopy(graph)} == {graph}
    assert constant_graph(np.float32(0.0)) != constant_graph(np.float32(-0.0))
    assert graph != "conv2d"


@pytest.mark.parametrize("shape", [(2,), ("n" * 500,) * 8], ids=["plain", "long names"])
def test_a_deep_graph_loads_back(shape):
    b = xg.Builder()
    x = b.input("x", shape)
    for _ in range(3000):
        x = x.sin()
    graph = b.output("y", x).build()
    assert pickle.loads(pickle.dumps(graph)) == graph == xg.load(graph.to_text())


def test_specialize_fixes_the_sizes_that_it_is_given():
    graph = specimen("concatenate")
    assert graph.specialize({"m, or more": 3}, n=np.int64(2)).outputs[0].shape == (6,)
    assert graph.specialize(n=2).dynamic_dims == ("m, or more",)
    assert graph.specialize(n=2).specialize({"m, or more": 3}).outputs[0].shape == (6,)
    for sizes in {"m, or more": 3, "k": 1}, {"m, or more": -1}, {"m, or more": 1.5}:
        with pytest.raises(xg.Error, match="m, or more"):
            graph.specialize(sizes, n=2)


def test_truncation_anywhere_is_named():
    data = specimen("fully_connected").to_bytes()
    for size in range(1, len(data)):
        with pytest.raises(xg.Error, match="truncated"):
            xg.load(data[:size])


def test_damage_to_any_byte_is_an_error():
    data = specimen("int8_per_channel", "int4_per_block").to_bytes()
    for at in range(len(data)):
        # Flipping two bits of the version gives version 1.
        for bits in 1 << at % 8, 3:
            flipped = bytearray(data)
            flipped[at] ^= bits
            with pytest.raises(xg.Error):
                xg.load(flipped)


@pytest.mark.parametrize("table", ["Graph", "Node", "Input", "Output", "TensorType"])
def test_a_field_from_a_later_release_is_refused(table):
    text = re.sub(r"//.*", "", (SCHEMAS / "xgraph.fbs").read_text())
    later = parse_schema(re.sub(rf"(table {table} {{[^}}]*)", r"\1 novelty: string;", text))
    tables, data = container.sections(memoryview(specimen("add").to_bytes()))
    root = thaw(flatbuffer.read(later, tables))

    def file():
        return b"".join(container.frame(flatbuffer.write(later, root), len(data), [data]))

    assert xg.load(file()) == specimen("add")
    holders = {name: root[f"{name.lower()}s"][0] for name in ("Node", "Input", "Output")}
    (holders | {"Graph": root, "TensorType": root["nodes"][0]["type"]})[table]["novelty"] = "new"
    with pytest.raises(xg.Error, match=f"a feature that this xgraph lacks .*{table}"):
        xg.load(file())


def _set(*path_and_value):
    def edit(item):
        *path, key, value = path_and_value
        for step in path:
            item = item[step]
        item[key] = value

    return edit


def _name_data_as_other_shapes(root):
    first = root["nodes"][0]
    for ones in range(6):
        shape = [{"size": 6}] + [{"size": 1}] * ones
        root["nodes"].append(first | {"type": first["type"] | {"shape": shape}})


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (_set("nodes", 0, "data", "offset", 1 << 63), "value 1: its data .* past the end"),
        (_set("nodes", 0, "data", "offset", 4), "not aligned"),
        (_set("nodes", 0, "data", "size", 8), "takes 24 bytes, but 8"),
        (_set("nodes", 0, "data", None), "a constant has data"),
        (_set("nodes", 0, "type", "shape", [{"size": 1 << 32}] * 2), "above the limit"),
        (_set("nodes", 0, "type", "shape", [{"size": 1}] * 9), "rank 9"),
        (_set("nodes", 0, "type", "shape", 0, "size", -2), "negative size"),
        (_set("nodes", 0, "type", "shape", 0, "expression", "n"), "dynamic shape"),
        (_set("nodes", 0, "type", "dtype", 77), "unknown dtype 77"),
        (_set("nodes", 2, "operands", 0, 3), "cycle"),
        (_set("nodes", 2, "operands", 0, 99), "operand 99 .* unknown"),
        (_set("nodes", 2, "operands", [0]), "cannot take 1 operands"),
        (_set("nodes", 2, "op", "teleport"), "unknown op 'teleport'"),
        (_set("nodes", 2, "type", "shape", 1, "size", 5), r"the file says 'float32\[n, 5\]'"),
        (_set("inputs", 0, "type", "quantization", ("Dynamic", {})), "only the result"),
        (_set("outputs", 0, "value", 4), "unknown value 4"),
        (_set("outputs", 0, "external_id", 0), "external id 0 is taken"),
        (_set("outputs", []), "needs an output"),
        (_set("nodes", 2, "data", {"offset": 0, "size": 0}), "only a constant has data"),
        (_name_data_as_other_shapes, "overlaps"),
    ],
)
def test_a_file_that_makes_no_sense_is_refused_with_the_cause(edit, cause):
    with pytest.raises(xg.Error, match=cause):
        xg.load(rewritten(specimen("fully_connected").to_bytes(), edit))


def test_a_later_version_is_refused():
    data = bytearray(specimen("add").to_bytes())
    data[8] = 3
    with pytest.raises(xg.Error, match="version 3"):
        xg.load(data)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("xgraph 1\n".encode("utf-16"), "UTF-8"),
        (b"\0" * 100, "no format"),
        ("missing.xg", "cannot read 'missing.xg'"),
        (Path(), "directory"),
        (None, "a path, bytes"),
    ],
)
def test_what_is_no_graph_is_refused(source, cause):
    with pytest.raises(xg.Error, match=cause):
        xg.load(source)


@pytest.mark.parametrize("mutation", range(len(MUTATIONS)))
def test_fuzzed_files_run_or_are_refused(mutation):
    seeds = range(mutation, 5000, len(MUTATIONS))
    assert {exercise(damaged(seed)) for seed in seeds} >= {"refused", "ran"}
