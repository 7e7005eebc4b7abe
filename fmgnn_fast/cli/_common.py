"""Options, errors and tables that the commands share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import torch
import typer
from typer.core import TyperCommand

from fmgnn_fast import backend_for
from fmgnn_fast.diagnostics.measure import select_device

DATASETS = "Cora, CiteSeer, PubMed, Photo, Physics, Airport, Disease or generated"
ROOT_HELP = "This folder holds the data sets. A missing one is downloaded into it."
DEFAULT_ROOT = Path("data")
Root = Annotated[Path, typer.Option(help=ROOT_HELP)]
Device = Annotated[
    str, typer.Option(help="Run on cpu, cuda or cuda:N. With auto, a GPU is used if there is one.")
]

_INTERRUPTED = 130  # the status that a shell gives a process ended by Ctrl-C


class GroupedHelp(TyperCommand):
    """Lists the options under their headings, as plain text that fits any terminal or pipe."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            heading = getattr(parameter, "rich_help_panel", None) or usual
            if record := parameter.get_help_record(ctx):
                groups.setdefault(heading, []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def fail(message: object) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(1)


@contextmanager
def user_errors() -> Iterator[None]:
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


find_device = select_device


def find_backend(device: torch.device) -> str:
    try:
        return backend_for(torch.empty(0, device=device))
    except RuntimeError as error:  # a back end that is named, and cannot run here
        fail(error)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is set to the left, and the others to the right."""
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for first, *rest in table:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        typer.echo("  ".join([first.ljust(widths[0]), *cells]).rstrip())
