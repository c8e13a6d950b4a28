"""The C library, through ctypes."""

import collections
import ctypes
import itertools
import struct
from concurrent.futures import ThreadPoolExecutor

import c_library as c
import devices
import dynamic_graphs
import fuzz_program_files
import numpy as np
import pytest
from c_library import Failure, Program, compiled, compiled_bytes
from click.testing import CliRunner
from program_files import changed, fields_of

import xgraph as xg
from xgraph import _native
from xgraph.cli import main
from xgraph.compiler.specialize import sizes_of
from xgraph.cpu import available_isas, machine

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((8, 8), np.float32) / 3


@pytest.fixture(params=[devices.CPUS[-1], devices.DEVICES[-1]], ids=str)
def kind(request):
    request.param.require()
    return request.param.kind


def data(*shape):
    return RNG.standard_normal(shape, np.float32)


def layer():
    b = xg.Builder()
    return b.output("y", b.input("x", ("n", 8)).fully_connected(WEIGHTS).relu()).build()


@pytest.fixture(scope="module")
def layer_file():
    return compiled_bytes(layer(), sizes={"n": (1, 9)})


def history():
    """Its states are appended to, replaced, and of an input's size."""
    b = xg.Builder()
    x = b.input("x", ("batch", "n", 8))
    seen, total = b.state("seen", ("batch", "past", 8)), b.state("total", ("batch",))
    joined = b.concatenate([seen, x], axis=1)
    b.update(seen, joined).update(total, total + x[:, 0, 0])
    return b.output("y", joined[:, :, 0]).build()


def growing_loop():
    """A state whose size a run finds, and a loop."""
    b = xg.Builder()
    x, kept = b.input("x", (4,)), b.state("kept", ("count",))
    halved = b.while_loop(lambda v: v.max() > 1, lambda v: v / 2, x)
    joined = kept.concatenate(halved[halved > 0])
    return b.update(kept, joined).output("y", joined).build()


def test_a_program_gives_a_sessions_bits_for_every_size_in_its_range(kind):
    ranges = {"n": (0, 40) if kind == "cpu" else (2, 6)}
    program, session = (
        compiled(layer(), sizes=ranges, device=kind),
        xg.Session(layer(), device=kind),
    )
    assert program.about.device.decode().startswith(kind)
    for n in range(ranges["n"][0], ranges["n"][1] + 1):
        (y,) = program(x := data(n, 8))
        np.testing.assert_allclose(y, np.maximum(x @ WEIGHTS.T, 0), atol=1e-5)
        assert y.tobytes() == session(x).tobytes()


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_give_a_sessions_bits(seed):
    graph, runs = dynamic_graphs.generate(seed)[:2]
    session = xg.Session(graph)
    sizes = sizes_of(graph, [array.shape for array in runs[0]])
    results, expected = compiled(graph, sizes=sizes)(*runs[0]), session(*runs[0])
    expected = expected if isinstance(expected, tuple) else [expected]
    assert [(x.shape, x.tobytes()) for x in results] == [(x.shape, x.tobytes()) for x in expected]


def test_a_state_grows_forks_rolls_back_and_is_saved(kind):
    program = compiled(history(), sizes={"batch": 2, "n": 30, "past": (0, 100)}, device=kind)
    state, chunks = program.new_state(), [data(2, 30, 8) for _ in range(4)]
    assert (state.size("past"), state.size("batch")) == (0, -1)
    for count, chunk in enumerate(chunks, 1):
        whole = np.concatenate(chunks[:count], 1)
        np.testing.assert_array_equal(program(chunk, state=state)[0], whole[:, :, 0])
    with pytest.raises(Failure, match=r"BAD_SIZE: 'past' is 120, but .* compiled for 0 to 100"):
        program(chunks[0], state=state)

    fork, restored = state.copy(), program.new_state()
    fork.truncate("past", 7)
    restored.write(*fork.read())
    for other in fork, restored:
        (y,) = program(chunks[3], state=other)
        np.testing.assert_array_equal(y, np.concatenate([whole[:, :7], chunks[3]], 1)[:, :, 0])
    seen, total = state.read()
    np.testing.assert_array_equal(seen, whole)
    np.testing.assert_allclose(total, whole[:, ::30, 0].sum(1), atol=1e-5)

    with pytest.raises(Failure, match="'batch' changes, so state 'total' must be written too"):
        state.write(data(3, 5, 8), None)
    with pytest.raises(Failure, match="cannot truncate 'past' to 121"):
        state.truncate("past", 121)
    with pytest.raises(Failure, match="no size 'n'"):
        state.size("n")
    state.reset()
    np.testing.assert_array_equal(program(chunks[1], state=state)[0], chunks[1][:, :, 0])
    del program  # A state keeps what it needs.
    assert state.read()[0].shape == (2, 30, 8)


