"""The `xgraph` command."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import click

import xgraph
from xgraph import system
from xgraph.cli import compiling, files, running
from xgraph.errors import Error
from xgraph.tools.display import printable

_INTERRUPTED = 130


@contextlib.contextmanager
def _one_line_errors(context: click.Context) -> Iterator[None]:
    try:
        yield
        return
    except KeyboardInterrupt:
        context.exit(_INTERRUPTED)
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        path = (error.ctx or context).command_path
        cause, status = f"{error.format_message()} (see {path} --help)", error.exit_code
    except (Error, MemoryError) as error:
        cause = str(error) or "out of memory"
        # These answer with 1 when they find a difference, as diff(1) does.
        status = 2 if context.invoked_subcommand in ("diff", "compare") else 1
    click.echo(f"xgraph: error: {printable(' '.join(cause.split()))}", err=True)
    context.exit(status)


class _Commands(click.Group):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        with _one_line_errors(context):
            return super().parse_args(context, args)

    def invoke(self, context: click.Context) -> Any:
        with _one_line_errors(context):
            return super().invoke(context)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(xgraph.__version__, prog_name="xgraph")
def main() -> None:
    """Run, time and convert graphs: .xg, its text form, ONNX, TFLite and ExecuTorch."""
    system.use_utf8_output()


for _command in *running.COMMANDS, *files.COMMANDS, compiling.compile:
    main.add_command(_command)
