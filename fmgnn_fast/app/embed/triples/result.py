"""A finished embedding of a knowledge graph: what can be asked of it, and its folder."""

from __future__ import annotations

import math
import os
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import limits, ops
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.triples import shares
from fmgnn_fast.app.embed.triples.facts import Facts
from fmgnn_fast.app.embed.triples.model import Scorer, Tables
from fmgnn_fast.app.embed.triples.sources import KnowledgeGraph
from fmgnn_fast.app.files import id_arrays
from fmgnn_fast.app.files.folder import Packed, Writable
from fmgnn_fast.app.files.id_arrays import Triples
from fmgnn_fast.app.files.tensor_file import Tensors
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.runs import shared_folder
from fmgnn_fast.app.runs.result import Result, nodes_to_search
from fmgnn_fast.app.runs.shared_folder import Saved

_FOR_TAILS, _FOR_HEADS = 0, 1
_BY_ENTITY, _BY_TRIPLE = ("vectors", "biases"), ("triples", "former")  # of a folder's tensors


class Answers(NamedTuple):
    indices: Tensor
    scores: Tensor


class TripleEmbedding(Result):
    """The entities and relations of a knowledge graph, from `embed(triples=...)` or `load`.

    The methods take row numbers of `ids` and `relations`, as tensors, arrays or lists `[Q]`. One
    number stands for all Q. They return tensors on the CPU, with higher scores for likelier
    answers. Scores order the answers of one query, and are no probabilities.

    Attributes:
        scores: the report, as `fmgnn-fast embed --json` prints it.

    Examples:
        >>> import fmgnn_fast
        >>> facts = [("cat", "eats", "fish"), ("cow", "eats", "grass")]
        >>> embedding = fmgnn_fast.embed(triples=facts, epochs=50)
        >>> embedding.ids, embedding.relations
        (['cat', 'fish', 'cow', 'grass'], ['eats'])
        >>> embedding.score_tails([0, 2], 0).argmax(1)
        tensor([1, 3])
    """

    kind = "embedding of triples"

    def __init__(
        self,
        known: Triples,
        trained: int,
        scorer: Scorer,
        scores: dict[str, Any],
        former: np.ndarray | None = None,
        division: Division = ALONE,
    ) -> None:
        self.known, self.scores, self._scorer = known, scores, scorer
        self._trained = trained  # the first so many of the known triples were trained on
        # Only a start was trained on these. A run that starts from this one must not score them.
        self._former = known.numbers[:, :0] if former is None else former
        # Under `predict`, each process has its share of the triples and of the entities' rows.
        self._division = division

    def __repr__(self) -> str:
        sizes = f"{len(self.known.ids):,} entities and {len(self.known.relations):,} relations"
        return f"TripleEmbedding({sizes} in {self.scores['space']})"

    @cached_property
    def ids(self) -> list[str]:
        """The name of each entity, as text. Those that only `valid` or `test` has are included."""
        return self.known.ids.to_pylist()

    @cached_property
    def relations(self) -> list[str]:
        """The name of each relation, as text."""
        return self.known.relations.to_pylist()

    @property
    def points(self) -> Tensor:
        """The entities `[N, d]`, in float64 stereographic coordinates at `scores["curvature"]`."""
        return ops.expmap0(self._scorer.tables.vectors.cpu().double(), self._scorer.k)

    def score_tails(self, heads: Any, relations: Any) -> Tensor:
        """Scores every entity as the tail of each query, known ones too.

        Returns:
            `[Q, entities]`.

        Examples:
            >>> import fmgnn_fast
            >>> embedding = fmgnn_fast.embed(triples=[("cat", "eats", "fish")], epochs=50)
            >>> embedding.score_tails([0], [0]).argmax(1)
            tensor([1])
        """
        starts, kinds = self._numbers(heads=heads, relations=relations)
        return self._scorer.all_scores(starts, 2 * kinds + _FOR_TAILS)

    def score_heads(self, relations: Any, tails: Any) -> Tensor:
        """Scores every entity as the head of each query, by the relation's trained inverse.

        Returns:
            `[Q, entities]`.

        Examples:
            >>> import fmgnn_fast
            >>> embedding = fmgnn_fast.embed(triples=[("cat", "eats", "fish")], epochs=50)
            >>> embedding.score_heads([0], [1]).argmax(1)
            tensor([0])
        """
        kinds, starts = self._numbers(relations=relations, tails=tails)
        return self._scorer.all_scores(starts, 2 * kinds + _FOR_HEADS)

    def score(self, heads: Any, relations: Any, tails: Any) -> Tensor:
        """Scores whole triples, as `score_tails` does.

        Returns:
            `[Q]`.

        Examples:
            >>> import fmgnn_fast
            >>> embedding = fmgnn_fast.embed(triples=[("cat", "eats", "fish")], epochs=50)
            >>> embedding.score(0, 0, [0, 1]).argmax()
            tensor(1)
        """
        starts, kinds, answers = self._numbers(heads=heads, relations=relations, tails=tails)
        return self._scorer.scores(starts, 2 * kinds + _FOR_TAILS, answers)

    def new_tails(self, heads: Any, relations: Any, count: int = 10) -> Answers:
        """Finds the likeliest tails that make no triple which `embed` was given.

        Returns:
            `(indices, scores)`, each `[Q, count]` with the best first, or narrower if there are
                fewer entities. Where too few remain, the rest have index -1 and score -inf.

        Examples:
            >>> import fmgnn_fast
            >>> embedding = fmgnn_fast.embed(triples=[("cat", "eats", "fish")], epochs=1)
            >>> embedding.new_tails([0], [0]).indices
            tensor([[ 0, -1]])
        """
        starts, kinds = self._numbers(heads=heads, relations=relations)
        return self._new_answers(starts, 2 * kinds + _FOR_TAILS, count)

    def new_heads(self, relations: Any, tails: Any, count: int = 10) -> Answers:
        """Finds the likeliest new heads, as `new_tails` finds tails.

        Examples:
            >>> import fmgnn_fast
            >>> embedding = fmgnn_fast.embed(triples=[("cat", "eats", "fish")], epochs=1)
            >>> embedding.new_heads([0], [1], count=1).indices
            tensor([[1]])
        """
        kinds, starts = self._numbers(relations=relations, tails=tails)
        return self._new_answers(starts, 2 * kinds + _FOR_HEADS, count)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the entities in a disc, with the training triples as geodesics.

        Args:
            path: a file whose name ends in `.png`, `.svg` or `.pdf`.

        Examples:
            >>> import tempfile, fmgnn_fast
            >>> embedding = fmgnn_fast.embed(triples=[("cat", "eats", "fish")], epochs=1)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     embedding.plot(f"{folder}/disc.svg")
        """
        from fmgnn_fast.app.embed import picture  # loads Matplotlib

        edges = torch.tensor(self.known.numbers[::2, : self._trained])
        factors = [(self.points, self._scorer.k)]
        picture.draw(factors, edges, self.known.ids, path, False, self._division)

    @cached_property
    def _facts(self) -> Facts:
        return Facts(self.known.numbers, len(self.known.ids), self._division)

    def _new_answers(self, starts: np.ndarray, directions: np.ndarray, count: int) -> Answers:
        total = len(self.known.ids)
        count = min(limits.as_count("count", count), total)
        nodes_to_search(torch.tensor(starts), total, count)
        return Answers(*self._scorer.top(starts, directions, count, self._facts))

    def _numbers(self, **given: Any) -> list[np.ndarray]:
        """Checks row numbers, and returns them as vectors of one length."""
        vectors = []
        for name, value in given.items():
            rows = np.atleast_1d(value.cpu().numpy() if isinstance(value, Tensor) else value)
            listed = "relations" if name == "relations" else "ids"
            if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
                raise ValueError(f"{name} must be a vector of row numbers of `{listed}`")
            total = len(getattr(self.known, listed))
            if len(outside := rows[(rows < 0) | (rows >= total)]):
                raise IndexError(f"{name} must be in the range [0, {total}), got {outside[0]}")
            vectors.append(rows.astype(np.int64))
        if len({len(rows) for rows in vectors} - {1}) > 1:
            lengths = [len(rows) for rows in vectors]
            raise ValueError(f"{' and '.join(given)} must have one length, got {lengths}")
        return [rows.copy() for rows in np.broadcast_arrays(*vectors)]

    def _pack(self) -> Packed:
        tensors = self._scorer.tables._asdict()
        tensors["triples"] = torch.tensor(self.known.numbers, dtype=torch.int32)
        if self._former.size:
            tensors["former"] = torch.tensor(self._former, dtype=torch.int32)
        content, of_names = _pack_names(self.known, self.scores)
        return content, tensors | of_names

    @classmethod
    def _opened(cls, saved: Saved, device: torch.device, division: Division) -> Self:
        """Reads a saved embedding, of whose entities and triples each process takes its share."""
        content, tensors = saved.read(lambda name: name in _BY_ENTITY, by_columns=_BY_TRIPLE)
        with saved.slot.parsing():
            return division.each(partial(cls._unpack, content, tensors, device, division))

    @classmethod
    def _unpack(
        cls,
        content: dict[str, Any],
        tensors: dict[str, Tensor],
        device: torch.device,
        division: Division = ALONE,
    ) -> Self:
        scores, count = dict(content["scores"]), len(tensors["ids.offsets"]) - 1
        ids, relations = id_arrays.unpack(tensors, count), id_arrays.texts(content["relations"])
        dim, triples = Space.parse(scores["space"]).dim, tensors["triples"].long()
        shapes = (count, dim), (count, 1), (2 * len(relations), 4 * dim)
        for name, shape in zip(Tables._fields, shapes, strict=True):
            x = tensors[name]
            own = (division.size(count), shape[1]) if name in _BY_ENTITY else shape
            if x.shape != own or x.dtype != torch.float32 or not x.isfinite().all():
                raise ValueError(f"{name} is not a finite table of shape {list(shape)}")
        former = tensors.get("former", triples[:, :0]).long()
        both = torch.hstack([triples, former])
        limits.as_index_pairs("triples", both[::2], count)
        limits.as_index_pairs("the triples' relations", both[[1, 1]], len(relations))
        k, weight = float(scores["curvature"]), float(scores["prior_weight"])
        if not (-math.inf < k <= 0 and math.isfinite(weight)):
            raise ValueError(f"the curvature is {k}, and the prior's weight {weight}")
        tables = Tables(*(tensors[name].to(device) for name in Tables._fields))
        known = Triples(ids, relations, triples.numpy(), [*map(str, content["header"])])
        trained = division.size(limits.as_count("triples", scores["triples"]))
        scorer = Scorer(tables, k, known.numbers[:, :trained], weight, division)
        return cls(known, trained, scorer, scores, former.numpy(), division)


class DividedEmbedding(NamedTuple):
    """What each of the processes that made an embedding has of it. The methods are collective."""

    graph: KnowledgeGraph
    scorer: Scorer
    scores: dict[str, Any]

    def pack(self) -> Writable:
        """Returns what `TripleEmbedding._pack` would."""
        content, of_names = _pack_names(self.graph, self.scores)
        return content, {**self._tensors(torch.int32), **of_names}

    def whole(self) -> TripleEmbedding:
        """Gives every process the embedding, on the CPU. Its large tables are mapped files."""
        graph, scorer, trained = self.graph, self.scorer, self.scores["triples"]
        tensors = self._tensors(torch.long).items()
        *tables, triples = (shared_folder.whole(graph.division, x).cpu() for _, x in tensors)
        known = Triples(graph.ids, graph.relations, triples.numpy(), graph.header)
        scorer = Scorer(Tables(*tables), scorer.k, known.numbers[:, :trained], scorer.prior_weight)
        return TripleEmbedding(known, trained, scorer, self.scores)

    def _tensors(self, of_triples: torch.dtype) -> Tensors:
        division, (vectors, biases, moves) = self.graph.division, self.scorer.tables
        return {
            "vectors": division.sliced(vectors),
            "biases": division.sliced(biases),
            "moves": moves,
            "triples": shares.sliced([*self.graph.parts.values()], division, of_triples),
        }


def _pack_names(named: Triples | KnowledgeGraph, scores: dict[str, Any]) -> Packed:
    content = {"relations": named.relations.to_pylist(), "header": list(named.header)}
    return content | {"scores": scores}, id_arrays.pack(named.ids)