def test_loops_and_found_sizes(kind):
    program = compiled(growing_loop(), sizes={"count": (0, 6)}, most_found=4, device=kind)
    state = program.new_state()
    assert program.about.outputs[0].size_names[0] == b"?"
    inputs = np.float32([[-1, -1, -1, -1], [8, -2, 4, 0], [1, 3, -5, 2]])
    results = [program(x, state=state)[0].tolist() for x in inputs]
    assert results == [[], [1, 0.5], [1, 0.5, 0.25, 0.75, 0.5]]


def test_a_found_size_without_code_is_refused():
    b = xg.Builder()
    x = b.arange(b.input("count", (), np.int64).as_size()).astype(np.float32)
    program = compiled(b.output("y", x.cumsum(0)).build(), most_found=1)
    assert program(np.int64(1))[0].tolist() == [0]
    for count in 5000, -1:
        with pytest.raises(Failure, match=rf"BAD_SIZE: .*\({count}\).*--most-found"):
            program(np.int64(count))


def test_an_endless_loop_can_be_stopped():
    b = xg.Builder()
    y = b.while_loop(lambda v: v > 0, lambda v: v * 1, b.input("x", ()))
    program = Program(
        compiled_bytes(b.output("y", y).build()), should_stop=c.ShouldStop(lambda _: 1)
    )
    with pytest.raises(Failure, match="STOPPED"):
        program(np.float32(1))
    assert program(np.float32(-2))[0] == -2


def test_a_failed_run_spoils_only_a_state_that_it_writes_over():
    b = xg.Builder()
    index, ring = b.input("i", (1,), np.int64), b.state("ring", (4,))
    program = compiled(b.update(ring, ring.at[index].add(1.0)).output("y", index + 1).build())
    state = program.new_state()
    with pytest.raises(Failure, match="BAD_ARGUMENT"):
        program(np.float32([1]), state=state)
    program(np.int64([1]), state=state)
    assert state.read()[0].tolist() == [0, 1, 0, 0]
    with pytest.raises(Failure, match="RUN_FAILED: index 9 is out of range"):
        program(np.int64([9]), state=state)
    with pytest.raises(Failure, match="reset it"):
        state.read()
    state.reset()
    assert state.read()[0].tolist() == [0] * 4


def test_threads_share_a_program():
    program = compiled(history(), sizes={"batch": 2, "n": (1, 3), "past": (0, 200)})

    def converse(chunks):
        state = program.new_state()
        return [program(chunk, state=state)[0] for chunk in chunks][-1]

    streams = [[data(2, 1 + (i + j) % 3, 8) for j in range(40)] for i in range(6)]
    with ThreadPoolExecutor(6) as pool:
        for chunks, y in zip(streams, pool.map(converse, streams), strict=True):
            np.testing.assert_array_equal(y, np.concatenate(chunks, 1)[:, :, 0])


def test_ports_are_described_in_every_dtype():
    b = xg.Builder()
    names = c.DTYPES[1:]
    for name in names:
        b.output(f"{name} twice", (x := b.input(name, ("n",), name)).concatenate(x))
    b.output("real", b.input("q", (2,), "int8", quant=xg.Quant(0.5, 1)).dequantize())
    program = compiled(b.build(), sizes={"n": (1, 3)})
    arrays = [np.array([0, 1], xg.ir.dtypes.BY_NAME[name]) for name in names]
    *results, real = program(*arrays, np.array([-8, 7], np.int8))
    assert [(x.dtype.name, x.tolist()) for x in results] == [(x, [0, 1, 0, 1]) for x in names]
    assert real.tolist() == [-4.5, 3]
    quantized, first = program.about.inputs[len(names)], program.about.outputs[0]
    assert (quantized.name, quantized.scale, quantized.zero_point) == (b"q", 0.5, 1)
    assert (first.shape[0], first.size_names[0].replace(b" ", b"")) == (-1, b"2*n")


