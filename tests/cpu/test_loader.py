"""The loader refuses a program that would leave its memory, or that this processor cannot run."""

import collections

import fuzz_programs
import pytest
from program_bytes import recorded_programs
from sketch import Sketch

import xgraph as xg
from xgraph import _native
from xgraph.cpu import machine


def inverted_residual(t):
    x = t.input((1, 80, 80, 24))
    return t.conv(t.conv(t.conv(x, 144).relu6(), 144, 3, groups=144, padding="same"), 24) + x


GRAPHS = {
    "chain": inverted_residual,
    "gemm": lambda t: t.conv(t.input((1, 9, 9, 5)), 7, 2),
    "skipping": lambda t: t.conv(t.input((9, 4, 4, 5)), 20, 3, padding="same"),
    "small_products": lambda t: t.input((9, 4, 4)) @ t.input((9, 4, 4)),
    "few_outputs": lambda t: t.conv(t.input((1, 9, 9, 40)), 2, 2),
    "bytes": lambda t: t.dense(t.activations((3, 64), "dyn_w8"), 20, "dyn_w8"),
    "blocks": lambda t: t.dense(t.input((3, 64)), 20, "f32_w4b32"),
    "byte_blocks": lambda t: t.dense(t.input((3, 64)).quantize_dynamic(block=32), 20, "dyn_w4b32"),
    "winograd": lambda t: t.conv(t.input((1, 9, 9, 16)), 16, 3),
    "crossed": lambda t: t.conv(t.input((1, 9, 9, 16)), 40, 3),
    "map": lambda t: (t.input(40) * 3).exp() + t.input(40),
    "pool": lambda t: t.input((1, 9, 9, 5)).avg_pool2d(2),
    "reduce": lambda t: t.input((3, 40)).argmax(1),
    "normalize": lambda t: t.input((3, 40)).softmax(),
    "gather": lambda t: t.input((9, 40)).take(t.input(3, "int32", (0, 8)), 0),
    "scatter": lambda t: t.input((9, 40)).at[t.input(3, "int32", (0, 8))].add(t.input((3, 40))),
    "resample": lambda t: t.input((1, 5, 5, 3)).resize_bilinear((9, 9)),
    "attention": lambda t: t.input((3, 8)).attention(t.input((5, 8)), t.input((5, 4))),
}


def program_of(name):
    t = Sketch(0)
    graph = t.build(GRAPHS[name](t))
    with recorded_programs() as programs:
        is_algorithm = name in ("gemm", "crossed", "few_outputs")
        xg.Session(graph, threads=1, force={"algorithm": name} if is_algorithm else None)
    return programs[-1]


def find(program, path):
    """The last field that is named as "[kernel] Record [place] name"."""
    *where, name = path.split()
    return [
        field
        for field in program.fields()
        if field.name == name and {*where} <= {field.kernel, field.record, str(field.place)}
    ][-1]


