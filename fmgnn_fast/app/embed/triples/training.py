"""The recipe, which follows from a graph's size and density, and the loss of one batch."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from fmgnn_fast import ops
from fmgnn_fast.app.embed.draws import Draws, to_tensor
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.triples import shares
from fmgnn_fast.app.embed.triples.facts import both_directions
from fmgnn_fast.app.embed.triples.model import Tables, query_points
from fmgnn_fast.app.embed.triples.order import Order
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.processes.sliced import spans

# It is fixed, since the training loss drives a learned one to 0, for no gain in the ranks.
CURVATURE = -0.3

_CANDIDATES = 1024
_VISITS = 250  # how often the average entity is asked about, over the whole run
_LEAST_STEPS, _LEAST_EPOCHS, _MOST_QUERIES, _LEAST_EPOCHS_IF_LARGE = 1_000, 24, 30_000_000, 8
_RELATION_REACH = 20.0  # the relations' rate, times the number of steps
_START_SCALE = 1e-3
_SELF_MARGIN = 2.0  # a query's own entity lies near it, and must lose to the answer by this much
_NO_MOMENTUM = (0.0, 0.999)  # a row that few batches touch would follow a stale one


class Recipe(NamedTuple):
    batch: int
    steps_per_epoch: int
    epochs: int
    pull: float  # the weight of the answer's squared distance in the loss
    rate: float  # the length of an entity's step in the tangent space
    relation_rate: float

    @classmethod
    def suited_to(cls, queries: int, entities: int, epochs: int | None) -> "Recipe":
        """A sparse graph needs more epochs, and more pull, to bring related entities together."""
        density = queries / entities
        batch = max(min(max(queries // 16, 64), 1024), min(queries // 2048, 8192))
        per_epoch = math.ceil(queries / batch)
        wanted = max(_VISITS / density, _LEAST_EPOCHS, _LEAST_STEPS / per_epoch)
        affordable = max(_MOST_QUERIES / queries, _LEAST_EPOCHS_IF_LARGE)
        epochs = epochs or math.ceil(min(wanted, affordable))
        rate = 0.22 / density**0.25
        relation_rate = cls.rate_of_relations(rate, epochs * per_epoch)
        return cls(batch, per_epoch, epochs, 0.3 / density**0.3, rate, relation_rate)

    @staticmethod
    def rate_of_relations(rate: float, steps: int) -> float:
        """Every batch moves the relations, so they take small steps, unless the run is short."""
        return min(max(rate / 48, _RELATION_REACH / steps), rate / 2)


class Trained:
    """The tables as parameters, the optimiser's group for each, and an order of the queries."""

    def __init__(self, tables: Tables, k: float, recipe: Recipe, order: Order) -> None:
        self.tables, self.k, self.order = Tables(*map(Parameter, tables)), k, order
        vectors, biases, moves = self.tables
        # With a curvature, Adam scales a row as a whole. At 0 its steps are half of the rate.
        self.groups = [
            {"params": [vectors], "lr": 2 * recipe.rate, "betas": _NO_MOMENTUM, "curvature": 0.0},
            {"params": [biases], "lr": recipe.rate / 2, "betas": _NO_MOMENTUM},
            {"params": [moves], "lr": recipe.relation_rate, "betas": (0.9, 0.999)},
        ]


