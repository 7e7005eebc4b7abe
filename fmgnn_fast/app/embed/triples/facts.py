"""Known triples, sorted so that the answers of a query can be looked up.

A *query* is an entity and a *direction*. Direction 2r asks for the tails of relation r, and
direction 2r + 1 for its heads, so both ends are trained and ranked by the same code.
"""

import numpy as np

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
    def __init__(self, triples: np.ndarray, entities: int) -> None:
        starts, directions, answers = both_directions(triples)
        order = np.argsort(keys := directions * entities + starts)
        self._entities, self._keys, self._answers = entities, keys[order], answers[order]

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
        return np.bincount(self._answers[first:end], minlength=self._entities)

    def count_prior(self, direction: int, is_seen: np.ndarray) -> np.ndarray:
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
        unanswered = (_COUNT_CLASSES == 0) * _COUNT_OF_NONE * (is_seen.sum() - len(some))
        return np.log((new + 1) / (old + unanswered + 1))[class_of(counts)]
