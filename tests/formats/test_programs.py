"""Reading .pte programs and their .ptd files."""

import functools
from pathlib import Path

import numpy as np
import pytest
from operator_cases import CALLS, program_for
from programs import Program, data_file, needs_named_data, payload, program_file
from promises import results_of

import xgraph as xg
from xgraph.formats import executorch
from xgraph.formats import flatbuffer as fb

SAMPLES = sorted((Path(__file__).parent / "samples").glob("*.pte"))
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def run(source, *arrays):
    return xg.Session(xg.load(source))(*arrays)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_samples(path, device):
    graph, arrays = xg.load(path), np.load(path.with_suffix(".npz"))
    step = graph.outputs[0].value.inputs[0].quant.scale if "int8" in path.name else 0
    np.testing.assert_allclose(
        device(graph)(arrays["x"]), arrays["y"], atol=1e-5 + step, strict=True
    )
    assert sum(node.op.name == "transpose" for node in graph.nodes) <= 1


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_operators(call):
    data, arrays = program_for(*call)
    for actual, wanted in zip(results_of(xg.Session(xg.load(data)), arrays), call[2:], strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5, strict=True)


def test_an_index_out_of_range_does_not_wrap_around():
    data, _ = program_for("index", (X, [np.int64([0]), np.int64([4])]), X[0, :1])
    with pytest.raises(xg.Error, match="out of range"):
        run(data, X)


def test_delegates_and_kernels_in_one_program():
    p = Program()
    x, a, b, y = p.input((2, 3)), *(p.tensor((2, 3)) for _ in range(3))
    p.delegate("XnnpackBackend", payload("xnnpack", lambda x: x + 1), [x, a])
    p.kernel("cumsum", [a, p.argument(1), p.argument(None)], b)
    p.delegate("VulkanBackend", payload("vulkan", lambda x: x * 2), [b, y])
    np.testing.assert_array_equal(run(p.to_bytes([y]), X), (X + 1).cumsum(1) * 2)


def test_quantized_tensors_pass_between_delegates_as_plain_integers():
    p, quant = Program(), xg.Quant(0.5, -3)
    x, stored, doubled, y = (
        p.input((2, 3)),
        p.tensor((2, 3), "int8"),
        p.tensor((2, 3), "int8"),
        p.tensor((2, 3)),
    )
    p.delegate("XnnpackBackend", payload("xnnpack", lambda x: x.quantize(quant)), [x, stored])
    p.kernel("mul", [stored, p.argument(2)], doubled)
    back = payload("xnnpack", lambda x: x.dequantize(), dtype=np.int8, quant=quant)
    p.delegate("XnnpackBackend", back, [doubled, y])
    np.testing.assert_array_equal(run(p.to_bytes([y]), X), ((X * 2 - 3) * 2 + 3) / 2)


def test_xnnpack_sees_arguments_in_memory_order():
    p = Program()
    x, y = p.input((2, 3), order=(1, 0)), p.tensor((2, 3), order=(1, 0))
    p.delegate(
        "XnnpackBackend", payload("xnnpack", lambda x: x + np.float32([10, 20]), (3, 2)), [x, y]
    )
    np.testing.assert_array_equal(run(p.to_bytes([y]), X), X + np.float32([[10], [20]]))


def test_a_view_is_what_was_last_written_at_its_address():
    p = Program()
    negated = p.kernel("neg", [p.input((2, 3), address=0)], p.tensor((2, 3), address=64))
    p.kernel("exp", [negated], p.tensor((2, 3), address=0))
    y = p.kernel("neg", [p.tensor((3, 2), address=0)], p.tensor((3, 2), address=64))
    np.testing.assert_allclose(run(p.to_bytes([y]), X), -np.exp(-X).reshape(3, 2), rtol=1e-6)


def test_the_axes_that_can_shrink_are_dynamic():
    p = Program()
    x, other, total, y = (
        make(shape, shape_dynamism=1)
        for make, shape in [(p.input, (8, 3))] * 2 + [(p.tensor, (8, 3)), (p.tensor, (8, 1))]
    )
    p.kernel("add", [x, other, p.argument(1)], total)
    p.kernel("mm", [total, p.argument(np.ones((3, 1), np.float32))], y)
    graph = xg.load(p.to_bytes([y]))
    assert [port.shape for port in graph.inputs] == [("input0_dim0", 3), ("input1_dim0", 3)]
    np.testing.assert_array_equal(xg.Session(graph)(X, X), [[6], [24]])


def test_data_files(tmp_path):
    program, named = needs_named_data()
    path = tmp_path / "model.pte"
    path.write_bytes(program)
    offset, two, three = X[1].tobytes(), np.float32(2).tobytes(), np.float32(3).tobytes()
    with pytest.raises(xg.Error, match=r"\.ptd file that was not found"):
        xg.load(path)
    with pytest.raises(xg.Error, match=r"named data of the \.pte file"):
        xg.load(named)

    (tmp_path / "a.ptd").write_bytes(data_file({"offset": offset}))
    (tmp_path / "b.ptd").write_bytes(data_file({"other": b"1", "gain": two}))
    np.testing.assert_array_equal(run(path, X), (X + X[1]) * 2)

    (tmp_path / "c.ptd").write_bytes(data_file({"gain": three, "offset": offset}))
    with pytest.raises(xg.Error, match=r"'b.ptd', 'c.ptd'. disagree"):
        xg.load(path)
    chosen = executorch.load(path, data_files=[tmp_path / "c.ptd"])
    np.testing.assert_array_equal(xg.Session(chosen)(X), (X + X[1]) * 3)

    (tmp_path / "c.ptd").rename(tmp_path / "model.ptd")
    assert xg.load(path) == chosen
    np.testing.assert_array_equal(xg.Session(chosen.replace({"gain": 5.0}))(X), (X + X[1]) * 5)


