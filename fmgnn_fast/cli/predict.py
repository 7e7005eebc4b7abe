"""`fmgnn-fast predict`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from fmgnn_fast.cli import _common, _files
from fmgnn_fast.io.replacing import replacing

if TYPE_CHECKING:
    import pyarrow as pa

    from fmgnn_fast.io.layout import Layout
    from fmgnn_fast.pipeline.model import Model

_DEFAULT_TOP = 10
_PICTURES = (".png", ".svg", ".pdf")


def predict(
    folder: Annotated[Path, typer.Argument(help="What `train --out` wrote.")],
    edges: Annotated[Path, Option(help="The graph's edges: CSV, TSV or Parquet.")],
    nodes: _files.Nodes = None,
    out: Annotated[Path | None, Option(help="Write classes or links here.")] = None,
    pairs: Annotated[Path | None, Option(help="Score the pairs of ids in this file.")] = None,
    top: Annotated[
        int | None, Option(min=1, help="New links for each node; by default 10.")
    ] = None,
    only: Annotated[Path | None, Option(help="Find new links for the ids in this file.")] = None,
    embeddings: Annotated[Path | None, Option(help="Write each node's embedding here.")] = None,
    plot: Annotated[Path | None, Option(help="Draw each geometry here: PNG, SVG or PDF.")] = None,
    source: _files.Source = None,
    target: _files.Target = None,
    weight: _files.Weight = None,
    id_column: _files.Id = None,
    delimiter: _files.Delimiter = None,
    header: _files.Header = None,
    comments: _files.Comments = None,
    decimal_comma: _files.DecimalComma = False,
    encoding: _files.Encoding = "utf-8",
    device: _common.Device = "auto",
) -> None:
    """Write a model's classes, links, embeddings or picture for a graph.

    The columns are those of training, unless they are named again.
    """
    _check_outputs([out, embeddings, plot], [edges, nodes, pairs, only, folder / "model.json"])
    if plot and plot.suffix.lower() not in _PICTURES:
        _common.fail(f"--plot must end in one of {', '.join(_PICTURES)}, got {plot}")
    if pairs and (top or only):
        _common.fail("give --pairs, or --top and --only, but not both")
    if (pairs or top or only) and not out:
        _common.fail("--pairs, --top and --only need --out")
    place = _common.find_device(device)
    _common.find_backend(place)
    import pyarrow as pa

    from fmgnn_fast.io import reading, writing
    from fmgnn_fast.io.layout import Layout
    from fmgnn_fast.pipeline.model import load

    dialect = _files.dialect(
        delimiter, header=header, comments=comments, decimal_comma=decimal_comma, encoding=encoding
    )
    with _common.user_errors():
        model = load(folder, place)
        if model.task == "node" and (pairs or top or only):
            _common.fail("--pairs, --top and --only need a model trained with --task link")
        layout = _layout(model, source=source, target=target, weight=weight, id=id_column)
        features = model._network.features
        if features and nodes is None:
            _common.fail(f"the model takes {features} features for each node: pass --nodes")
        ids = None if features else model._ids
        if not features and ids is None:
            ids = _numbers(model._network.nodes)
        data = reading.read_graph(
            edges, nodes, layout, dialect, directed=model._directed, only_ids=ids
        )
        assert data.ids is not None
        if not features and nodes:
            reading.read_ids(nodes, data.ids, layout, dialect)

        if out and model.task == "node":
            classes, confidence = model.predict(data)
            names = (
                pa.array(model.labels) if model.labels else _numbers(model._network.classes or 0)
            )
            labels = names.take(classes.numpy())
            table = {"id": data.ids, "label": labels, "confidence": confidence.numpy()}
            writing.write_table(out, table)
        elif out:
            plain = replace(dialect, header=None)
            if pairs:
                found = reading.read_pairs(pairs, data.ids, Layout(), plain)
                scores = model.score(data, found)
            else:
                chosen = reading.read_ids(only, data.ids, Layout(), plain) if only else None
                found, scores = model.new_links(data, top or _DEFAULT_TOP, chosen)
            sources, targets = (data.ids.take(ends) for ends in found.numpy())
            table = {"source": sources, "target": targets, "score": scores.numpy()}
            writing.write_table(out, table)
        if embeddings:
            vectors = {f"e{i}": column for i, column in enumerate(model.embed(data).numpy().T)}
            writing.write_table(embeddings, {"id": data.ids} | vectors)
        if plot:
            with replacing(plot) as partial:
                model.plot(data, partial)
    for path in filter(None, (out, embeddings, plot)):
        typer.echo(f"Wrote {path}")


def _check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    if not any(outputs):
        _common.fail("say what to write: --out, --embeddings or --plot")
    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            _common.fail(f"{path} is named twice, and would be overwritten")
        if path.exists() and not path.is_file():
            _common.fail(f"{path} is not a file")
        taken.append(path.resolve())


def _layout(model: Model, **given: str | None) -> Layout:
    from fmgnn_fast.io.layout import Layout

    return Layout(**model._columns | {key: name for key, name in given.items() if name is not None})


def _numbers(count: int) -> pa.LargeStringArray:
    """A model that was trained on a `Data` knows its nodes and classes by number."""
    import numpy as np
    import pyarrow as pa

    return pa.array(np.arange(count)).cast(pa.large_string())
