"""The triples to embed, from files, from numbers or from names, and their split."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from fmgnn_fast import limits
from fmgnn_fast.app.embed.edges import as_id
from fmgnn_fast.app.embed.triples import shares
from fmgnn_fast.app.files import heap, id_arrays, names
from fmgnn_fast.app.files.id_arrays import NO_IDS, Triples
from fmgnn_fast.app.files.layout import Dialect
from fmgnn_fast.app.files.triple_header import is_header
from fmgnn_fast.app.processes.division import ALONE, Division

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 5_000
_POOL = 2**17  # a larger graph's held-out triples are drawn from a sample of this size
_USUAL = Dialect()

_log = logging.getLogger("fmgnn_fast")


class KnowledgeGraph(NamedTuple):
    """Each part is `[3, T]`: the numbers of heads, relations and tails. No triple occurs twice.

    With a division, a process has all the names, and its share of each part.
    """

    ids: pa.LargeStringArray
    relations: pa.LargeStringArray
    parts: dict[str, np.ndarray]  # `triples`, and `valid` and `test` if there are such
    repeats: dict[str, int]  # how many rows of each part repeated an earlier triple
    header: Sequence[str]  # of the training file
    division: Division = ALONE

    def count(self, part: str) -> int:
        return shares.count(self.parts[part], self.division)

    def occurrences(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns how often each entity, and each relation, stands in the training triples."""
        triples, division = self.parts["triples"], self.division
        entities = shares.occurrences(triples[::2], len(self.ids), division)
        return entities, shares.occurrences(triples[1], len(self.relations), division)

    def known(self) -> Triples:
        """Returns the triples of all parts, with those for training first."""
        return Triples(self.ids, self.relations, np.hstack([*self.parts.values()]), self.header)


def gather(
    triples: Any,
    valid: Any,
    test: Any,
    columns: tuple[str | None, str | None, str | None] = (None, None, None),
    dialect: Dialect = _USUAL,
    division: Division = ALONE,
) -> KnowledgeGraph:
    """Numbers the parts in turn, so that no number depends on a later part."""
    known = Triples(NO_IDS, NO_IDS, np.empty((3, 0), np.int64))
    parts: dict[str, np.ndarray] = {}
    repeats, header = {}, known.header
    for part, source in {"triples": triples, "valid": valid, "test": test}.items():
        if source is None:
            continue
        if isinstance(source, str | os.PathLike):
            from fmgnn_fast.app.files.triple_file import read_triples  # only files need DuckDB

            known = read_triples(Path(source), columns, dialect.of(part), known, division)
        else:
            known = division.each(partial(_from_memory, part, source, known))
            division.check_same(part, partial(id_arrays.digest, known[:3]))
            known = known._replace(numbers=known.numbers[:, division.own])
        heap.trim_if_grown()
        header = header or known.header
        parts[part] = shares.distinct(known.numbers, list(parts.values()), division)
        count = shares.count(parts[part], division)
        repeats[part] = shares.count(known.numbers, division) - count
        if not count:
            cause = "only repeats earlier triples" if repeats[part] else "is empty"
            raise ValueError(f"{part} {cause}: it must hold triples of its own")
        if repeats[part] and part != "triples":
            _log.warning(
                f"Warning: {repeats[part]:,} rows of {part} repeat earlier triples, which would "
                "flatter its scores, so they are not scored again."
            )
    return KnowledgeGraph(known.ids, known.relations, parts, repeats, header, division)


