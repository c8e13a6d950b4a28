"""Finds templates and their variants, expands them and compiles them."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from xgraph.errors import Error
from xgraph.formats.storage import user_path
from xgraph.shadergen import template, variants
from xgraph.shadergen.template import ShaderError

PathLike: TypeAlias = str | os.PathLike[str]

ENVIRONMENT = {
    "PRECISION": "highp",
    "FLOAT_IMAGE_FORMAT": "rgba16f",
    "INT_IMAGE_FORMAT": "rgba32i",
    "UINT_IMAGE_FORMAT": "rgba32ui",
}
_FORMATS = {
    "int32": "rgba32i",
    "uint32": "rgba32ui",
    "int8": "rgba8i",
    "uint8": "rgba8ui",
    "float32": "rgba32f",
}


class Shader(NamedTuple):
    """A variant: the path of its template, and the parameters to expand it with."""

    template: str
    parameters: dict[str, Any]


def find_compiler() -> str | None:
    """The path of glslang or glslc, if one is on PATH."""
    return next(filter(None, map(shutil.which, ("glslang", "glslc", "glslangValidator"))), None)


class Generator:
    """The shaders described by the `*.glsl*` and `*.yaml` files under some folders."""

    def __init__(
        self,
        folders: PathLike | Sequence[PathLike],
        environment: Mapping[str, Any] | None = None,
        *,
        dialect: Literal["pytorch", "executorch"] = "pytorch",
    ) -> None:
        if dialect not in ("pytorch", "executorch"):
            raise Error(f"dialect must be 'pytorch' or 'executorch', not {dialect!r}")
        single = isinstance(folders, str | os.PathLike)
        self.folders = [user_path(folder) for folder in ([folders] if single else folders)]  # type: ignore[arg-type, union-attr]
        for folder in self.folders:
            if not folder.is_dir():
                raise ShaderError(folder, None, "this is not a folder")
        self._environment = {**ENVIRONMENT, **(environment or {})}
        self._executorch = dialect == "executorch"
        templates = {path.name.partition(".")[0]: path for path in self._files("*.glsl*")}
        listed = self._variant_lists(templates)
        #: Each variant by name. No compiler is needed for this.
        self.output_shader_map: dict[str, Shader] = {}
        for name, path in templates.items():
            for given in listed.get(name, [{}]):
                shader = Shader(str(path), self._completed(given))
                self.output_shader_map[given.get("NAME", name)] = shader

    def source(self, name: str) -> str:
        """A variant's GLSL."""
        return template.join(self._lines(name))

    def spirv(
        self,
        name: str,
        compiler: PathLike | None = None,
        *,
        target: str = "vulkan1.0",
        flags: Sequence[str] = (),
    ) -> bytes:
        """A variant compiled as a compute shader. Warnings are errors."""
        compiler = compiler or find_compiler()
        if compiler is None:
            raise Error("no shader compiler: put glslang or glslc on PATH, or pass compiler=")
        lines = self._lines(name)
        if Path(compiler).stem == "glslc":
            options = ["-fshader-stage=compute", f"--target-env={target}", "-Werror"]
        else:
            options = ["-S", "comp", "--target-env", target, "--quiet"]
            options.append("-P#extension GL_GOOGLE_include_directive : enable")
        options += [f"-I{folder}" for folder in self.folders]
        with tempfile.TemporaryDirectory() as scratch:
            source, binary = Path(scratch, "shader.glsl"), Path(scratch, "shader.spv")
            source.write_text(template.join(lines), encoding="utf-8")
            program = os.path.expanduser(compiler)
            command = [program, *options, *flags, str(source), "-o", str(binary)]
            try:
                done = subprocess.run(command, capture_output=True, text=True, check=False)
            except OSError as error:
                raise Error(f"cannot run the shader compiler: {error}") from None
            log = (done.stdout + done.stderr).strip()
            if not done.returncode and "WARNING:" not in log:
                return binary.read_bytes()
        path = self.output_shader_map[name].template
        place = re.compile(re.escape(str(source)) + r":(\d+)")

        def origin(match: re.Match[str]) -> int:
            return lines[min(int(match[1]), len(lines)) - 1][0] if lines else 1

        first = place.search(log)
        log = place.sub(lambda match: f"{path}:{origin(match)}", log).replace(str(source), "")
        raise ShaderError(path, origin(first) if first else None, f"variant {name}: {log.strip()}")

    def generate(
        self, folder: PathLike, compiler: PathLike | None = None, **options: Any
    ) -> list[Path]:
        """Writes NAME.glsl for each variant and, given a compiler, NAME.spv. Returns the paths."""
        folder, names = user_path(folder), list(self.output_shader_map)
        files = {f"{name}.glsl": self.source(name).encode() for name in names}
        if compiler is not None:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                binaries = pool.map(lambda name: self.spirv(name, compiler, **options), names)
                files.update(zip([f"{name}.spv" for name in names], binaries, strict=True))
        templates = {Path(shader.template).resolve() for shader in self.output_shader_map.values()}
        for path in templates.intersection(Path(folder, name).resolve() for name in files):
            raise ShaderError(path, None, "the output would overwrite this template")
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, contents in files.items():
            Path(folder, name).write_bytes(contents)
        return [Path(folder, name) for name in files]

    def _files(self, pattern: str) -> list[Path]:
        found = (path for folder in self.folders for path in sorted(folder.rglob(pattern)))
        return list(dict.fromkeys(path for path in found if path.is_file() and path.name[0] != "."))

    def _variant_lists(self, templates: Mapping[str, Path]) -> dict[str, list[dict[str, Any]]]:
        listed: dict[str, list[dict[str, Any]]] = {}
        for document in filter(None, map(variants.read, self._files("*.yaml"))):
            for name in document:
                if name in listed:
                    raise document.error(f"template {name} is defined twice", name)
                if name not in templates:
                    raise document.error(f"template {name} has no source file", name)
                entry = document.need(name, variants.Table)
                listed[name] = list(variants.variants(entry, self._executorch))
        return listed

    def _completed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        parameters = {**self._environment, **given}
        if not self._executorch:
            dtype = str(parameters.get("DTYPE"))
            kind = dtype.upper() if dtype in ("int", "uint") else "FLOAT"
            parameters["FORMAT"] = _FORMATS.get(dtype, self._environment[f"{kind}_IMAGE_FORMAT"])
        return parameters

    def _lines(self, name: str) -> list[tuple[int, str]]:
        if name not in self.output_shader_map:
            raise Error(f"there is no shader variant called {name!r}")
        path, parameters = self.output_shader_map[name]
        try:
            text = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ShaderError(path, None, str(error)) from None
        return template.numbered_lines(text, parameters, path, self._executorch)
