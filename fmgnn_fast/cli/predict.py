"""`fmgnn-fast predict`."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fmgnn_fast.cli import _common, _files
from fmgnn_fast.io.layout import Layout
from fmgnn_fast.io.replacing import check_not_saved, is_stream, replacing

if TYPE_CHECKING:
    import pyarrow as pa

    from fmgnn_fast.data.dataset import Dataset
    from fmgnn_fast.training.model import Model

_DEFAULT_TOP = 10
_PICTURES = (".png", ".svg", ".pdf")

_output = partial(typer.Option, rich_help_panel="What to write")
_links = partial(typer.Option, rich_help_panel="Which pairs to write, with links or an embedding")


@_files.with_file_options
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
    nodes: _files.Nodes = None,
    out: Annotated[
        Path | None,
        _output(
            help="Write each node's class, the links, or an embedding's nearest nodes to this "
            "file. Its name picks the format: .parquet, .tsv, or else CSV."
        ),
    ] = None,
    embeddings: Annotated[
        Path | None,
        _output(
            help="Write each node's embedding to this file. For the folder of an embedding, a name "
            "that ends in .txt or .vec picks word2vec's text format."
        ),
    ] = None,
    plot: Annotated[
        Path | None, _output(help="Draw the nodes in each geometry, in this PNG, SVG or PDF file.")
    ] = None,
    top: Annotated[
        int | None,
        _links(
            min=1,
            help=f"Write this many new links, or nearest nodes, for each node. By default, "
            f"{_DEFAULT_TOP}.",
        ),
    ] = None,
    only: Annotated[
        Path | None, _links(help="Write them only for the ids that this file lists.")
    ] = None,
    pairs: Annotated[
        Path | None, _links(help="Score the pairs of ids in this file, and suggest no others.")
    ] = None,
    files: _files.FileOptions,
    device: _common.Device = "auto",
) -> None:
    """Write a model's classes, links, embeddings or picture for a graph.

    The model finds the columns that it was trained on by their names, unless you name others. An
    embedding gives its coordinates, each node's nearest others, and its picture.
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
    place = _common.find_device(device)
    _common.find_backend(place)
    from fmgnn_fast._loading import load
    from fmgnn_fast.cli import _predict_embedding as of_embedding
    from fmgnn_fast.embedding.result import Embedding
    from fmgnn_fast.io import writing
    from fmgnn_fast.io.folder import Slot

    _check_outputs(outputs, [path for path in (edges, nodes, pairs, only) if path])
    model = load(folder, place)
    if isinstance(model, Embedding):
        if edges or nodes:
            typer.echo("Warning: an embedding holds its graph, so no other is read.", err=True)
        if out:
            dialect = files.dialect()
            of_embedding.write_distances(model, out, top or _DEFAULT_TOP, only, pairs, dialect)
        if embeddings:
            of_embedding.write_coordinates(model, embeddings)
        if plot:
            with replacing(plot) as picture:
                model.plot(picture)
        return _say_written(outputs)
    if edges is None:
        _common.fail("a trained network answers for a graph: pass --edges")
    if model.task == "node" and (pairs or top or only):
        _common.fail("--pairs, --top and --only need a model trained with --task link")
    with Slot(folder, "model").parsing("model.json does not describe its columns"):
        saved = Layout.saved(model._columns)
    data = _read(model, edges, nodes, files.layout(saved), files)
    if out and model.task == "node":
        writing.write_table(out, _classes(model, data))
    elif out:
        layout = Layout(remembered=saved.remembered)
        found = _found_links(model, data, top or _DEFAULT_TOP, only, pairs, layout, files)
        writing.write_table(out, dict(zip(writing.LINK_COLUMNS, found, strict=True)))
    if embeddings:
        vectors = {f"e{i}": column for i, column in enumerate(model.embed(data).numpy().T)}
        writing.write_table(embeddings, {"id": data.ids} | vectors)
    if plot:
        with replacing(plot) as picture:
            model.plot(data, picture)
    return _say_written(outputs)


def _say_written(outputs: list[Path]) -> None:
    for path in outputs:  # beside a table that is sent to standard output, and not into it
        typer.echo(f"Wrote {path}", err=any(map(is_stream, outputs)))


def _check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """No output may be, or lead by a link to, an input, another output or a model's file."""
    for number, path in enumerate(outputs):
        check_not_saved(path)
        if path.is_dir():
            raise ValueError(f"{path} is a folder, and not a file")
        if path.exists() and not path.is_file():  # a pipe or a device loses nothing
            continue
        real = Path(os.path.realpath(path))
        for other in (*inputs, *([] if is_stream(path) else outputs[:number])):
            is_same = path.exists() and other.exists() and path.samefile(other)
            if is_same or real == Path(os.path.realpath(other)):
                raise ValueError(f"{path} is also given as {other}, and would be overwritten")
            if other.is_dir() and real.is_relative_to(other.resolve()):
                raise ValueError(f"{path} would be written among the parts of the input {other}")


def _read(
    model: Model, edges: Path, nodes: Path | None, layout: Layout, files: _files.FileOptions
) -> Dataset:
    from fmgnn_fast.io import reading

    features, dialect, ids = model._first.features, files.dialect(), None
    if features and nodes is None:
        raise ValueError(f"the model takes {features} features for each node: pass --nodes")
    if not features:
        ids = _numbers(model._first.nodes) if model._ids is None else model._ids
        if nodes:
            reading.read_nodes_of(nodes, ids, layout, dialect.of("nodes"))
    return reading.read_graph(edges, nodes, layout, dialect, directed=model._directed, only_ids=ids)


def _classes(model: Model, data: Dataset) -> dict[str, pa.Array]:
    import pyarrow as pa

    classes, confidence = model.predict(data)
    names = pa.array(model.labels) if model.labels else _numbers(model._first.classes or 0)
    labels = pa.DictionaryArray.from_arrays(classes.numpy(), names)
    return {"id": data.ids, "label": labels, "confidence": confidence.numpy()}


def _found_links(
    model: Model,
    data: Dataset,
    top: int,
    only: Path | None,
    pairs: Path | None,
    layout: Layout,
    files: _files.FileOptions,
) -> list[pa.Array]:
    """The columns of sources, targets and scores."""
    import pyarrow as pa

    from fmgnn_fast.io.reading import read_nodes_of

    if pairs:
        found = read_nodes_of(pairs, data.ids, layout, files.dialect().of("pairs"))
        scores = model.score(data, found)
    else:
        dialect = files.dialect().of("only")
        chosen = read_nodes_of(only, data.ids, layout, dialect)[0] if only else None
        found, scores = model.new_links(data, top, chosen)
    ends = [pa.DictionaryArray.from_arrays(side, data.ids) for side in found.numpy()]
    return [*ends, scores.numpy()]


def _numbers(count: int) -> pa.LargeStringArray:
    """A model that was trained on a `Data` knows its nodes and classes by number."""
    import numpy as np
    import pyarrow as pa

    return pa.array(np.arange(count)).cast(pa.large_string())