class Completion:
    """What a `Descent` minimises: the softmax loss of each answer, and a pull towards it.

    The entities are sorted by degree and cut into strata, which are smaller where the degrees are
    high. A step draws one candidate from each, and counts it once for each member. That estimates
    the softmax over all entities, and is that softmax on a small graph.

    The batches come from the triples that are `asked`, by default from all.

    With a division, a process has its share of the triples and of each table. It takes those of a
    batch's queries that come from its own triples, and fetches the rows that they need.
    """

    def __init__(
        self,
        triples: np.ndarray,
        entities: int,
        relations: int,
        epochs: int | None,
        device: torch.device,
        asked: np.ndarray | None = None,
        division: Division = ALONE,
    ) -> None:
        self._triples, self._relations, self._division = triples, relations, division
        queries = both_directions(triples if asked is None else asked)
        self._query_count = shares.count(queries, division)
        degrees = shares.occurrences(triples[::2], entities, division)
        self._is_seen = degrees > 0
        members = np.argsort(-degrees, kind="stable")[: self._is_seen.sum()].astype(np.int32)
        self.recipe = self._recipe_for(2 * shares.count(triples, division), len(members), epochs)
        sizes = _stratum_sizes(np.sqrt(degrees[members]))
        strata = np.zeros(entities, np.int32)
        strata[members] = np.repeat(np.arange(len(sizes)), sizes)
        arrays = queries.T.copy(), members, strata, sizes, np.cumsum(sizes) - sizes
        self._queries, self._members, self._strata, self._sizes, self._firsts = (
            to_tensor(array, device) for array in arrays
        )
        # A step's table holds the answers, and then the candidates.
        self._places = torch.arange(self.recipe.batch + len(sizes), device=device)
        self._log_sizes = F.pad(self._sizes.float().log(), (self.recipe.batch, 0))

    def start(self, space: Space, random: np.random.Generator, device: torch.device) -> Trained:
        tables = Tables(*(to_tensor(x, device) for x in self._first_tables(space.dim, random)))
        order = Order(self._query_count, random, device)
        return Trained(tables, 0.0 if space.is_flat else CURVATURE, self.recipe, order)

    def phase(self, progress: float) -> None:
        return None

    def find_gradients(self, points: Trained, draws: Draws, phase: Any) -> Tensor:
        whole, k = self.recipe.batch, points.k
        chosen = points.order.at((draws.step_number() - 1) * whole + self._places[:whole])
        starts, directions, answers = self._queries.index_select(0, self._own(chosen)).unbind(1)
        batch = len(starts)
        offsets = torch.as_tensor(draws.uniform(len(self._sizes))) * self._sizes
        candidates = self._members[self._firsts + offsets.long()]
        # An answer that was drawn takes its candidate's place, so that it is not its own rival.
        strata = self._strata[answers]
        places = torch.where(candidates[strata] == answers, batch + strata, self._places[:batch])

        entities = torch.cat([starts, answers, candidates])
        vectors, biases, moves = self._look_up(points, entities, directions)
        queries = query_points(vectors[:batch], moves, k)
        biases = biases.squeeze(1)
        losses = ops.entity_loss(
            queries,
            vectors[batch:],
            k,
            places,
            biases[batch:] + self._log_sizes[whole - batch :],
            candidates=self._places[batch : batch + len(candidates)],
            reduction="none",
        )
        squares = ops.entity_sqdist(queries, vectors[: 2 * batch].unflatten(0, (2, batch)), k)
        of_start, of_answer = biases[: 2 * batch].view(2, batch) - squares
        lead = (of_start - of_answer + _SELF_MARGIN).masked_fill(starts == answers, -math.inf)
        loss = (torch.logaddexp(losses, lead) + self.recipe.pull * squares[1]).sum()
        loss.backward()
        return loss

    def finish(self, points: Trained) -> Tables:
        """Returns this process's entities, and all the moves."""
        vectors, biases, moves = (x.detach() for x in points.tables)
        failures = sum(not x.isfinite().all() for x in (vectors, biases, moves))
        if shares.total(failures, self._division):
            raise FloatingPointError("the embedding did not stay finite: try another seed")
        return Tables(
            vectors, biases, self._division.fetch(moves, torch.arange(2 * self._relations))
        )

    def _own(self, chosen: Tensor) -> Tensor:
        """Returns the rows of `_queries` for those of the chosen queries that this process has."""
        if (division := self._division).is_alone:
            return chosen
        count = self._query_count // 2
        backwards, triples = chosen // count, chosen % count
        rows = backwards * division.size(count) + division.place(triples)
        return rows[division.owner(triples) == division.rank]

    def _recipe_for(self, queries: int, entities: int, epochs: int | None) -> Recipe:
        return Recipe.suited_to(queries, entities, epochs)

    def _first_tables(self, dim: int, random: np.random.Generator) -> Tables:
        """Every direction starts as the identity, but for those of a symmetric relation.

        Those turn some planes by half a circle, which swaps two entities. Descent does not find
        that from the identity, which cannot tell a partner from any other neighbour.
        """
        division, entities = self._division, len(self._is_seen)
        vectors = np.empty((division.size(entities), dim), np.float32)
        for first, end in spans((entities, dim), torch.float32):  # each process draws all the rows
            rows, is_seen = np.zeros((end - first, dim), np.float32), self._is_seen[first:end]
            rows[is_seen] = _START_SCALE * random.standard_normal((is_seen.sum(), dim), np.float32)
            vectors[division.size(first) : division.size(end)] = rows[division.own_from(first)]
        moves = np.zeros((self._relations, 2, 4, dim), np.float32)
        moves[:, :, 0] = moves[:, :, 1, ::2] = 1
        is_symmetric = _are_symmetric(self._triples, self._relations, division)
        moves[is_symmetric, :, 1, : math.ceil(3 * dim / 8)] *= -1
        arrays = (
            vectors,
            np.zeros_like(vectors[:, :1]),
            moves.reshape(-1, 4 * dim)[division.own].copy(),
        )
        return Tables(*map(torch.as_tensor, arrays))

    def _look_up(self, points: Trained, entities: Tensor, directions: Tensor) -> list[Tensor]:
        """Returns the entities' vectors and biases, and the directions' moves."""
        of_entities, of_directions = map(self._division.look_up, (entities, directions))
        lookups = zip((of_entities, of_entities, of_directions), points.tables, strict=True)
        return [lookup.fetch(table) for lookup, table in lookups]


def _stratum_sizes(weights: np.ndarray) -> np.ndarray:
    """Cuts falling weights into runs of about equal sums, none of which is empty."""
    count, sums = min(_CANDIDATES, len(weights)), np.cumsum(weights)
    ends = [0]
    for left in range(count, 0, -1):
        taken = sums[ends[-1] - 1] if ends[-1] else 0
        end = int(np.searchsorted(sums, taken + (sums[-1] - taken) / left)) + 1
        ends.append(min(end, len(weights) - left + 1))
    return np.diff([*ends[:-1], len(weights)])


def _are_symmetric(triples: np.ndarray, relations: int, division: Division) -> np.ndarray:
    """Whether most of each relation's triples also hold the other way round."""
    heads, kinds, tails = triples
    pairs = np.stack([np.minimum(heads, tails), np.maximum(heads, tails), kinds])
    pairs = shares.sent(pairs, division.owner(pairs[0] + pairs[1]), division)
    pairs = pairs[:, np.lexsort(pairs)]
    mutual = pairs[2, 1:][~np.diff(pairs).any(0)]
    both_ways, in_all = (shares.occurrences(x, relations, division) for x in (mutual, kinds))
    return 4 * both_ways > in_all
