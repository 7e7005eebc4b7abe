"""`fmgnn-fast predict`."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fmgnn_fast.app.cli import _common, _files
from fmgnn_fast.app.files.replacing import check_outputs, is_stream, replacing
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.processes.division import ALONE, Division

_DEFAULT_TOP = 10
_PICTURES = (".png", ".svg", ".pdf")

_output = partial(typer.Option, rich_help_panel="What to write")
_links = partial(typer.Option, rich_help_panel="Which pairs to write, with links or an embedding")


def predict(
    folder: Annotated[Path, typer.Argument(help="The folder that `train` or `embed` wrote.")],
    *,
    edges: Annotated[
        Path | None,
        typer.Option(
            help="A table with a row for each edge, as CSV, TSV or Parquet. The folder of an "
            "embedding needs none."
        ),
    ] = None,
    nodes: Annotated[
        Path | None, typer.Option(help="A table with a row for each node: its id and features.")
    ] = None,
    graphs: Annotated[
        Path | None,
        typer.Option(
            help="For a model of whole graphs, a table with a row for each graph. It is needed "
            "only for those that no other table names, since they have no edge."
        ),
    ] = None,
    triples: Annotated[
        Path | None,
        typer.Option(
            help="For the embedding of a knowledge graph, a table of heads, relations and tails. "
            "A ? for the head or the tail is completed, and a whole triple is scored."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        _output(
            help="Write each node's label, the links, an embedding's nearest nodes, or the "
            "answers to --triples to this file. Its name picks the format: "
            ".parquet, .tsv, or else CSV."
        ),
    ] = None,
    probabilities: Annotated[
        bool, _output("--probabilities", help="Add every class's or tag's probability to --out.")
    ] = False,
    embeddings: Annotated[
        Path | None,
        _output(
            help="Write each node's embedding to this file. A name that ends in .vec, or for the "
            "folder of an embedding in .txt, picks word2vec's text format. Add .gz to compress."
        ),
    ] = None,
    plot: Annotated[
        Path | None, _output(help="Draw the nodes in each geometry, in this PNG, SVG or PDF file.")
    ] = None,
    top: Annotated[
        int | None,
        _links(
            min=1,
            help="Write this many new links or nearest nodes for each node, or answers for each ?.",
            show_default=str(_DEFAULT_TOP),
        ),
    ] = None,
    only: Annotated[
        Path | None, _links(help="Write them only for the ids that this file lists.")
    ] = None,
    pairs: Annotated[
        Path | None, _links(help="Score the pairs of ids in this file, and suggest no others.")
    ] = None,
    approximate: Annotated[
        bool,
        _links(
            "--approximate",
            help="Search an index, which misses a few of them, and is far faster on a large "
            "graph. It needs the extra `index`.",
        ),
    ] = False,
    files: _files.FileOptions,
    id: _files.Id = None,
    graph_column: _files.GraphColumn = None,
    relation: _files.Relation = None,
    device: _common.Device = "auto",
) -> None:
    """Write a model's labels, links, embeddings or picture for a graph.

    The model finds the columns that it was trained on by their names, unless you name others. An
    embedding gives its coordinates, each node's nearest others, and its picture. That of a
    knowledge graph completes and scores triples. Under torchrun, the processes divide a network's
    graph, or a knowledge graph.
    """
    outputs = [path for path in (out, embeddings, plot) if path]
    if not outputs:
        _common.fail("say what to write: --out, --embeddings or --plot")
    if plot and plot.suffix.lower() not in _PICTURES:
        _common.fail(f"--plot must end in one of {', '.join(_PICTURES)}, got {plot}")
    if pairs and (top or only):
        _common.fail("give --pairs, or --top and --only, but not both")
    if (pairs or top or only) and not out:
        _common.fail("--pairs, --top and --only need --out")
    if approximate and (pairs or triples or not out):
        _common.fail("--approximate searches for the pairs of --out, with no --pairs or --triples")
    if approximate and not importlib.util.find_spec("usearch"):
        _common.fail("--approximate needs usearch: pip install 'fmgnn-fast[index]'")
    if triples and not out:
        _common.fail("--triples needs --out")
    if probabilities and not out:
        _common.fail("--probabilities needs --out")
    check_outputs(outputs, [edges, nodes, graphs, pairs, only, triples])
    place = ranks.join(_common.find_device(device)[0])
    from fmgnn_fast.app.cli._answers import (
        EmbeddingAnswers,
        GraphAnswers,
        ModelAnswers,
        TripleAnswers,
        Wanted,
    )
    from fmgnn_fast.app.embed.result import Embedding
    from fmgnn_fast.app.embed.triples.result import TripleEmbedding
    from fmgnn_fast.app.files.writing import format_of
    from fmgnn_fast.app.loading import load_shared

    for path in filter(None, (out, embeddings)):
        format_of(path)  # a name is refused before anything is written
    if (model := load_shared(folder, place)) is None:
        return
    read: Callable[[], EmbeddingAnswers | GraphAnswers | ModelAnswers | TripleAnswers]
    task = None if isinstance(model, Embedding | TripleEmbedding) else model.task
    if probabilities and task not in ("node", "graph"):
        _common.fail("--probabilities needs a model trained on classes")
    if (graphs or graph_column) and task != "graph":
        _common.fail("--graphs and --graph-column need a model trained with --graphs")
    if plot and task == "graph":
        _common.fail("--plot draws the nodes of one graph: for whole graphs, see --embeddings")
    if isinstance(model, TripleEmbedding):
        if edges or nodes or pairs or only or (out and not triples):
            _common.fail(
                "the embedding of a knowledge graph takes its queries from --triples alone"
            )
        read = partial(TripleAnswers, model, triples, files, relation)
    elif triples or relation:
        _common.fail("--triples and --relation need the folder of `embed --triples`")
    elif isinstance(model, Embedding):
        if edges or nodes:
            typer.echo("Warning: an embedding holds its graph, so no other is read.", err=True)
        read = partial(EmbeddingAnswers, model, files.as_dialect())
    elif edges is None:
        _common.fail("a trained network answers for a graph: pass --edges")
    elif task != "link" and (pairs or top or only or approximate):
        _common.fail(
            "--approximate, --pairs, --top and --only need a model trained with --task link"
        )
    elif task == "graph":
        tables, columns = (edges, nodes, graphs), (id, graph_column)
        read = partial(GraphAnswers, model, folder, tables, files, columns, probabilities)
    else:
        read = partial(ModelAnswers, model, folder, edges, nodes, files, id, probabilities)
    is_divided = task in ("node", "link") or isinstance(model, TripleEmbedding)
    division = Division.among_all() if is_divided else ALONE
    with division.watching():
        answers = read()
        if out:
            answers.write(out, Wanted(pairs, only, top or _DEFAULT_TOP, approximate))
        if embeddings:
            answers.write_vectors(embeddings)
        if plot:
            with ExitStack() as opened:  # all draw, and the first writes
                answers.plot(division.from_first(lambda: opened.enter_context(replacing(plot))))
                division.from_first(opened.close)
    # These lines must not end up in a table that goes to standard output.
    for path in outputs if ranks.is_first() else ():
        typer.echo(f"Wrote {path}", err=any(map(is_stream, outputs)))
