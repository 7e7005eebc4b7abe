"""Known triples, sorted so that the answers of a query can be looked up.

A *query* is an entity and a *direction*. Direction 2r asks for the tails of relation r, and
direction 2r + 1 for its heads, so both ends are trained and ranked by the same code.
"""

from functools import cached_property

import numpy as np

from fmgnn_fast.app.embed.triples import shares
from fmgnn_fast.app.processes.division import ALONE, Division

# An entity's count of a direction falls in the class that begins with one of these.
_COUNT_CLASSES = np.array([0, 1, 2, 3, 5, 9, 17, 65])
_COUNT_OF_NONE = 0.1  # what training makes of an entity that is never an answer


def both_directions(triples: np.ndarray) -> np.ndarray:
    """Turns triples `[3, T]` into entities, directions and answers, `[3, 2T]`."""
    heads, relations, tails = triples.astype(np.int64)
    return np.hstack([[heads, 2 * relations, tails], [tails, 2 * relations + 1, heads]])


def with_new_name(triples: np.ndarray, is_new: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Says which triples have a new name, given which entities and which relations are new."""
    return is_new[0][triples[::2]].any(0) | is_new[1][triples[1]]


class Facts:
    """A process keeps the facts whose answers are its own entities, and calls those by place."""

    def __init__(self, triples: np.ndarray, entities: int, division: Division = ALONE) -> None:
        starts, directions, answers = both_directions(triples)
        facts = np.stack([directions * entities + starts, division.place(answers)])
        owners = division.owner(answers)
        del starts, directions, answers
        facts = shares.sent(facts, owners, division)
        self._keys, self._answers = facts.take(np.argsort(facts[0]), 1)
        self._entities, self._division = entities, division

    def answers(self, starts: np.ndarray, direction: int) -> np.ndarray:
        """Returns `[2, E]`: each query's place in `starts`, beside each of its known answers."""
        keys = direction * self._entities + starts
        first, end = (np.searchsorted(self._keys, keys, side) for side in ("left", "right"))
        queries = np.repeat(np.arange(len(keys)), end - first)
        places = np.arange(len(queries)) + (end - np.cumsum(end - first))[queries]
        return np.stack([queries, self._answers[places]])

    def counts(self, direction: int) -> np.ndarray:
        """Returns how often each entity is an answer in this direction."""
        first, end = np.searchsorted(
            self._keys, np.array([direction, direction + 1]) * self._entities
        )
        return self._counted(self._answers[first:end])

    @cached_property
    def is_seen(self) -> np.ndarray:
        """Whether each entity has a triple."""
        return self._counted(self._answers) > 0

    def count_prior(self, direction: int) -> np.ndarray:
        """Returns the log of how much likelier each entity is as a new answer than as an old one.

        Training favours the entities that are answers already. But a word that has its hypernym
        seldom gets a second. Leaving out one triple at a time, as in the Good-Turing estimate,
        shows how many answers fall on entities that have n others. That is divided by the answers
        which training sees on entities with n.
        """
        counts = self.counts(direction)

        def class_of(count: np.ndarray) -> np.ndarray:
            return np.searchsorted(_COUNT_CLASSES, count, "right") - 1

        some = counts[counts > 0]
        new, old = (np.bincount(class_of(n), some, len(_COUNT_CLASSES)) for n in (some - 1, some))
        unanswered = (_COUNT_CLASSES == 0) * (self.is_seen.sum() - len(some))
        new, old, unanswered = shares.total(
            np.stack([new, old, unanswered], dtype=float), self._division
        )
        return np.log((new + 1) / (old + _COUNT_OF_NONE * unanswered + 1))[class_of(counts)]

    def _counted(self, answers: np.ndarray) -> np.ndarray:
        return np.bincount(answers, minlength=self._division.size(self._entities))
