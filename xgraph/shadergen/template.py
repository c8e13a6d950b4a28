"""The template language: Python turned inside out."""

from __future__ import annotations

import codecs
import re
import traceback
from collections.abc import Mapping
from typing import Any

from xgraph.errors import Error

_SUBSTITUTION = re.compile(r"\$\{([^}]*)\}")
_ESCAPE = re.compile(r"""\\(?:[\\'"abfnrtv]|[0-7]{1,3}|x\w{2}|u\w{4}|U\w{8}|N\{[ -z]+\})""", re.A)
_EMIT = "__emit__"


class ShaderError(Error):
    """A template, a variant list or a shader is wrong. The message starts with file and line."""

    def __init__(self, path: object, line: int | None, cause: str) -> None:
        super().__init__(path, line, cause)
        self.path, self.line, self.cause = str(path), line, cause

    def __str__(self) -> str:
        return f"{self.path}{f':{self.line}' if self.line else ''}: {self.cause}"


def expand(
    text: str,
    parameters: Mapping[str, Any],
    name: str = "<template>",
    *,
    continuations: bool = False,
) -> str:
    """Runs a template, which is trusted code. `continuations` keeps trailing backslashes."""
    return join(numbered_lines(text, parameters, name, continuations))


def join(lines: list[tuple[int, str]]) -> str:
    return "".join(f"{line}\n" for _, line in lines)


def numbered_lines(
    text: str, parameters: Mapping[str, Any], name: str, continuations: bool
) -> list[tuple[int, str]]:
    """Each line of output, after the number of the template line that wrote it."""
    output: list[tuple[int, str]] = []

    def emit(number: int, *parts: object) -> None:
        output.extend((number, line) for line in "".join(map(str, parts)).split("\n"))

    program = _translate(text, name, continuations)
    try:
        exec(compile(program, name, "exec"), {**parameters, _EMIT: emit})
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == name]
        if isinstance(error, SyntaxError) and not frames:
            raise ShaderError(name, error.lineno, error.msg) from None
        line = frames[-1].lineno if frames else None
        raise ShaderError(name, line, f"{type(error).__name__}: {error}") from error
    return output


def _translate(text: str, name: str, continuations: bool) -> str:
    """A Python program with one line for each line of the template, so that numbers agree."""
    lines = text.splitlines()
    program = [""] * len(lines)
    margins = [("", "")]  # For each open block: its indentation in the template and in Python.
    opener: str | None = None
    empty: list[int] = []

    def flush_empty() -> None:
        for number in empty:
            program[number - 1] = f"{margins[-1][1]}{_EMIT}({number})"
        empty.clear()

    for number, line in enumerate(lines, 1):
        if not line:
            empty.append(number)
        if not line or "LINT" in line:
            continue
        content = line.strip()
        indent = line[: len(line) - len(line.lstrip())]
        is_statement = content.startswith("$") and not content.startswith("${")
        if opener is not None:
            if not indent.startswith(opener) or (indent == opener and not is_statement):
                raise ShaderError(name, number, "the body of a block must be indented")
            margins.append((indent, margins[-1][1] + indent[len(opener) :]))
        while not indent.startswith(margins[-1][0]):
            margins.pop()
        if empty and re.match(r"\$\s*(elif|else)\b", content):
            raise ShaderError(name, number, "an empty line cannot precede $elif or $else")
        flush_empty()
        margin = margins[-1][1]
        if is_statement:
            program[number - 1] = margin + content.replace("$", "")
        else:
            try:
                parts = _parts(line[len(margin) :], continuations)
            except ValueError as error:
                raise ShaderError(name, number, str(error)) from None
            program[number - 1] = f"{margin}{_EMIT}({number}, {parts})"
        opener = indent if is_statement and content.endswith(":") else None
    flush_empty()
    return "\n".join(program)


def _parts(line: str, continuations: bool) -> str:
    """The Python expressions whose values make up a line of text."""
    if (len(line) - len(line.rstrip("\\"))) % 2 and not continuations:
        raise ValueError("a line cannot end in a backslash; write two to get one")
    pieces = _SUBSTITUTION.split(line)
    if "${" in pieces[-1]:
        raise ValueError("${ is never closed")
    if not all(expression.strip() for expression in pieces[1::2]):
        raise ValueError("${} holds no expression")
    return ", ".join(
        f"({piece})"
        if position % 2
        else repr(_ESCAPE.sub(lambda match: codecs.decode(match[0], "unicode_escape"), piece))
        for position, piece in enumerate(pieces)
    )
