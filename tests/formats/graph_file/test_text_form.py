"""The text form: exact, stable under edits, and tolerant of editors."""

import difflib
import re

import ml_dtypes
import numpy as np
import pytest
from specimens import ramp, specimen

import xgraph as xg

TYPED = """\
xgraph 2
x: float32[batch, 2] = input('x', id=0)
c0: float32[2, 2] = constant([1.0, -0.0, 0.1, 4.0])
x0: float32[batch, 2] = fully_connected(x, c0)
x0: float32[batch, 2] = clamp(x0, min=0.0, max=inf)
output('y', x0, id=1)
end
"""


def typed_graph():
    b = xg.Builder()
    return b.output("y", b.input("x", ("batch", 2)).fully_connected([[1, -0.0], [0.1, 4]]).relu())


def test_the_text_of_a_small_graph():
    assert typed_graph().build().to_text() == TYPED


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: "\ufeff# caf\u00e9\n\n" + text.replace("\n", "  # it's fine\n\n\t"),
        lambda text: text.replace(" ", " \t ").replace("(", " ( "),
        lambda text: text.replace(", ", ",").replace(" = ", "=").replace(": ", ":"),
        lambda text: text.rstrip(),
        lambda text: text.replace("'", '"').replace("x0", "gr\u00f6\u00dfe"),
        lambda text: re.sub(r", id=\d", "", text.replace("x0: float32[batch, 2]", "x0")),
        lambda text: text.replace("[1.0, -0.0, 0.1, 4.0]", "[[1, -0.], [1e-1, +4],]"),
        lambda text: text.replace("min=0.0, max=inf", "max=inf, min=0"),
    ],
)
def test_text_as_people_type_and_save_it(edit, tmp_path):
    (tmp_path / "net.txt").write_bytes(edit(TYPED).encode())
    assert xg.load(tmp_path / "net.txt") == xg.load(edit(TYPED)) == typed_graph().build()


@pytest.mark.parametrize(
    "name",
    ["\u56fe\u50cf", "a b", 'it\'s "#"', "a\nb\u2028", "\x1b[31m", "x0", "c0", "in0", "if", "inf"],
)
def test_any_name_survives(name):
    b = xg.Builder()
    x = b.input(name, (name,)) * 2 + b.input("?", (1,))
    graph = b.output(name, x.concatenate(x)).build()
    assert xg.load(graph.to_text()).to_bytes() == graph.to_bytes()
    assert all(line.isprintable() for line in graph.to_text().split("\n"))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [32, 1024])
def test_every_bit_of_a_float_survives(dtype, size):
    word, b = np.dtype(f"u{np.dtype(dtype).itemsize}"), xg.Builder()
    bits = np.random.default_rng(0).integers(0, 256**word.itemsize, 4096, word)
    # The shortest decimal of this float32 gives its neighbour when it is read through float64.
    bits[0] = 0x15AE43FD % 256**word.itemsize
    for index, part in enumerate(bits.reshape(-1, size)):
        b.output(str(index), part.view(dtype))
    loaded = xg.load(b.build().to_text())
    assert b"".join(port.value.data.tobytes() for port in loaded.outputs) == bits.tobytes()


def test_the_brief_form_shows_digests_and_does_not_load():
    def brief(weights):
        return xg.Builder().output("y", weights).build().to_text(brief=True)

    weights = ramp((100, 100))
    assert len(brief(weights)) < 120
    assert brief(weights) == brief(weights.copy()) != brief(weights.T)
    with pytest.raises(xg.Error, match=r"line 2, column 34: the brief form"):
        xg.load(brief(weights))


def residual_network(edit=lambda x: x, bias=1):
    b = xg.Builder()
    x = b.input("x", (1, 4))
    for block in range(20):
        inner = x.fully_connected(ramp((4, 4))).relu()
        inner = edit(inner) + bias if block == 7 else inner + 1
        x = (inner + x).relu()
    return b.output("y", x).build().to_text().splitlines()


@pytest.mark.parametrize(
    ("options", "signs"),
    [
        ({"edit": lambda x: x.relu()}, "+"),
        ({"edit": lambda x: x * 3}, "++"),
        ({"edit": lambda x: x.tanh() * x}, "++"),
        ({"bias": 2}, "-+"),
    ],
)
def test_an_edit_changes_only_its_own_lines(options, signs):
    lines = difflib.ndiff(residual_network(), residual_network(**options))
    assert "".join(line[0] for line in lines if line[0] in "+-") == signs


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("xgraph 2", "xgraph 3", "line 1, column 1: .*'xgraph 3'"),
        ("end", "end\noutput('z', x0)", "line 8, column 1: only comments may follow"),
        ("(x, c0)", "(x, c0", "line 4, column 40: .*never closed"),
        ("(x, c0)", "(x, c1)", "line 4, column 44: no earlier line sets 'c1'"),
        ("(x, c0)", "(x, 2)", "line 4, column 44: expected a variable"),
        ("x0: float32[batch, 2] = full", "  \u00e9\u00e9 = dull", "line 4, column 8: unknown op"),
        ("float32[2, 2]", "float64[2, 2]", "line 3, column 5: expected one of the dtypes"),
        ("float32[2, 2]", "int8[2, 2]", "line 3, column 39: this number does not fit int8"),
        ("float32[2, 2]", "float32[2, 3]", "line 3, column 30: expected 6 items here, not 4"),
        ("float32[2, 2]", "float32[99999999999, 9999]", "line 3, .* above the limit"),
        ("0.1", "1e39", "line 3, column 42: this number does not fit float32"),
        ("0.1", "nan(0x1)", "line 3, column 42: these are not the bits of a NaN"),
        ("0.1", "__import__('os')", "line 3, column 42: expected a number"),
        ("0.1", "[" * 1000, "line 3, column"),
        ("0.1", "1" + "+1" * 20_000, "line 3, column"),
        ("0.1", "\0", "line 3, column"),
        ("max=inf", "max=inf, min=1", "line 5, column 53: .*only once"),
        ("max=inf", "mix=inf", r"line 5, column 44: .*\['min', 'max'\]"),
        ("max=inf", "max=-1", "line 5, column 25: .*must not exceed"),
        ("2] = clamp", "3] = clamp", "line 5, column 25: clamp gives"),
        ("output(", "print(", "line 6, column 1: expected"),
        ("output(", "# output(", "needs an output"),
    ],
    ids=lambda text: text[:20],
)
def test_an_error_gives_line_and_column(old, new, message):
    with pytest.raises(xg.Error, match=message):
        xg.load(TYPED.replace(old, new))


def test_a_text_that_is_cut_short_anywhere_is_refused():
    whole = TYPED.replace("end", "output('z', x)\nend").rstrip().encode()
    assert len(xg.load(whole).outputs) == 2
    for length in range(len(whole)):
        with pytest.raises(xg.Error):
            xg.load(whole[:length])
    with pytest.raises(xg.Error, match="truncated: its last line must be 'end'"):
        xg.load(TYPED.replace("end", "# end"))


def test_another_encoding_is_refused():
    with pytest.raises(xg.Error, match="line 6, column 9: the text is not UTF-8"):
        xg.load(TYPED.replace("'y'", "'\u00e9'").encode("latin-1"))


def test_a_file_saved_as_text_is_the_text(tmp_path):
    specimen("int4_per_block").save(tmp_path / "net.xgt", "text")
    assert (tmp_path / "net.xgt").read_text("utf-8") == specimen("int4_per_block").to_text()