def _with(tensor, **fields):
    for name, value in fields.items():
        setattr(tensor, name, value)
    return tensor


X, Y = data(2, 8), data(3, 8)


@pytest.mark.parametrize(
    ("x", "y", "problem"),
    [
        (c.tensor(X.view(np.int32)), None, "BAD_ARGUMENT: input 'x' must be float32, not int32"),
        (c.tensor(X.ravel()), None, r"BAD_ARGUMENT: .* shape \(n, 8\), which has rank 2, not 1"),
        (c.tensor(X.reshape(4, 4)), None, r"BAD_SIZE: .* shape \(n, 8\), not \(4, 4\)"),
        (c.tensor(X[:0]), None, "BAD_SIZE: 'n' is 0, but the program was compiled for 1 to 9"),
        (_with(c.tensor(X), shape=(-2, 8)), None, "BAD_SIZE"),
        (_with(c.tensor(X), shape=(1 << 62, 8)), None, "BAD_SIZE"),
        (_with(c.tensor(X), size=63), None, "needs 64 bytes, but its tensor has 63"),
        (_with(c.tensor(X), data=None), None, "needs 64 bytes, but its tensor has 0"),
        (_with(c.tensor(X), data=Y.ctypes.data + 1), None, "not aligned"),
        (c.tensor(X), Y[:1], r"output 'y' of shape \(2, 8\) needs 64 bytes"),
        (c.tensor(Y[:2]), Y[1:], "output 'y' overlaps 'x'"),
    ],
)
def test_bad_tensors_are_refused(layer_file, x, y, problem):
    program = Program(layer_file)
    with pytest.raises(Failure, match=problem):
        c.call("run", program.handle, None, *c.listed([x]), *c.listed([c.tensor(y)]))


def test_misuse_is_refused(layer_file, tmp_path):
    program, place = Program(layer_file), ctypes.byref(ctypes.c_void_p())
    one, other = (compiled(growing_loop(), sizes={"count": 0}, most_found=0) for _ in range(2))
    for misuse, problem in [
        (lambda: program(X, X), "has 1 inputs and 1 outputs, not 2"),
        (program.new_state, "no state"),
        (lambda: one(data(4)), "the program has state"),
        (lambda: one(data(4), state=other.new_state()), "another program"),
        (lambda: Program(layer_file, threads=-1), "BAD_ARGUMENT"),
        (lambda: c.call("load", None, None, place), "BAD_ARGUMENT"),
        (lambda: c.call("run", None, None, *c.listed([]), *c.listed([])), "BAD_ARGUMENT"),
        (lambda: c.call("reset_state", None), "BAD_ARGUMENT"),
        (lambda: Program(tmp_path / "none.xgp"), "CANNOT_READ: cannot open '.*none.xgp'"),
        (lambda: Program(tmp_path), "CANNOT_READ"),
        (lambda: Program(layer().to_bytes()), "DAMAGED: it is not a program"),
    ]:
        with pytest.raises(Failure, match=problem):
            misuse()


def test_damage_anywhere_is_refused(layer_file):
    for position in range(len(layer_file)):
        damaged = bytearray(layer_file)
        damaged[position] ^= 1 << position % 8
        with pytest.raises(Failure, match=r"^DAMAGED"):
            Program(damaged)
    for damaged in b"", layer_file[:20], layer_file[:-32], layer_file + bytes(32):
        with pytest.raises(Failure, match=r"^DAMAGED"):
            Program(damaged)


def test_a_loaded_program_does_not_depend_on_its_file(tmp_path):
    """It is large enough for several threads to read."""
    b, weights, path = xg.Builder(), data(1200, 1024), tmp_path / "large.xgp"
    xg.compile(b.output("y", b.input("x", (1, 1024)).fully_connected(weights)).build(), path)
    program, contents = Program(path, threads=2), bytearray(path.read_bytes())
    contents[3_000_000] ^= 1
    with open(path, "r+b") as file:
        file.write(contents)
        file.flush()
        with pytest.raises(Failure, match=r"large\.xgp': the program is damaged: its checksum"):
            Program(path)
        file.truncate(0)
    np.testing.assert_allclose(program(x := data(1, 1024))[0], x @ weights.T, atol=1e-3)


