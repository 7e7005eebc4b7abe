"""Filtered ranks of the held-out triples, over both ends, and the report's figures of them."""

from typing import Any

import numpy as np

from fmgnn_fast.app.embed.triples import shares
from fmgnn_fast.app.embed.triples.facts import Facts, both_directions, with_new_name
from fmgnn_fast.app.embed.triples.model import Scorer
from fmgnn_fast.app.embed.triples.sources import KnowledgeGraph

Metrics = dict[str, float]

_PRIOR_WEIGHTS = (0.0, 0.5, 1.0)
_UNVALIDATED_PRIOR_WEIGHT = 0.5


class Judge:
    """Ranks each held-out part. Validation knows nothing of the test: no triple, and no entity.

    Every process asks all the queries, of its own entities.
    """

    def __init__(self, graph: KnowledgeGraph) -> None:
        self._graph = graph
        self._parts: dict[str, tuple[np.ndarray, Facts, int]] = {}
        self._held_out: dict[str, np.ndarray] = {}
        known, division = graph.parts["triples"], graph.division
        for part in ("valid", "test"):
            if part in graph.parts:
                known = np.hstack([known, graph.parts[part]])
                whole = shares.at(graph.parts[part], np.arange(graph.count(part)), division)
                candidates = int(shares.total(known[::2].max(initial=0), division, "max")) + 1
                facts = Facts(known, len(graph.ids), division)
                self._held_out[part] = whole
                self._parts[part] = both_directions(whole), facts, candidates

    def counts(self, part: str) -> dict[str, int] | None:
        """Says how many triples of a part are scored, and how many of those have an unseen name."""
        if part not in self._parts:
            return None
        triples, (entities, relations) = self._held_out[part], self._graph.occurrences()
        return {
            "triples": triples.shape[1],
            "with_unseen_entity": int((entities[triples[::2]] == 0).any(0).sum()),
            "with_unseen_relation": int((relations[triples[1]] == 0).sum()),
            "repeats": self._graph.repeats[part],
        }

    def metrics(self, scorer: Scorer) -> dict[str, Metrics]:
        return {part: self._metrics_of(part, scorer) for part in self._parts}

    def tune_and_score(self, scorer: Scorer) -> dict[str, Any]:
        """Sets the scorer's prior weight to the best on validation, and returns its figures."""

        def validated(weight: float) -> float:
            scorer.prior_weight = weight
            return self._metrics_of("valid", scorer)["mrr"]

        scorer.prior_weight = 0.0
        alone = self.metrics(scorer)
        has_valid = "valid" in self._parts
        best = max(_PRIOR_WEIGHTS, key=validated) if has_valid else _UNVALIDATED_PRIOR_WEIGHT
        scorer.prior_weight = best
        found = self.metrics(scorer)
        parts = {part: found[part] | {"without_prior": alone[part]} for part in found}
        return {"prior_weight": best, **parts}

    def score_apart(self, scorer: Scorer, is_new: tuple[np.ndarray, np.ndarray]) -> dict[str, Any]:
        """Keeps the scorer's prior weight. Triples with a `new` name are also scored apart."""
        weight, scorer.prior_weight = scorer.prior_weight, 0.0
        alone, scorer.prior_weight = self.metrics(scorer), weight
        found: dict[str, Any] = {"prior_weight": weight}
        for part, arguments in self._parts.items():
            ranks = scorer.ranks(*arguments).numpy().reshape(2, -1)
            has_new = with_new_name(self._held_out[part], is_new)
            found[part] = {**_metrics(ranks), "without_prior": alone[part]}
            for name, some in ("new", ranks[:, has_new]), ("old", ranks[:, ~has_new]):
                count = some.shape[1]
                found[part][name] = {"triples": count, **_metrics(some)} if count else None
        return found

    def _metrics_of(self, part: str, scorer: Scorer) -> Metrics:
        return _metrics(scorer.ranks(*self._parts[part]).numpy())


def _metrics(ranks: np.ndarray) -> Metrics:
    hits = {f"hits_at_{top}": float(np.mean(ranks <= top)) for top in (1, 3, 10)}
    return {"mrr": float(np.mean(1 / ranks)), **hits, "mean_rank": float(ranks.mean())}
