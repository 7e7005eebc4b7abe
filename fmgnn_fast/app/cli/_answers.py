"""What `fmgnn-fast predict` writes for a trained network, and for each kind of embedding."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from fmgnn_fast.app.data import reading
from fmgnn_fast.app.files import id_arrays, writing
from fmgnn_fast.app.files.folder import Slot
from fmgnn_fast.app.files.layout import Dialect, Layout
from fmgnn_fast.app.files.tables import is_parquet
from fmgnn_fast.app.files.triple_file import ASKED, read_queries
from fmgnn_fast.app.processes.division import ALONE, Division

if TYPE_CHECKING:
    from fmgnn_fast.app.cli._files import FileOptions
    from fmgnn_fast.app.data.dataset import Dataset
    from fmgnn_fast.app.embed.result import Embedding
    from fmgnn_fast.app.embed.triples.result import TripleEmbedding
    from fmgnn_fast.app.train.model import Model


class Wanted(NamedTuple):
    """Which pairs to write: those of the file `pairs`, or else the `top` of each node of `only`."""

    pairs: Path | None
    only: Path | None
    top: int
    approximate: bool


class ModelAnswers:
    """Reads the graph as the model's own was read, but for the columns that the user names.

    Under `torchrun` the processes divide it. The first reads the questions and writes the answers.
    """

    def __init__(
        self,
        model: Model,
        folder: Path,
        edges: Path,
        nodes: Path | None,
        files: FileOptions,
        id: str | None,
        with_probabilities: bool,
    ) -> None:
        self._with_probabilities, own = with_probabilities, model.trained_on
        saved = _saved_layout(model, folder, nodes)
        layout, dialect = files.as_layout(saved, id), files.as_dialect()
        features, ids = own.features, None
        if features and saved.bipartite:
            raise ValueError("a bipartite model with features answers only in Python")
        if not features:
            ids = id_arrays.numbers(own.nodes) if own.ids is None else own.ids
        data = reading.read_graph(
            edges,
            nodes,
            layout,
            dialect,
            directed=own.directed,
            model_ids=ids,
            users=own.users,
            division=Division.among_all(),
        )
        if nodes and not features:
            reading.read_nodes_of(nodes, data.ids, layout, dialect.of("nodes"))
        self._model, self._data, self._dialect = model, data, dialect
        of_pairs = Layout(bipartite=saved.bipartite, remembered=saved.remembered)
        self._read = partial(
            reading.read_nodes_of, known=data.ids, layout=of_pairs, users=data.users
        )
        self.plot = partial(model.plot, data)

    def write(self, path: Path, wanted: Wanted) -> None:
        model, data = self._model, self._data
        if model.task == "node":
            _write_labels(path, "id", model, data, self._with_probabilities)
            return
        pairs, only, top, approximate = wanted

        def read(file: Path, role: str) -> torch.Tensor:
            dialect = self._dialect.of(role)
            return data.division.from_first(partial(self._read, file, dialect=dialect))

        if pairs:
            found = read(pairs, "pairs")
            scores = model.score(data, found)
        else:
            nodes = read(only, "only")[0] if only else None
            found, scores = model.new_links(data, top, nodes, approximate=approximate)
        write = partial(writing.write_pairs, path, data.ids, found.numpy(), "score", scores.numpy())
        data.division.from_first(write)

    def write_vectors(self, path: Path) -> None:
        data, vectors = self._data, self._model.embed(self._data).numpy()
        writing.write_vectors(path, data.ids, vectors, data.users, data.division)


class GraphAnswers:
    """Reads whole graphs from the tables of their edges, nodes and graphs, as in training."""

    def __init__(
        self,
        model: Model,
        folder: Path,
        tables: tuple[Path, Path | None, Path | None],
        files: FileOptions,
        columns: tuple[str | None, str | None],
        with_probabilities: bool,
    ) -> None:
        """`columns` are those of the nodes' ids and of the graphs, if the user names them."""
        from fmgnn_fast.app.data.reading_graphs import read_graphs  # an embedding needs no PyG

        own, (id, graph) = model.trained_on, columns
        layout = files.as_layout(_saved_layout(model, folder, tables[1]), id)
        features = layout.features if own.features else ()
        layout = replace(layout, graph=graph or layout.graph, features=features)
        self._data = read_graphs(*tables, layout, files.as_dialect(), directed=own.directed)
        self._model, self._with_probabilities = model, with_probabilities
        self.plot = partial(model.plot, self._data)

    def write(self, path: Path, wanted: Wanted) -> None:
        _write_labels(path, "graph", self._model, self._data, self._with_probabilities)

    def write_vectors(self, path: Path) -> None:
        writing.write_vectors(path, self._data.ids, self._model.embed(self._data).numpy())