def test_a_payload_cannot_be_repeated_without_end():
    p = Program()
    x = p.input((2, 3))
    p.delegate("XnnpackBackend", payload("xnnpack", lambda x: sum([x] * 100, x)), [x, x])
    p.instructions *= 1000
    with pytest.raises(xg.Error, match="far more nodes than the file holds"):
        xg.load(p.to_bytes([x]))


def test_methods(tmp_path):
    p = Program()
    to_bytes = functools.partial(p.to_bytes, [p.kernel("neg", [p.input((2, 3))], p.tensor((2, 3)))])
    only = xg.load(to_bytes(["encode"]))
    (tmp_path / "model.pte").write_bytes(to_bytes(["encode", "decode"]))
    with pytest.raises(xg.Error, match=r"no method 'forward', only .'encode', 'decode'"):
        xg.load(tmp_path / "model.pte")
    assert executorch.load(tmp_path / "model.pte", method="decode") == only


def test_every_chain_runs():
    p = Program()
    y = p.call("exp", p.call("neg", p.input((2, 3)), shape=(2, 3)), shape=(2, 3))
    root = fb.read(fb.load_schema("executorch_program"), p.to_bytes([y, y]))
    root.execution_plan[0].chains = [{"instructions": [each]} for each in p.instructions]
    np.testing.assert_allclose(run(program_file(vars(root), []), X), [np.exp(-X)] * 2, rtol=1e-6)
    with pytest.raises(xg.Error, match="version must be 0, not 1"):
        xg.load(program_file(vars(root) | {"version": 1}, []))


@pytest.mark.parametrize(
    ("fields", "cause"), [({"storage_offset": 1}, "storage offset"), ({"layout": 1}, "sparse")]
)
def test_tensors_that_lie_otherwise_are_refused(fields, cause):
    p = Program()
    with pytest.raises(xg.Error, match=cause):
        xg.load(p.to_bytes([p.call("neg", p.input((2, 3), **fields), shape=(2, 3))]))


def test_a_data_file_must_hold_the_tensor_that_is_expected(tmp_path):
    (tmp_path / "model.pte").write_bytes(needs_named_data()[0])
    contents = {"offset": bytes(12), "gain": bytes(4)}
    (tmp_path / "model.ptd").write_bytes(data_file(contents, scalar_type="FLOAT32"))
    assert not run(tmp_path / "model.pte", X).any()
    (tmp_path / "model.ptd").write_bytes(data_file(contents, scalar_type="INT32"))
    with pytest.raises(xg.Error, match="another type"):
        xg.load(tmp_path / "model.pte")


def test_cond(device):
    p = Program()
    x, chosen, result = p.input((3,)), p.input((1,), "bool"), p.tensor((3,))
    for name, predicate, destination in ("exp", chosen, 4), ("neg", p.argument(False), 6):
        jump = {"cond_value_index": predicate, "destination_instruction": destination}
        p.instructions.append({"instr_args": ("JumpFalseCall", jump)})
        move = {"move_from": p.call(name, x, shape=(3,)), "move_to": result}
        p.instructions.append({"instr_args": ("MoveCall", move)})
    session = device(xg.load(p.to_bytes([p.call("abs", result, shape=(3,))])))
    given = np.float32([1, -2, 0])
    np.testing.assert_allclose(session(given, np.array([True])), np.exp(given), 1e-5)
    np.testing.assert_array_equal(session(given, np.array([False])), [1, 2, 0])


def test_one_error_lists_everything_unsupported():
    p = Program()
    x, *steps = p.input((2, 3)), *(p.tensor((2, 3)) for _ in range(4))
    p.kernel("mode", [x], steps[0])
    p.delegate("CoreMLBackend", b"", steps[:2])
    p.delegate(
        "VulkanBackend", payload("vulkan", lambda x: x.exp()).replace(b"exp", b"i0e"), steps[1:3]
    )
    p.kernel("add", [steps[2], p.tensor((2, 3), layout=1)], steps[3])
    p.instructions.append({"instr_args": ("JumpFalseCall", {})})
    with pytest.raises(xg.Error) as caught:
        xg.load(p.to_bytes(steps[3:]))
    assert str(caught.value).splitlines()[1:] == [
        "  aten.mode.out (instruction 0): this operator is not supported",
        "  CoreMLBackend (instruction 1): only the XNNPACK and Vulkan delegates are supported",
        "  aten.i0e.default (call 0): this operator is not supported",
        "  aten.add.out (instruction 3): sparse tensors are not supported",
        "  JumpFalseCall (instruction 4): jumps other than those of torch.cond are not supported",
    ]


@pytest.mark.parametrize("path", SAMPLES[:2], ids=lambda path: path.stem)
def test_truncation_is_an_error(path):
    data = path.read_bytes()
    for size in range(0, len(data), 97):
        with pytest.raises(xg.Error):
            xg.load(data[:size])
