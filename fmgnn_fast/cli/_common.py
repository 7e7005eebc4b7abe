"""Options, errors and tables that the commands share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import torch
import typer

from fmgnn_fast import backend_for
from fmgnn_fast.diagnostics.measure import select_device

Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N; auto takes a GPU if there is one.")]
Root = Annotated[Path, typer.Option(help="The folder of the data sets. A missing one is fetched.")]
DEFAULT_ROOT = Path("data")


def fail(message: object) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(1)


@contextmanager
def user_errors() -> Iterator[None]:
    """Ends the command with one line, for the errors that data and settings can cause."""
    from fmgnn_fast.data.datasets import DataError

    try:
        yield
    except (
        DataError,
        ValueError,
        FloatingPointError,
        OSError,
        MemoryError,
        torch.OutOfMemoryError,
    ) as error:
        fail(error)


def find_device(name: str) -> torch.device:
    try:
        return select_device(name)
    except ValueError as error:
        fail(error)


def find_backend(device: torch.device) -> str:
    try:
        return backend_for(torch.empty(0, device=device))
    except (RuntimeError, ValueError) as error:
        fail(error)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is set to the left, and the others to the right."""
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for first, *rest in table:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        typer.echo("  ".join([first.ljust(widths[0]), *cells]).rstrip())