def with_some_held_out(
    graph: KnowledgeGraph,
    seed: int,
    again: np.ndarray | None = None,
    is_fresh: np.ndarray | None = None,
) -> KnowledgeGraph:
    """Moves some training triples to `valid`. Each entity and relation keeps one to train on.

    A run with a start holds out some triples `again`, and draws its share only among the fresh.
    """
    share, division, total = graph.parts["triples"], graph.division, graph.count("triples")
    random = np.random.default_rng([seed, 1])
    is_sampled = total > _POOL and is_fresh is None
    pool = np.sort(random.choice(total, _POOL, replace=False)) if is_sampled else np.arange(total)
    triples = shares.at(share, pool, division)
    order = random.permutation(triples.shape[1])
    is_spare = np.ones(len(order), bool)
    is_fresh = is_spare.copy() if is_fresh is None else is_fresh
    again = ~is_spare if again is None else again
    order = order[np.argsort(2 * again[order] + is_fresh[order], kind="stable")]
    for cells, in_all in zip((triples[::2], triples[1:2]), graph.occurrences(), strict=True):
        present, firsts, counts = np.unique(
            cells[:, order].T, return_index=True, return_counts=True
        )
        is_spare[firsts[counts == in_all[present]] // len(cells)] = False
    count = int(min(_HELD_OUT_SHARE * is_fresh.sum(), _MOST_HELD_OUT * is_fresh.mean()))
    spare = order[is_spare]
    drawn = random.permutation(spare[is_fresh[spare]])[:count]
    if not len(held := np.sort(np.append(drawn, spare[again[spare]]))):
        return graph
    parts = {"triples": shares.without(share, pool[held], division)}
    parts["valid"] = triples[:, held[division.own]]
    parts |= {part: x for part, x in graph.parts.items() if part == "test"}
    return graph._replace(parts=parts, repeats=graph.repeats | {"valid": 0})


def _from_memory(part: str, source: Any, known: Triples) -> Triples:
    if hasattr(source, "edge_index"):
        if getattr(source, "edge_type", None) is None:
            raise ValueError(f"the Data of {part} needs an edge_type: the relation of each edge")
        source = torch.stack([source.edge_index[0], source.edge_type, source.edge_index[1]], 1)
    if hasattr(source, "columns"):
        source = _from_frame(source, len(known.ids))
    if isinstance(source, torch.Tensor):
        source = source.detach().cpu().numpy()
    if isinstance(source, np.ndarray):
        if source.ndim != 2 or source.shape[1] != 3:
            raise ValueError(
                f"{part} must have shape [T, 3], with a head, a relation and a tail in each row, "
                f"got {list(source.shape)}"
            )
        are_numbered = all(each.equals(id_arrays.numbers(len(each))) for each in known[:2])
        if source.dtype.kind in "iu" and source.size and are_numbered:
            return _numbered(part, source.T.astype(np.int64), known)
    return _named(part, source, known)


def _from_frame(frame: Any, entities: int) -> np.ndarray:
    """Whole numbers with wide gaps between them, such as Wikidata's, are names, as in a file."""
    header = getattr(frame, "column_names", frame.columns)  # Arrow's `columns` holds the data
    cells = np.asarray(frame)[:, names.order_of_triple([*map(str, header)]) or ...]
    has_gaps = cells.dtype.kind in "iu" and cells.max(initial=0) > entities + cells.size
    return cells.astype(object) if has_gaps else cells


def _numbered(part: str, numbers: np.ndarray, known: Triples) -> Triples:
    """Each entity and relation keeps its number."""
    limits.as_index_pairs(part, torch.tensor(numbers[::2]), None)
    if not 0 <= numbers[1].min() <= numbers[1].max() < (most := limits.LIMITS["classes"]):
        raise ValueError(f"the relations of {part} must be numbers from 0 to {most - 1:,}")
    entities = max(len(known.ids), int(numbers[::2].max()) + 1)
    relations = max(len(known.relations), int(numbers[1].max()) + 1)
    return Triples(id_arrays.numbers(entities), id_arrays.numbers(relations), numbers)


def _named(part: str, source: Any, known: Triples) -> Triples:
    rows = []
    for number, triple in enumerate(source):
        is_triple = hasattr(triple, "__len__") and not isinstance(triple, str | bytes)
        if not (is_triple and len(triple) == 3 and all(row := [*map(as_id, triple)])):
            raise ValueError(
                f"{part} must be a file, an array [T, 3] or triples of names, but its item "
                f"{number} is {names.excerpt(triple)}"
            )
        rows.append(row)
    entities, relations = ({name: i for i, name in enumerate(x.to_pylist())} for x in known[:2])
    if order := rows[1:] and names.find_triple(rows[0]):
        first, *others = ([row[i] for i in order] for row in rows)
        ends = {*entities, *(end for row in others for end in row[::2])}
        recurs = first[1] in relations or any(row[1] == first[1] for row in others)
        if (has_header := is_header(first, recurs, bool(ends & {*first[::2]}), ends)) is None:
            raise ValueError(
                f"the first item of {part}, {names.excerpt(rows[0])}, could be a header or a "
                "triple: put ('head', 'relation', 'tail') in its place, or before it"
            )
        rows = others if has_header else rows
    tables = entities, relations, entities
    numbers = [
        [table.setdefault(name, len(table)) for table, name in zip(tables, row, strict=True)]
        for row in rows
    ]
    ids, kinds = map(id_arrays.texts, tables[:2])
    return Triples(ids, kinds, np.array(numbers, np.int64).reshape(-1, 3).T)
