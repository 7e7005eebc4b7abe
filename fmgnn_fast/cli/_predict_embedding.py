"""What `fmgnn-fast predict` writes for the folder of an embedding."""

from pathlib import Path

import pyarrow as pa
import torch

from fmgnn_fast.embedding.result import Embedding
from fmgnn_fast.io import writing
from fmgnn_fast.io.layout import Dialect, Layout

_WORD2VEC = (".txt", ".vec", ".w2v", ".word2vec")


def write_coordinates(embedding: Embedding, path: Path) -> None:
    """The factors' coordinates, one after the other."""
    points = torch.cat([x for x, _ in embedding.factors], 1).numpy()
    if path.suffix.lower() in _WORD2VEC:
        writing.write_word2vec(path, embedding._ids, points)
        return
    columns = {f"e{i}": column for i, column in enumerate(points.T)}
    writing.write_table(path, {"id": embedding._ids} | columns)


def write_distances(
    embedding: Embedding,
    path: Path,
    top: int,
    only: Path | None,
    pairs: Path | None,
    dialect: Dialect,
) -> None:
    """Of the listed pairs, or else of each node and its `top` nearest."""
    from fmgnn_fast.io.reading import read_nodes_of

    ids = embedding._ids
    if pairs:
        ends = read_nodes_of(pairs, ids, Layout(), dialect.of("pairs"))
        (sources, targets), distances = ends, embedding.distances(ends)
    else:
        nodes = read_nodes_of(only, ids, Layout(), dialect.of("only"))[0] if only else None
        nodes = torch.arange(len(ids)) if nodes is None else nodes
        targets, distances = embedding.nearest(top, nodes)
        sources = nodes[:, None].expand_as(targets)
    named = (
        pa.DictionaryArray.from_arrays(side.flatten().numpy(), ids) for side in (sources, targets)
    )
    columns = dict(zip(("source", "target"), named, strict=True))
    writing.write_table(path, columns | {"distance": distances.flatten().numpy()})
