"""Options that several commands take."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from xgraph.formats.storage import user_path
from xgraph.runtime.backend import Precision

Command = TypeVar("Command", bound=Callable[..., Any])


class File(click.Path):
    """It is not checked here: whatever opens it says what is wrong."""

    def __init__(self) -> None:
        super().__init__(readable=False)

    def convert(self, value: Any, param: Any, ctx: Any) -> Path:
        return user_path(value)


FILE = File()


class Destination(File):
    """A file to write. Its suffix is checked, or `--save a.xg b.xg` would destroy a model."""

    def __init__(self, *suffixes: str) -> None:
        super().__init__()
        self.suffixes = suffixes

    def convert(self, value: Any, param: Any, ctx: Any) -> Path:
        if Path(value).suffix.lower() not in self.suffixes:
            self.fail(f"{value!r} must end in {' or '.join(self.suffixes)}", param, ctx)
        return super().convert(value, param, ctx)


def _listed(kind: Any) -> Callable[..., list[Any] | None]:
    """Reads "a,b", or the option given twice, as [a, b]."""

    def convert(context: click.Context, option: click.Parameter, given: Any) -> list[Any] | None:
        items = [item.strip() for text in given for item in text.split(",")]
        return [kind.convert(item, option, context) for item in items] or None

    return convert


def list_option(flag: str, kind: Any, text: str) -> Callable[[Command], Command]:
    metavar = flag[2:].upper() + ",..."
    return click.option(flag, help=text, metavar=metavar, multiple=True, callback=_listed(kind))


tune_seconds_option = click.option(
    "--tune-seconds",
    type=float,
    metavar="SECONDS",
    help="The most time that --tune may take for a model; 60 by default.",
)


def tuning_budget(tune: bool, seconds: float | None) -> bool | float:
    """The `tune=` that --tune and --tune-seconds ask for."""
    if seconds is not None and not tune:
        raise click.UsageError("--tune-seconds needs --tune")
    return tune if seconds is None else seconds


def session_options(sweep: bool = False) -> Callable[[Command], Command]:
    """Those that are not given are None. In a sweep, the others are lists."""
    declared = [
        ("--device", click.STRING, "cpu (the default), vulkan, vulkan:1 or reference."),
        ("--threads", click.IntRange(1), "CPU threads; by default, one a core."),
        ("--isa", click.STRING, "The highest instruction set to use, such as avx2."),
        ("--precision", click.Choice(get_args(Precision)), "float32, bfloat16 or float16."),
    ]

    def decorate(command: Command) -> Command:
        for flag, kind, text in reversed(declared):
            single = click.option(flag, help=text, metavar=flag[2:].upper(), type=kind)
            command = (list_option(flag, kind, text) if sweep else single)(command)
        return command

    return decorate


def chosen(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def sizes_option(
    text: str, sweep: bool = False, ranges: bool = False
) -> Callable[[Command], Command]:
    """In a sweep, each is a list. There and with `ranges`, LOW..HIGH gives a slice."""

    def sizes(context: click.Context, option: click.Parameter, given: Any) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for setting in given:
            name, _, numbers = setting.rpartition("=")
            if not name or name in result:
                raise click.BadParameter(f"give each one once, as in batch=8, not {setting!r}")
            size = click.IntRange(0)
            if (sweep or ranges) and ".." in numbers:
                ends = (size.convert(end, option, context) for end in numbers.split("..", 1))
                result[name] = slice(*ends)
            elif sweep:
                result[name] = _listed(size)(context, option, [numbers])
            else:
                result[name] = size.convert(numbers, option, context)
        return result

    metavar = "NAME=SIZE" + ",..." * sweep + "[..SIZE]" * ranges
    return click.option(
        "-d", "--dim", "sizes", multiple=True, callback=sizes, metavar=metavar, help=text
    )


def input_options(sweep: bool = False) -> Callable[[Command], Command]:
    """Adds `sources` and `sizes`."""
    sources = click.option(
        "-i",
        "--input",
        "sources",
        multiple=True,
        metavar="[NAME=]FILE",
        help="An .npy file for one input, or an .npz file for several. The default is random.",
    )
    sizes: Any = sizes_option("A dynamic dimension of the random inputs; 1 by default.", sweep)
    return lambda command: sources(sizes(command))


model_argument = click.argument("model", type=FILE)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