@pytest.mark.parametrize(
    ("graph", "path", "change", "problem"),
    [
        ("chain", "Header buffers", 1, "do not add up"),
        ("chain", "Stage task", 1 << 20, "outside its place"),
        ("chain", "Stage turns", 1, "miscounted"),
        ("chain", "Task kernel", 99, "kernel is unknown"),
        ("chain", "Task operands", 99, "too many operands"),
        ("chain", "Task parameter_bytes", -8, "not its kernel's"),
        ("chain", "depthwise Task window_rows", -1, "does not fit"),
        ("chain", "depthwise Task items0", 1, "differs in shape from its source"),
        ("chain", "depthwise Operand 1 item0", 4, "storage is wrong"),
        ("chain", "Depthwise kernel_x", 2, "out of range"),
        ("chain", "Depthwise layers", 1, "does not fit"),
        ("chain", "Operand 0 offset", 4, "leaves its buffer"),
        ("chain", "Operand 0 offset", -4, "leaves its buffer"),
        ("chain", "Operand 0 row", 1 << 62, "leaves its buffer"),
        ("chain", "Operand 0 slot", 1, "read-only"),
        ("gemm", "Gemm activation", 99, "out of range"),
        ("gemm", "Gemm stride_x", 1, "does not fit"),
        ("gemm", "Gemm tap_rows", 1, "does not fit"),
        ("gemm", "Gemm panel", 64, "out of range"),
        ("gemm", "Gemm groups", 1, "out of range"),
        ("gemm", "Gemm integer", 1, "out of range"),
        ("gemm", "Operand 3 channels", -1, "does not fit"),
        ("skipping", "Gemm images", 1, "out of range"),
        ("skipping", "Gemm words", 1, "out of range"),
        ("skipping", "Operand 1 channels", -1, "does not fit"),
        ("small_products", "Operand 2 rows", -1, "does not fit"),
        ("few_outputs", "Gemm stride_x", 1, "does not fit"),
        ("bytes", "gemm Operand 9 rows", -1, "does not fit"),
        ("bytes", "quantize_rows Operand 2 size", -2, "does not fit"),
        ("blocks", "Gemm block", 32, "does not fit"),
        ("blocks", "Gemm weight_format", 1, "does not fit"),
        ("blocks", "Gemm experts", 2, "does not fit"),
        ("byte_blocks", "QuantizeBlocks block", 8, "out of range"),
        ("winograd", "Winograd depth", 1, "does not fit"),
        ("winograd", "winograd_input Operand 2 width", -1, "does not fit"),
        ("crossed", "Crossed words", 1, "out of range"),
        ("crossed", "Crossed tap_rows", 1, "does not fit"),
        ("crossed", "Crossed stride_x", 1, "does not fit"),
        ("crossed", "crossed Operand 7 rows", -1, "does not fit"),
        ("crossed", "crossed Operand 8 channels", -1, "does not fit"),
        ("map", "Instruction op", 999, "op is unknown"),
        ("map", "Instruction a", 50, "reads the wrong slot"),
        ("map", "Instruction result", 1, "writes the wrong slot"),
        ("map", "Operand 1 size", -3, "reads the wrong slot"),
        ("pool", "Pool width", 1, "does not fit"),
        ("reduce", "Reduce overlap", 40, "out of range"),
        ("reduce", "Operand 0 size", -4, "does not fit"),
        ("normalize", "Normalize kind", 9, "out of range"),
        ("normalize", "Operand 1 channel", -4, "does not fit"),
        ("gather", "Gather limit", 1, "leaves its buffer"),
        ("scatter", "Scatter count", 1, "does not fit"),
        ("scatter", "Indexed limit", 1, "leaves its buffer"),
        ("resample", "Operand 1 rows", -1, "leaves its image"),
        ("attention", "Attention parts", 1, "does not fit"),
        ("attention", "Attention window", -1, "out of range"),
        ("attention", "Operand 3 rows", -1, "does not fit"),
    ],
)
def test_a_wrong_field_is_refused(graph, path, change, problem):
    program = program_of(graph)
    assert program.load().measure(())
    field = find(program, path)
    with pytest.raises(xg.Error, match=problem):
        program.changed(field, program.read(field) + change).load().measure(())


def test_ids_are_the_same_on_every_machine():
    assert _native.ISAS.split()[:5] == ["generic", "avx2", "avx512", "amx", "neon"]
    names = _native.DOTS.split()
    assert [names.index(name) for name in ("float32", "vnni", "amx_bfloat16")] == [0, 5, 14]
    for isa in machine.isas().values():
        assert _native.ISAS.split()[isa.number] == isa.name
        for dot in isa.dots:
            name = names[dot.number]
            assert name.endswith(dot.form) or dot.form == ("matrix" if "amx" in name else "plain")


def test_what_this_processor_lacks_is_refused_by_name():
    program, offered = program_of("gemm"), {dot.number for dot in machine.choose_isa().dots}
    for number, name in enumerate(_native.ISAS.split()):
        if name not in machine.isas():
            with pytest.raises(
                xg.Error, match=f"instruction set {name}, which this processor lacks"
            ):
                program.changed(find(program, "Target isa"), number).load()
    for number, name in enumerate(_native.DOTS.split()):
        if number not in offered:
            with pytest.raises(xg.Error, match=f"dot {name}, which this processor lacks"):
                program.changed(find(program, "Gemm dot"), number).load().measure(())


def test_a_session_takes_only_programs_for_the_same_arrays():
    programs = program_of("reduce").load(), program_of("pool").load()
    with pytest.raises(TypeError, match="one graph's programs"):
        _native.Caller()._offer(programs)


def test_a_slice_of_the_fuzzer():
    outcomes = collections.Counter(map(fuzz_programs.exercise, range(3000)))
    assert min(outcomes[name] for name in ("ran", "refused on loading", "refused at a size")) > 200