def _saved_layout(model: Model, folder: Path, nodes: Path | None) -> Layout:
    own = model.trained_on
    with Slot(folder, "model").parsing("model.json does not describe its columns"):
        saved = replace(Layout.saved(own.columns), bipartite=own.users is not None)
    if own.features and nodes is None:
        raise ValueError(f"the model takes {own.features} features for each node: pass --nodes")
    return saved


def _write_labels(
    path: Path, key: str, model: Model, data: Dataset, with_probabilities: bool
) -> None:
    """Writes the predictions, after a column of the ids that is named `key`."""
    columns = model._columns(data, with_probabilities, is_parquet(path))
    assert data.ids is not None
    named = writing.distinct_names([(key, data.ids[data.division.own]), *columns])
    writing.write_table(path, named, data.division)


class EmbeddingAnswers:
    def __init__(self, embedding: Embedding, dialect: Dialect) -> None:
        self._embedding, self._dialect, self.plot = embedding, dialect, embedding.plot

    def write(self, path: Path, wanted: Wanted) -> None:
        """Writes the distances of the listed pairs, or else of each node and its `top` nearest."""
        embedding, ids = self._embedding, self._embedding.id_array
        read = partial(reading.read_nodes_of, known=ids, layout=Layout(bipartite=False))
        pairs, only, top, approximate = wanted
        if pairs:
            found = read(pairs, dialect=self._dialect.of("pairs"))
            distances = embedding.distances(found)
        else:
            nodes = read(only, dialect=self._dialect.of("only"))[0] if only else None
            nodes = torch.arange(len(ids)) if nodes is None else nodes
            targets, distances = embedding.nearest(top, nodes, approximate=approximate)
            found = torch.stack([nodes[:, None].expand_as(targets), targets]).flatten(1)
        writing.write_pairs(path, ids, found.numpy(), "distance", distances.flatten().numpy())

    def write_vectors(self, path: Path) -> None:
        """Writes the factors' coordinates, one after the other."""
        points = torch.cat([x for x, _ in self._embedding.factors], 1).numpy()
        _write_points(path, self._embedding.id_array, points)


class TripleAnswers:
    """Under `torchrun` all processes answer each query. The first reads those, and writes."""

    def __init__(
        self,
        embedding: TripleEmbedding,
        triples: Path | None,
        files: FileOptions,
        relation: str | None,
    ) -> None:
        self._embedding, self.plot = embedding, embedding.plot
        self._division = embedding._division
        if triples:
            columns, dialect = files.as_triple_columns(relation), files.as_dialect().of("triples")
            read = partial(read_queries, triples, columns, dialect, embedding.known)
            self._queries = self._division.from_first(read)

    def write(self, path: Path, wanted: Wanted) -> None:
        """Writes each whole triple once and each `?` `top` times, in the order of the file."""
        embedding, queries = self._embedding, self._queries
        rows = np.flatnonzero((queries != ASKED).all(0))
        parts = [(rows, queries[:, rows], embedding.score(*queries[:, rows]).numpy())]
        for end, complete in ((0, embedding.new_heads), (2, embedding.new_tails)):
            rows = np.flatnonzero(queries[end] == ASKED)
            first, second = np.delete(queries[:, rows], end, 0)
            answers, scores = (x.numpy() for x in complete(first, second, wanted.top))
            is_found = answers >= 0
            rows = rows.repeat(is_found.sum(1))
            triples = queries[:, rows]
            triples[end] = answers[is_found]
            parts.append((rows, triples, scores[is_found]))
        rows, triples, scores = map(np.hstack, zip(*parts, strict=True))
        order, (ids, relations) = np.argsort(rows, kind="stable"), embedding.known[:2]
        names = map(pa.DictionaryArray.from_arrays, triples[:, order], (ids, relations, ids))
        columns = dict(zip(("head", "relation", "tail"), names, strict=True))
        columns |= {"score": scores[order], "query": rows[order] + 1}
        self._division.from_first(partial(writing.write_table, path, columns))

    def write_vectors(self, path: Path) -> None:
        embedding = self._embedding
        _write_points(path, embedding.known.ids, embedding.points.numpy(), self._division)


def _write_points(
    path: Path, ids: pa.Array, points: np.ndarray, division: Division = ALONE
) -> None:
    is_word2vec = writing.format_of(path)[0] in (*writing.WORD2VEC, ".txt")
    write = writing.write_word2vec if is_word2vec else writing.write_vectors
    write(path, ids, points, division=division)