def _changed_field(file, record, name, change):
    field = next(x for x in fields_of(file) if (x.record, x.name) == (record, name))
    return changed(file, {field: change(struct.unpack_from("q", file, field.offset)[0])})


def test_another_build_or_processor_is_refused(layer_file):
    foreign = "avx2" if "neon" in available_isas() else "neon"
    used = {dot.number for dot in machine.choose_isa().dots}
    number, dot = next(x for x in enumerate(_native.DOTS.split()) if x[0] not in used)
    for name, change, problem in [
        ("build", lambda old: old ^ 1, "compile it again"),
        ("isa", lambda _: _native.ISAS.split().index(foreign), f"instruction set {foreign}"),
        ("dots", lambda old: old | 1 << number, f"{dot} instructions"),
    ]:
        with pytest.raises(Failure, match=f"UNSUPPORTED: .*{problem}"):
            Program(_changed_field(layer_file, "FileHeader", name, change))


def test_a_program_needs_only_the_dots_that_it_uses():
    def needs(graph):
        file = compiled_bytes(graph, sizes={"n": 40})
        field = next(x for x in fields_of(file) if x.name == "dots")
        (bits,) = struct.unpack_from("q", file, field.offset)
        return {dot.dtype for dot in machine.choose_isa().dots if bits >> dot.number & 1}

    assert needs(layer()) <= {"float32"}
    assert needs(xg.quantize(layer(), "int8", [{"x": data(9, 8)}])) == {"int8"}


def test_another_vulkan_device_is_refused():
    devices.DEVICES[-1].require()
    file = compiled_bytes(layer(), sizes={"n": 2}, device="vulkan")
    for name in "vendor_id", "subgroup_size", "max_shared_bytes", "matrix_m":
        with pytest.raises(Failure, match=f"UNSUPPORTED: .*its {name} is"):
            Program(_changed_field(file, "GpuNeeds", name, lambda old: old + 1))
    with pytest.raises(Failure, match="the option gpu is too large"):
        Program(file, gpu=40)


def test_what_cannot_be_compiled_is_refused_by_name(tmp_path):
    path = tmp_path / "out.xgp"
    double = xg.custom_op("double_it", shape=lambda x: x, reference=lambda x: 2 * x)
    b = xg.Builder()
    for graph, options, problem in [
        (b.output("y", double(b.input("x", (2,)))).build(), {}, "custom_double_it"),
        (layer(), {}, "'n' got none"),
        (layer(), {"sizes": {"m": 1}}, "no dynamic dimension 'm'"),
        (layer(), {"device": "reference"}, "'cpu' or 'vulkan'"),
        (layer(), {"cache": "x"}, "no option 'cache'"),
    ]:
        with pytest.raises(xg.Error, match=problem):
            xg.compile(graph, path, **options)
    assert not path.exists()


def test_the_command_passes_its_options_on(tmp_path):
    layer().save(model := tmp_path / "layer.xg")
    isa = devices.ISAS[0]
    command = ["compile", str(model), str(tmp_path / "a.xgp"), "-d", "n=3", "--isa", isa]
    assert CliRunner().invoke(main, [*command, "--threads", "1"]).exit_code == 0
    program = Program(tmp_path / "a.xgp")
    assert program.about.device == f"cpu ({isa}, 1 thread)".encode()
    assert (program.about.ranges[0].least, program.about.ranges[0].greatest) == (3, 3)
    assert (
        "must end in .xgp" in CliRunner().invoke(main, ["compile", str(model), str(model)]).output
    )


def test_sizes_that_chance_would_miss_have_code():
    """A slice of one element needs a program of its own."""
    b = xg.Builder()
    x, y = b.input("x", ("n",)), b.input("y", ("m",))
    graph = b.output("z", (x[7000:, None] * y[9000:]).sum()).build()
    program = compiled(graph, sizes={"n": (6000, 8000), "m": (8500, 30000)})
    for n, m in itertools.product([7000, 7001, 7002], [9000, 9001, 9002]):
        x, y = data(n), data(m)
        assert program(x, y)[0] == pytest.approx(x[7000:].sum() * y[9000:].sum(), abs=1e-4)


def test_changed_files_are_refused_or_run():
    outcomes = collections.Counter(map(fuzz_program_files.exercise, range(1000)))
    assert min(outcomes[x] for x in ("refused on loading", "refused on running", "ran")) > 20
