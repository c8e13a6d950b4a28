"""The shader generator, by the rules of PyTorch's."""

import textwrap

import pytest

import xgraph as xg
from xgraph.shadergen import Generator, ShaderError, expand, find_compiler

needs_compiler = pytest.mark.skipif(not find_compiler(), reason="no glslang or glslc on PATH")

TEMPLATE = """\
#version 450
$def scaled(x):
$   return x * FACTOR

$if INPLACE:
  layout(set = 0, binding = 0, ${FORMAT}) uniform ${PRECISION} image3D image;
$else:
  // ${DTYPE}
void main() {
  $for i in range(2):
    $if i:
      int v${i} = ${scaled(i)};
}
"""
VARIANTS = """\
shader:
  parameter_names_with_default_values:
    DTYPE: float
    INPLACE: false
    FACTOR: 2
    TILE: !!python/tuple [3, 5]
  generate_variant_forall:
    INPLACE:
      - VALUE: false
        SUFFIX: ""
      - VALUE: true
        SUFFIX: inplace
    DTYPE:
      - VALUE: int8
      - VALUE: float
  shader_variants:
    - NAME: s
    - NAME: t
      FACTOR: 7
      generate_variant_forall:
        DTYPE:
          - VALUE: float
          - VALUE: int
    - NAME: u
      DTYPE: uint
"""


@pytest.fixture
def folder(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        return tmp_path

    return write


def test_variants_multiply_out(folder):
    root = folder({"deep/shader.glslt": TEMPLATE, "any.yaml": VARIANTS, "lone.glsl,": "x"})
    generator = Generator(root, {"PRECISION": "mediump", "FACTOR": 0})
    shaders = generator.output_shader_map
    names = "s_int8 s_float s_inplace_int8 s_inplace_float t_float t_int u u_inplace lone"
    assert list(shaders) == names.split()
    path, parameters = shaders["t_int"]
    assert path == str(root / "deep" / "shader.glslt")
    assert parameters == {
        "NAME": "t_int",
        "DTYPE": "int",
        "INPLACE": False,
        "FACTOR": 7,
        "TILE": (3, 5),
        "FORMAT": "rgba32i",
        "PRECISION": "mediump",
        "FLOAT_IMAGE_FORMAT": "rgba16f",
        "INT_IMAGE_FORMAT": "rgba32i",
        "UINT_IMAGE_FORMAT": "rgba32ui",
    }
    formats = [shaders[name].parameters["FORMAT"] for name in ("s_int8", "s_float", "u")]
    assert formats == ["rgba8i", "rgba16f", "rgba32ui"]
    assert generator.source("t_int") == "#version 450\n\n// int\nvoid main() {\n  int v1 = 7;\n}\n"
    assert "rgba8i) uniform mediump image3D" in generator.source("s_inplace_int8")
    written = generator.generate(root / "out")
    assert sorted(path.name for path in written) == sorted(f"{name}.glsl" for name in shaders)


def test_files_from_windows_give_the_same_shaders(folder):
    clean = Generator(folder({"shader.glsl": TEMPLATE, "a.yaml": VARIANTS})).source("s_float")
    files = {"shader.glsl": TEMPLATE, "a.yaml": VARIANTS}
    root = folder({name: "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()})
    assert Generator(root).source("s_float") == clean


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("a \"$b\" '${x}' %s {}", "a \"$b\" '1' %s {}\n"),
        ("a // NOLINT\nb", "b\n"),
        ("$if 0:\n  a\n\nb", "\nb\n"),
        ("$if 0:\n\n  a\nb", "b\n"),
        ("$if x:\n  a\n    b\n$elif 1:\n  c", "a\n  b\n"),
        ("$y = $x + 1\n  ${y}, ${x, y}", "  2, (1, 2)\n"),
        ("${[x for _ in range(2)]}", "[1, 1]\n"),
        ("a\\tb \\\\\né\\d", "a\tb \\\né\\d\n"),
    ],
)
def test_template_rules(template, expected):
    assert expand(template, {"x": 1}) == expected


@pytest.mark.parametrize(
    ("template", "line", "cause"),
    [
        ("\n\na ${missing}", 3, "NameError"),
        ("$if 1:\nb", 2, "must be indented"),
        ("$if 1:\n  a\n\n$else:\n  b", 4, "empty line"),
        ("a\nb \\", 2, "backslash"),
        ("a\n${b", 2, "never closed"),
        ("a\n$if 1 +:\n  b", 2, "syntax"),
        ("$def f():\n$  return 1 / 0\n${f()}", 2, "ZeroDivisionError"),
    ],
)
def test_template_errors_name_the_line(template, line, cause):
    with pytest.raises(ShaderError, match=f"^t.glsl:{line}: .*{cause}"):
        expand(template, {}, "t.glsl")


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("    FACTOR: 2", "    DTYPE: 2", 5, "DTYPE is repeated"),
        ("      FACTOR: 7", "      FACTR: 7", 19, "FACTR, which has no default"),
        ("shader:", "shadr:", 1, "no source"),
        ("        SUFFIX: inplace\n", "", 11, "needs a SUFFIX"),
        ("- NAME: s", "- FACTOR: 1", 17, "NAME must be a string"),
        ("[3, 5]", "[3, 5", 7, "expected"),
        ("!!python/tuple", "!!python/object/apply:os.getcwd", 6, "constructor"),
    ],
)
def test_variant_errors_name_the_line(folder, old, new, line, cause):
    root = folder({"shader.glsl": TEMPLATE, "a.yaml": VARIANTS.replace(old, new)})
    with pytest.raises(ShaderError, match=f"a.yaml:{line}: .*{cause}"):
        Generator(root)


