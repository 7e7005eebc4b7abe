"""The `fmgnn-fast` command. Each subcommand loads PyG only once it runs, so help comes sooner."""

import os
import warnings

import typer

from fmgnn_fast.cli.check import check
from fmgnn_fast.cli.demo import demo
from fmgnn_fast.cli.predict import predict
from fmgnn_fast.cli.profile import profile
from fmgnn_fast.cli.reproduce import reproduce
from fmgnn_fast.cli.train import train

__all__ = ["main"]

app = typer.Typer(
    help="Graph learning on Euclidean, hyperbolic and spherical manifolds, on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (train, predict, reproduce, demo, check, profile):
    app.command()(command)


def main() -> None:
    # The kernels ask for huge pages themselves. This gives them to torch's own results too.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    app(prog_name="fmgnn-fast")
