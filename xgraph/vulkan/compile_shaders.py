"""`python -m xgraph.vulkan.compile_shaders [--check]` compiles glsl/ into spirv/ with glslang."""

from __future__ import annotations

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xgraph.errors import Error
from xgraph.shadergen import Generator

_HERE = Path(__file__).parent


def compiled() -> dict[Path, bytes]:
    generator = Generator(_HERE / "glsl", dialect="executorch")

    def build(name: str) -> tuple[Path, bytes]:
        target = "vulkan" + generator.output_shader_map[name].parameters.get("VULKAN", "1.2")
        # Hooks call library functions that nothing calls yet.
        binary = generator.spirv(name, "glslang", target=target, flags=["--keep-uncalled"])
        return _HERE / "spirv" / f"{name}.spv", binary

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(build, generator.output_shader_map))


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if spirv/ is out of date")
    check = parser.parse_args().check
    try:
        wanted = compiled()
    except Error as error:
        return str(error)
    present = {path: path.read_bytes() for path in (_HERE / "spirv").glob("*.spv")}
    stale = sorted(path for path in wanted | present if wanted.get(path) != present.get(path))
    if check and stale:
        return f"out of date: {', '.join(path.name for path in stale)}"
    for path in stale:
        if path in wanted:
            path.write_bytes(wanted[path])
        else:
            path.unlink()
    return None


if __name__ == "__main__":
    sys.exit(main())
