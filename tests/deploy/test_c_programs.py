"""Builds C programs against the installed library, and runs them."""

import platform
import re
import subprocess
from pathlib import Path

import fuzz_program_files
import numpy as np
import pytest
from c_library import build, needs_cc
from click.testing import CliRunner

import xgraph as xg
from xgraph.cli import main

ROOT = Path(__file__).parents[2]
pytestmark = needs_cc


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_manuals_programs_print_what_it_says(tmp_path, monkeypatch):
    page = (ROOT / "docs/c-library.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    programs = re.findall(r"```c\n(.*?)```\s+```text\n(.*?)```", page, re.DOTALL)
    assert len(programs) == page.count("```c\n") >= 4
    for source, printed in programs:
        Path("main.c").write_text(source, "utf-8")
        assert output_of(build("main.c", tmp_path / "main", "-std=c99")).strip() == printed.strip()


def test_the_example_classifies_an_image(tmp_path):
    rng, b = np.random.default_rng(0), xg.Builder()
    x = b.input("pixels", ("batch", 24, 32, 3), np.uint8).astype(np.float32) / 255
    x = x.conv2d(rng.standard_normal((16, 3, 3, 3), np.float32)).relu().global_avg_pool2d()
    logits = x.fully_connected(rng.standard_normal((10, 16), np.float32) / 4)
    graph = b.output("probs", logits.softmax()).build()
    model, program, image = (tmp_path / name for name in ("net.xg", "net.xgp", "image.ppm"))
    graph.save(model)
    result = CliRunner().invoke(main, ["compile", str(model), str(program), "--dim", "batch=1..2"])
    assert result.exit_code == 0, result.output
    pixels = rng.integers(0, 256, (1, 24, 32, 3), np.uint8)
    image.write_bytes(b"P6\n32 24\n255\n" + pixels.tobytes())

    classify = build(ROOT / "examples/classify_image.c", tmp_path / "classify")
    printed = re.findall(r"class (\d+): ([\d.]+)%", output_of(classify, program, image))
    (probs,) = xg.Session(graph, device="reference")(pixels)
    best = np.argsort(-probs)[:3]
    assert [int(number) for number, _ in printed] == best.tolist()
    assert [float(share) for _, share in printed] == pytest.approx(100 * probs[best], abs=0.06)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="replaces glibc's allocator")
def test_any_allocation_may_fail(tmp_path):
    starve = build(Path(__file__).with_name("starve.c"), tmp_path / "starve")
    for record in fuzz_program_files.states, fuzz_program_files.flow:
        (program := tmp_path / "program.xgp").write_bytes(fuzz_program_files.original(record)[0])
        assert int(output_of(starve, program)) > 30
