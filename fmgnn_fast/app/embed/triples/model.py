"""RotH (Chami et al., 2020) with a scaling for each direction, and its scores of all entities."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.triples import shares
from fmgnn_fast.app.embed.triples.facts import Facts
from fmgnn_fast.app.files import heap
from fmgnn_fast.app.processes.division import ALONE, Division

_QUERIES_AT_ONCE = 512  # this bounds the list of their known answers
# An entity without a training triple lies at the origin, which is nearer to a query than most
# trained entities are. Nothing speaks for it as an answer, so it comes after all of those.
_BIAS_OF_UNSEEN = -1e6


class Tables(NamedTuple):
    vectors: Tensor  # [N, d]: the entities, as tangent vectors at the origin
    biases: Tensor  # [N, 1]
    moves: Tensor  # [2R, 4d]: each direction's scale, rotation, and shifts before and after it


def query_points(vectors: Tensor, moves: Tensor, k: float) -> Tensor:
    """Returns `Rot(exp0(scale · v) ⊕ exp0(before)) ⊕ exp0(after)` for each row."""
    scale, rotation, before, after = moves.chunk(4, -1)
    return ops.rotate_and_translate(scale * vectors, rotation, before, after, k)


class Group(NamedTuple):
    """Queries of one direction, which therefore share the bias of each answer."""

    rows: np.ndarray
    direction: int
    points: Tensor
    bias: Tensor


class Scorer:
    """The score of an answer is `bias + prior_weight · count_prior - dist(query, answer)²`.

    Queries are NumPy arrays, and results come back on the CPU.

    With a division it takes this process's share of the triples and of the entities, and all the
    moves. All processes must then give it the same queries, and all get the whole results, but for
    `all_scores`, which covers their own entities.
    """

    def __init__(
        self,
        tables: Tables,
        k: float,
        triples: np.ndarray,
        prior_weight: float,
        division: Division = ALONE,
    ) -> None:
        self.tables, self.k, self.prior_weight = tables, k, prior_weight
        self._triples, self._division = triples, division

    def all_scores(self, starts: np.ndarray, directions: np.ndarray) -> Tensor:
        vectors = self.tables.vectors
        scores = torch.empty(len(starts), len(vectors), dtype=vectors.dtype)
        for group in self._groups(starts, directions):
            scores[group.rows] = ops.entity_scores(group.points, vectors, self.k, group.bias).cpu()
        return scores

    def scores(self, starts: np.ndarray, directions: np.ndarray, answers: np.ndarray) -> Tensor:
        vectors = self.tables.vectors
        scores = torch.empty(len(starts), dtype=vectors.dtype)
        for group in self._groups(starts, directions):
            lookup = self._division.look_up(self._on_device(answers[group.rows]))
            squares = ops.entity_sqdist(group.points, lookup.fetch(vectors), self.k)
            scores[group.rows] = (lookup.fetch(group.bias) - squares).cpu()
        return scores

    def ranks(self, queries: np.ndarray, known: Facts, candidates: int) -> Tensor:
        """Ranks the answers of `queries [3, Q]` among the first entities, less known answers."""
        starts, directions, answers = queries
        ranks, own = torch.empty(len(starts)).double(), self._division.size(candidates)
        vectors = self.tables.vectors[:own]
        if not self._division.is_alone:
            _ = self._facts  # sorting them takes much room, and is over before the copy is made
            heap.trim_if_grown()
            vectors = F.pad(vectors, (0, 0, 0, _QUERIES_AT_ONCE))
        rank = self._ranks_alone if self._division.is_alone else self._ranks_together
        for group in self._groups(starts, directions):
            exclude = self._on_device(known.answers(starts[group.rows], group.direction))
            found = rank(group, self._on_device(answers[group.rows]), vectors, exclude)
            ranks[group.rows] = found.cpu().double()
        return ranks

    def top(
        self, starts: np.ndarray, directions: np.ndarray, count: int, known: Facts
    ) -> tuple[Tensor, Tensor]:
        """Returns the best answers that are not known and their scores, both `[Q, count]`."""
        vectors, shape = self.tables.vectors, (len(starts), count)
        best, scores = torch.empty(shape, dtype=torch.long), torch.empty(shape, dtype=vectors.dtype)
        own = min(count, len(vectors))
        for group in self._groups(starts, directions):
            exclude = self._on_device(known.answers(starts[group.rows], group.direction))
            found = ops.top_entities(
                group.points, vectors, self.k, own, group.bias, exclude=exclude
            )
            merged = found if self._division.is_alone else self._merged(group, *found)
            best[group.rows], scores[group.rows] = (x[:, :count].cpu() for x in merged)
        return best, scores

    def _merged(self, group: Group, places: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the best answers of all processes, in the order that `top_entities` has.

        That goes by the scores in float64, which still differ where the rounded ones are equal,
        and then by the entities' numbers.
        """
        places, division = places.T, self._division
        vectors, bias = self.tables.vectors[places].double(), group.bias[places].double()
        costs = ops.entity_sqdist(group.points.double(), vectors, self.k) - bias
        own = division.row(places).masked_fill(places < 0, -1), scores.T, costs
        entities, scores, costs = (division.joined(x.cpu()).T for x in own)
        order = torch.from_numpy(np.lexsort((entities, costs, entities < 0)))
        return entities.gather(1, order), scores.gather(1, order)

    def _ranks_alone(
        self, group: Group, answers: Tensor, vectors: Tensor, exclude: Tensor
    ) -> Tensor:
        bias = group.bias[: len(vectors)]
        return ops.entity_ranks(group.points, vectors, self.k, answers, bias, exclude=exclude)

    def _ranks_together(
        self, group: Group, answers: Tensor, vectors: Tensor, exclude: Tensor
    ) -> Tensor:
        """Each process counts its own entities that beat an answer, and the counts add up.

        The answers are copied into spare rows at the end of `vectors`. That count is then the rank
        among all rows, less the rank among the copies. An answer's own row is among the excluded.
        """
        own, lookup = len(vectors) - _QUERIES_AT_ONCE, self._division.look_up(answers)
        copies, biases = lookup.fetch(self.tables.vectors), lookup.fetch(group.bias)
        vectors = vectors[: own + len(copies)]
        vectors[own:] = copies
        places = torch.arange(len(copies), device=copies.device)
        bias = torch.cat([group.bias[:own], biases])
        in_all = ops.entity_ranks(
            group.points, vectors, self.k, own + places, bias, exclude=exclude
        )
        in_copies = ops.entity_ranks(group.points, copies, self.k, places, biases)
        return 1 + self._division.total(in_all.double() - in_copies)

    @cached_property
    def _facts(self) -> Facts:
        entities = int(shares.total(len(self.tables.vectors), self._division))
        return Facts(self._triples, entities, self._division)

    def _prior(self, direction: int) -> np.ndarray:
        prior = self.prior_weight * self._facts.count_prior(direction)
        return np.where(self._facts.is_seen, prior, _BIAS_OF_UNSEEN)

    def _groups(self, starts: np.ndarray, directions: np.ndarray) -> Iterator[Group]:
        vectors, biases, moves = self.tables
        order = np.argsort(directions, kind="stable")
        present, firsts = np.unique(directions[order], return_index=True)
        for direction, own in zip(present.tolist(), np.split(order, firsts)[1:], strict=True):
            heap.trim_if_grown()
            bias = biases[:, 0] + self._on_device(self._prior(direction)).to(biases.dtype)
            for rows in np.split(own, range(_QUERIES_AT_ONCE, len(own), _QUERIES_AT_ONCE)):
                asking = self._division.fetch(vectors, self._on_device(starts[rows]))
                yield Group(rows, direction, query_points(asking, moves[direction], self.k), bias)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.tables.vectors.device)


class Frequencies(Scorer):
    """The cheap baseline: an answer's score is how often it answers this direction in training."""

    def __init__(
        self,
        triples: np.ndarray,
        entities: int,
        relations: int,
        device: torch.device,
        division: Division = ALONE,
    ) -> None:
        own = division.size(entities)
        shapes = (own, 2), (own, 1), (2 * relations, 8)
        nothing = Tables(*(torch.zeros(shape, device=device) for shape in shapes))
        super().__init__(nothing, 0.0, triples, 1.0, division)

    def _prior(self, direction: int) -> np.ndarray:
        return self._facts.counts(direction)
