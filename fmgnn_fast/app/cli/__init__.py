"""The `fmgnn-fast` command. Each subcommand loads PyG only once it runs, so help comes sooner."""

import os
import warnings
from typing import Annotated

import typer

from fmgnn_fast import __version__
from fmgnn_fast.app.cli._command import add_command
from fmgnn_fast.app.cli.check import check
from fmgnn_fast.app.cli.demo import demo
from fmgnn_fast.app.cli.embed import embed
from fmgnn_fast.app.cli.predict import predict
from fmgnn_fast.app.cli.profile import profile
from fmgnn_fast.app.cli.reproduce import reproduce
from fmgnn_fast.app.cli.train import train

__all__ = ["main"]

app = typer.Typer(
    help="Learn on graphs in Euclidean, hyperbolic and spherical space at once, on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (train, embed, predict, reproduce, demo, check, profile):
    add_command(app, command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"fmgnn-fast {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    # The kernels ask for huge pages themselves. This gives them to torch's own results too.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    app(prog_name="fmgnn-fast")
