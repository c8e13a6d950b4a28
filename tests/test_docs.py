"""Runs the Python blocks of each page, in order, as one program in an empty folder."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```python\b.*\n((?:.*\n)*?) *```", re.MULTILINE)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)")


def program_of(text):
    """The page with all but its Python blanked, so that a traceback has the page's line numbers."""
    program = ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n"))
        program += textwrap.dedent(block[1])
    return program


def test_a_program_keeps_the_line_numbers_of_its_page():
    page = "# Title\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  b = a\n  ```\n"
    assert program_of(page) == "\n\na = 1\n\n\n\n\n\n\nb = a\n"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if program_of(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_snippets_run(page, tmp_path):
    if "import torch" in program_of(page.read_text("utf-8")):
        # PyTorch finds its back ends among the installed packages.
        needed = ("torch", "xgraph-sdk")
        if not all(any(importlib.metadata.distributions(name=name)) for name in needed):
            pytest.skip("needs PyTorch, and xgraph installed")
    if page.name == "shader-generator.md" and not any(map(shutil.which, ("glslang", "glslc"))):
        pytest.skip("needs a shader compiler")
    script, folder = tmp_path / f"page_{page.stem}.py", tmp_path / "empty"
    script.write_text(program_of(page.read_text("utf-8")), "utf-8")
    folder.mkdir()
    result = subprocess.run(
        [sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr.replace(str(script), str(page))


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in LINK.findall(prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