def test_a_template_is_defined_once(folder):
    with pytest.raises(ShaderError, match="defined twice"):
        Generator(folder({"shader.glsl": TEMPLATE, "a.yaml": VARIANTS, "b.yaml": VARIANTS}))


def test_output_never_replaces_a_template(folder):
    root = folder({"a.glsl": "${1}"})
    with pytest.raises(ShaderError, match="overwrite"):
        Generator(root).generate(root)
    assert (root / "a.glsl").read_text() == "${1}"


def test_the_executorch_dialect(folder):
    variants = """
        a:
          parameter_names_with_default_values: {}
          generate_variant_forall:
            RANK: [{RANGE: [1, 2], SUFFIX: rank}]
            combination1:
              parameter_names: [IN, OUT]
              combos: [{parameter_values: [half, float]}, {parameter_values: [1, 2], suffix: x}]
          shader_variants: [{NAME: a}, {NAME: b, RANK: 9}]
    """
    root = folder(
        {"a.glsl": "${VARIANT_NAME} ${RANK} ${OUT} \\", "a.yaml": textwrap.dedent(variants)}
    )
    generator = Generator(root, dialect="executorch")
    names = "a_rank_1_half_float a_rank_1_x a_rank_2_half_float a_rank_2_x b_half_float b_x"
    assert list(generator.output_shader_map) == names.split()
    assert generator.source("b_half_float") == "b 9 float \\\n"


def test_no_compiler(folder, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(xg.Error, match="no shader compiler"):
        Generator(folder({"a.glsl": ""})).spirv("a")


@needs_compiler
def test_compiling(folder):
    source = "#version 450\n$for i in range(3):\n  int v${i};\n"
    source += '#include "b.h"\nvoid main() { ${BODY}; }\n'
    root = folder({"a.glsl": source, "b.h": "void helper() {}\n"})
    assert Generator(root, {"BODY": "helper()"}).spirv("a")[:8] == b"\x03\x02\x23\x07\0\0\1\0"
    with pytest.raises(ShaderError, match=r"(?s)a.glsl:5: variant a: .*nothing"):
        Generator(root, {"BODY": "nothing()"}).spirv("a")
