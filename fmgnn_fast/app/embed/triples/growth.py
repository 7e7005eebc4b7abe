"""New entities and relations in a knowledge graph whose others have their vectors."""

import logging
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.draws import to_tensor
from fmgnn_fast.app.embed.growth.start import Matching, Start, are_among, check_shared, typical
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.triples.facts import both_directions, with_new_name
from fmgnn_fast.app.embed.triples.model import Scorer, Tables, query_points
from fmgnn_fast.app.embed.triples.order import Order
from fmgnn_fast.app.embed.triples.result import TripleEmbedding
from fmgnn_fast.app.embed.triples.sources import KnowledgeGraph, with_some_held_out
from fmgnn_fast.app.embed.triples.training import Completion, Recipe, Trained
from fmgnn_fast.app.files.id_arrays import Triples

# These were tuned on the validation triples of a part of WN18RR.
_EPOCHS_OF_NEW, _PULL_OF_NEW = 0.2, 0.25  # these four are beside those of a run from nothing
_EPOCHS_OF_ALL, _RATE_OF_ALL = 0.25, 0.6
_LEAST_STEPS, _MOST_GUESSES = 100, 2**20

_log = logging.getLogger("fmgnn_fast")


class Inheritance:
    """What a grown knowledge graph takes over from its start, in the graph's own numbers.

    Attributes:
        tables: the old rows, and zeros for names that the start lacks.
        learned: `[3, T]`, the triples that the start, or a start of its own, was trained on.
    """

    def __init__(self, graph: KnowledgeGraph, start: Start[TripleEmbedding]) -> None:
        old, self.move_old, self._scores = start.old, start.move_old, start.scores
        self._entities = Matching(old.known.ids, graph.ids, "entities")
        self._relations = Matching(old.known.relations, graph.relations, "relations")
        self.k, self.prior_weight = old._scorer.k, old._scorer.prior_weight
        vectors, biases, moves = old._scorer.tables
        moves = self._relations.carried(moves.view(len(moves) // 2, -1)).view(-1, moves.shape[1])
        self.tables = Tables(self._entities.carried(vectors), self._entities.carried(biases), moves)

        self._known, self._trained = self._renumbered(old.known.numbers), old._trained
        learned = np.hstack([old.known.numbers[:, : old._trained], old._former])
        # A name that was only in `valid` or `test` has never been trained, and so is still new.
        self._has_vector = np.isin(self._entities.rows, learned[::2])
        self._has_moves = np.isin(self._relations.rows, learned[1])
        renumbered = self._renumbered(learned)
        self.learned = renumbered[:, (renumbered >= 0).all(0)]
        trainable = self._has_vector[graph.parts["triples"][::2]]
        check_shared(trainable, old.known.ids, graph.ids, "entities")
        start.check_gone(self._entities.places[np.unique(learned[::2])] < 0, "entities")
        start.check_gone(self._relations.places[np.unique(learned[1])] < 0, "relations")

    def without_leaks(self, graph: KnowledgeGraph) -> KnowledgeGraph:
        """Moves the triples that the start has learned out of `valid` and `test`, to training."""
        parts, repeats = dict(graph.parts), dict(graph.repeats)
        for part in [*parts][1:]:
            if not (is_learned := are_among(parts[part], self.learned)).any():
                continue
            if is_learned.all():
                raise ValueError(f"start was trained on all of {part}: it must hold other triples")
            _log.warning(
                f"Warning: start was trained on {is_learned.sum():,} triples of {part}, which "
                "would flatter its scores, so they count as training triples."
            )
            parts["triples"] = np.hstack([parts["triples"], parts[part][:, is_learned]])
            parts[part] = parts[part][:, ~is_learned]
            repeats[part] += int(is_learned.sum())
        return graph._replace(parts=parts, repeats=repeats)

    def with_some_held_out(self, graph: KnowledgeGraph, seed: int) -> KnowledgeGraph:
        """Holds out what the start did, and the usual share of the triples it has not learned."""
        triples, count = graph.parts["triples"], 0
        if self._scores["held_out"]:
            count = self._scores["valid"]["triples"]
        again = are_among(triples, self._known[:, self._trained : self._trained + count])
        return with_some_held_out(graph, seed, again, ~again & ~are_among(triples, self.learned))

    def is_new(self, triples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Says of each entity, and of each relation, whether these triples are its first."""
        entities, relations = (np.zeros_like(x) for x in (self._has_vector, self._has_moves))
        entities[triples[::2]] = relations[triples[1]] = True
        return entities & ~self._has_vector, relations & ~self._has_moves

    def changes(self, graph: KnowledgeGraph) -> dict[str, Any]:
        """Returns the report's entries about the start."""
        known, (entities, relations) = graph.known(), self.is_new(graph.parts["triples"])
        before = {part: self._scores[part] for part in ("valid", "test")}
        return {
            "new_entities": int(entities.sum()),
            "gone_entities": self._entities.gone,
            "new_relations": int(relations.sum()),
            "gone_relations": self._relations.gone,
            "new_triples": int((~are_among(known.numbers, self._known)).sum()),
            "gone_triples": int((~are_among(self._known, known.numbers)).sum()),
            "moved_old": self.move_old,
            "before": {part: found and {"mrr": found["mrr"]} for part, found in before.items()},
        }

    def result(
        self, graph: KnowledgeGraph, scorer: Scorer, report: dict[str, Any]
    ) -> TripleEmbedding:
        """Brings the old names to the front."""
        entities, relations = self._entities.order, self._relations.order
        places = np.argsort(entities), np.argsort(relations)
        trained, (vectors, biases, moves) = graph.parts["triples"], scorer.tables
        directions = (2 * relations[:, None] + np.arange(2)).ravel()
        tables = Tables(vectors[entities], biases[entities], moves[directions])
        numbers, count = _mapped(graph.known().numbers, *places), trained.shape[1]
        known = Triples(graph.ids.take(entities), graph.relations.take(relations), numbers)
        scorer = Scorer(tables, scorer.k, numbers[:, :count], scorer.prior_weight)
        former = _mapped(self.learned[:, ~are_among(self.learned, trained)], *places)
        return TripleEmbedding(known._replace(header=graph.header), count, scorer, report, former)

    def _renumbered(self, triples: np.ndarray) -> np.ndarray:
        return _mapped(triples, self._entities.places, self._relations.places)


class GrownCompletion(Completion):
    """A `Completion` that begins at given tables.

    With `is_new`, which says that of each entity and each relation, only the new ones move.
    """

    def __init__(
        self,
        triples: np.ndarray,
        tables: Tables,
        k: float,
        is_new: tuple[np.ndarray, np.ndarray] | None,
        epochs: int | None,
        device: torch.device,
    ) -> None:
        self._given, self._k, self._is_new = tables, k, is_new
        self._asked = triples if is_new is None else triples[:, _bearing_on(triples, is_new)]
        self._epochs = epochs
        sizes = len(tables.vectors), len(tables.moves) // 2
        super().__init__(triples, *sizes, None, device, self._asked)
        self._masks = is_new and [to_tensor(x, device) for x in (is_new[0], is_new[1].repeat(2))]

    def _recipe_for(self, queries: int, entities: int, epochs: int | None) -> Recipe:
        whole, asked = Recipe.suited_to(queries, entities, None), 2 * self._asked.shape[1]
        batch = min(whole.batch, max(asked // 4, 16))
        per_epoch = math.ceil(asked / batch)
        share = _EPOCHS_OF_NEW if self._is_new else _EPOCHS_OF_ALL
        epochs = self._epochs or math.ceil(max(share * whole.epochs, _LEAST_STEPS / per_epoch))
        if not self._is_new:
            rates = _RATE_OF_ALL * whole.rate, _RATE_OF_ALL * whole.relation_rate
            return Recipe(batch, per_epoch, epochs, whole.pull, *rates)
        rates = whole.rate, Recipe.rate_of_relations(whole.rate, epochs * per_epoch)
        return Recipe(batch, per_epoch, epochs, _PULL_OF_NEW * whole.pull, *rates)

    def start(self, space: Space, random: np.random.Generator, device: torch.device) -> Trained:
        """A new entity begins where old neighbours point, with the usual bias of its degree."""
        tables = Tables(*(x.cpu().clone() for x in self._given))
        if self._is_new is not None:
            entities, relations = self._is_new
            directions, blank = relations.repeat(2), self._first_tables(space.dim, random)
            tables.moves[directions] = blank.moves[directions]
            guesses = self._guesses(tables, ~entities, ~directions, random)
            tables.vectors[entities] = blank.vectors[entities] + guesses[entities]
            degrees = np.bincount(self._triples[::2].ravel(), minlength=len(entities))
            is_old = (degrees > 0) & ~entities
            biases = typical(tables.biases.numpy()[is_old, 0], degrees[is_old], degrees[entities])
            tables.biases[entities, 0] = torch.tensor(biases, dtype=torch.float32)
        order = Order(self._query_count, random, device)
        tables = Tables(*(to_tensor(x, device) for x in tables))
        trained = Trained(tables, self._k, self.recipe, order)
        if self._is_new:  # in these batches a new entity is the answer too often to learn its bias
            trained.groups[1]["lr"] = 0.0
        return trained

    def finish(self, points: Trained) -> Tables:
        found = super().finish(points)
        if not self._masks:
            return found
        entities, directions = (mask[:, None] for mask in self._masks)
        pairs = zip(found, self._given, (entities, entities, directions), strict=True)
        return Tables(*(x.where(is_new, to_tensor(old, x.device)) for x, old, is_new in pairs))

    def _look_up(self, points: Trained, entities: Tensor, directions: Tensor) -> list[Tensor]:
        """An old row gets a gradient of zero, with which Adam leaves it in its place."""
        found = super()._look_up(points, entities, directions)
        if not self._masks:
            return found
        of_entities = self._masks[0][entities]
        masks = of_entities, of_entities, self._masks[1][directions]
        return [x.where(mask[:, None], x.detach()) for x, mask in zip(found, masks, strict=True)]

    def _guesses(
        self,
        tables: Tables,
        has_vector: np.ndarray,
        has_moves: np.ndarray,
        random: np.random.Generator,
    ) -> Tensor:
        """For each entity, the mean of the old queries that it answers, or 0 if there are none."""
        queries = both_directions(self._asked)
        usable = np.flatnonzero(has_vector[queries[0]] & has_moves[queries[1]])
        starts, directions, answers = queries[:, random.permutation(usable)[:_MOST_GUESSES]]
        points = query_points(tables.vectors[starts], tables.moves[directions], self._k)
        sums = torch.zeros_like(tables.vectors)
        sums.index_add_(0, torch.tensor(answers), ops.logmap0(points, self._k))
        return sums / torch.tensor(np.bincount(answers, minlength=len(sums)).clip(1))[:, None]


def _bearing_on(triples: np.ndarray, is_new: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Chooses the triples that have a new name, and as many of their entities' other triples.

    Those keep a new entity from taking the place of an old answer.
    """
    has_new = with_new_name(triples, is_new)
    is_near = np.isin(triples[::2], triples[::2, has_new]).any(0) & ~has_new
    others = np.random.default_rng(0).permutation(np.flatnonzero(is_near))[: has_new.sum()]
    return np.append(np.flatnonzero(has_new), others)


def _mapped(triples: np.ndarray, entities: np.ndarray, relations: np.ndarray) -> np.ndarray:
    return np.stack([entities[triples[0]], relations[triples[1]], entities[triples[2]]])
