"""From a function to a command: options in groups, warnings on standard error, one-line errors."""

import functools
import inspect
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
import typer
from tqdm import tqdm
from typer.core import TyperCommand

from fmgnn_fast.app.cli._common import fail
from fmgnn_fast.app.files.layout import FILES
from fmgnn_fast.app.processes import ranks

_INTERRUPTED = 130  # the status that a shell gives a process ended by Ctrl-C
# The parser keeps the last of a repeated option. For these, that would lose a file or a column.
_ONCE = (*FILES, "split", "id", "graph_column", "source", "relation", "target", "weight")


def add_command(app: typer.Typer, function: Callable[..., None]) -> None:
    """Adds a function as a command. A parameter that is a dataclass gives an option per field."""
    own = inspect.signature(function, eval_str=True).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if is_dataclass(p.annotation)}

    @functools.wraps(function)
    def command(**options: Any) -> None:
        with _user_errors(), _messages():
            for name, group in groups.items():
                options[name] = group(*(options.pop(field.name) for field in fields(group)))
            function(**options)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, one in own.items()
        for parameter in (
            inspect.signature(groups[name], eval_str=True).parameters.values()
            if name in groups
            else [one]
        )
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    summary = str(function.__doc__).partition("\n")[0]  # Typer would cut it to one line
    app.command(cls=_Command, short_help=summary)(command)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        uses = Counter(option.name for option in self.make_parser(ctx).parse_args([*args])[2])
        for name in (name for name in _ONCE if uses[name] > 1):
            fail(f"--{name} is given {uses[name]} times, and a run takes one")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Lists the options under their headings, as plain text that fits any terminal or pipe."""
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            heading = getattr(parameter, "rich_help_panel", None) or usual
            if record := parameter.get_help_record(ctx):
                groups.setdefault(heading, []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records)


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), sys.stderr)


@contextmanager
def _messages() -> Iterator[None]:
    """Prints the log on standard error. Under torchrun, only the first process reports."""
    log, handler = logging.getLogger("fmgnn_fast"), _AboveProgressBars()
    log.addHandler(handler)
    log.setLevel(logging.INFO if ranks.is_first() else logging.ERROR)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


@contextmanager
def _user_errors() -> Iterator[None]:
    """Ends a command with one line, for the errors that data, settings and the machine cause."""
    try:
        yield
    except (ValueError, FloatingPointError, OSError, torch.OutOfMemoryError) as error:
        fail(error)
    except MemoryError as error:
        fail(str(error) or "out of memory")
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):  # torch has no class for this on the CPU
            raise
        fail(f"out of memory: {str(error).partition('DefaultCPUAllocator: ')[2]}")
    except KeyboardInterrupt:
        typer.echo("Interrupted.", err=True)
        raise typer.Exit(_INTERRUPTED) from None
