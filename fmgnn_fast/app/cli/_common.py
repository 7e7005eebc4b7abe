"""Options, errors and tables that the commands share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import torch
import typer

from fmgnn_fast import backend_for
from fmgnn_fast.diagnostics.measure import select_device

DATASETS = (
    "Cora, CiteSeer, PubMed, Photo, Physics, Airport, Disease, minesweeper, squirrel_filtered or "
    "generated"
)
ROOT_HELP = "This folder holds the data sets. A missing one is downloaded into it."
DEFAULT_ROOT = Path("data")
Root = Annotated[Path, typer.Option(help=ROOT_HELP)]
Device = Annotated[
    str, typer.Option(help="Run on cpu, cuda or cuda:N. With auto, a GPU is used if there is one.")
]


def fail(message: object) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(1)


def find_device(name: str) -> tuple[torch.device, str]:
    """Returns the device of this name, and the back end that runs on it."""
    device = select_device(name)
    try:
        return device, backend_for(torch.empty(0, device=device))
    except RuntimeError as error:  # a back end that is named, and cannot run here
        fail(error)


def split_names(*texts: str) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table, with the first column aligned to the left and the others to the right."""
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for first, *rest in table:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        typer.echo("  ".join([first.ljust(widths[0]), *cells]).rstrip())
