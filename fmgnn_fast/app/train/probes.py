"""Closed-form regressions on a few hundred training labels, which tell where the signal lies."""

from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.labels import as_columns
from fmgnn_fast.app.files.matrices import to_matrix, to_tensor
from fmgnn_fast.app.train import baselines
from fmgnn_fast.app.train.layers import sizes_of

_MOST_LABELS, _MOST_EDGES, _MOST_DENSE = 500, 10_000, 3 * 10**7
_MOST_CLASSES = 32
_PENALTIES = np.logspace(-2, 3, 11)  # for rows whose mean square distance from their mean is 1
_PROJECTIONS, _NEIGHBORS = 8, 30
_CLEAR = 3.0  # standard errors


class Mix(NamedTuple):
    """The features after `hops` steps of `a ← (1 - self_weight) Â a + self_weight X`."""

    hops: int
    self_weight: float = 0.0

    @property
    def shares(self) -> np.ndarray:
        """The weights of X, ÂX and Â²X in it."""
        shares = own = np.array([1.0, 0, 0])
        for _ in range(self.hops):
            shares = (1 - self.self_weight) * np.roll(shares, 1) + self.self_weight * own
        return shares


class Fit(NamedTuple):
    """A ridge regression, at its best penalty."""

    errors: np.ndarray  # each node's squared error when it is left out
    penalty: float  # the largest that comes within a standard error of the best
    spread: float  # the root mean square distance of the inputs from their mean

    def beats(self, other: "Fit", by: float = _CLEAR, share: float = 0.0) -> bool:
        """Whether it gains so many standard errors, and saves this share of the other's error."""
        gains = other.errors - self.errors
        return gains.mean() > max(by * gains.std() / len(gains) ** 0.5, share * other.errors.mean())


class Probes:
    """Tries out inputs on the labels of the nodes `train`, and sees no other label."""

    def __init__(self, data: Dataset, train: np.ndarray) -> None:
        if data.has_classes:  # among many classes, a sample would hold too few of each
            assert data.y is not None
            classes, sizes = np.unique(data.y[train], return_counts=True)
            common = classes[np.argsort(-sizes, kind="stable")[:_MOST_CLASSES]]
            train = train[np.isin(data.y[train], common)]
        self._data, self._train = data, train
        self._nodes = np.sort(np.random.default_rng(0).permutation(train)[:_MOST_LABELS])
        self._fits: dict[Mix, Fit] = {}

    @cached_property
    def constant(self) -> Fit:
        """The mean of the labels, with no input."""
        count = len(self._nodes)
        return Fit(np.square(self._answers * count / (count - 1)).sum(1), _PENALTIES[-1], 1.0)

    def mixed(self, mix: Mix) -> Fit:
        if mix not in self._fits:
            self._fits[mix] = self._ridge(self._gram(mix.shares))
        return self._fits[mix]

    @cached_property
    def apart(self) -> Fit:
        """X, ÂX and Â²X side by side, each with weights of its own."""
        grams = map(self._gram, np.eye(3))
        return self._ridge(np.sum([gram / (np.trace(gram) or 1) for gram in grams], 0))

    @cached_property
    def sizes(self) -> Fit:
        """The setting `sizes`, and the mean log-degree of a node's neighbours."""
        topology, nodes = self._data.topology, self._nodes
        edges = topology.incoming(nodes, "mean", _NEIGHBORS)
        around = np.bincount(
            edges.targets, edges.weights * np.log1p(topology.degrees[edges.sources])
        )
        own = to_matrix(sizes_of(to_tensor(self._rows[0]), topology.degrees[nodes]))
        columns = np.column_stack([own, around])
        columns = (columns - columns.mean(0)) / columns.std(0).clip(0.01)
        return self._ridge(columns @ columns.T)

    @cached_property
    def has_alike_neighbors(self) -> bool:
        """Whether rough guesses of the labels agree along the edges, clearly more than by chance.

        The guesses need no label at either end, so this is precise even with few labels.
        """
        topology = self._data.topology
        if not topology.num_edges:
            return False
        count = min(topology.num_edges, _MOST_EDGES)
        entries = np.random.default_rng(0).choice(topology.num_edges, count, replace=False)
        ends = topology.edges_at(entries)[:2]
        nodes, places = np.unique(np.concatenate(ends), return_inverse=True)
        sources, targets = np.split(self._rough_guesses(nodes.astype(np.int64))[places], 2)
        agreement = ((sources - sources.mean(0)) * (targets - targets.mean(0))).sum(1)
        is_clear = bool(agreement.mean() > _CLEAR * agreement.std() / count**0.5)
        return topology.division.from_first(lambda: is_clear)

    def _rough_guesses(self, nodes: np.ndarray) -> np.ndarray:
        """Guesses from each label's mean features or, with none, from labels two steps away."""
        data = self._data
        if data.x is not None:
            means = self._rows[0].T @ self._answers.astype(np.float32)
            return np.concatenate([x @ means for (x,) in baselines.smoothed(data, nodes, 0)])
        answers = as_columns(data.every_label, self._train)
        guesses = np.zeros((data.num_nodes, _PROJECTIONS), np.float32)
        guesses[self._train] = answers @ np.random.default_rng(0).normal(
            size=(answers.shape[1], _PROJECTIONS)
        )
        for _ in range(2):
            guesses = data.topology.times(guesses) / data.topology.degrees.clip(1)[:, None]
        return guesses[nodes]

    @cached_property
    def _answers(self) -> np.ndarray:
        return as_columns(self._data.every_label, self._nodes)

    @cached_property
    def _rows(self) -> list[Any]:
        """The nodes' rows of X, ÂX and Â²X."""

        def rows(hops: int) -> Any:
            # From the right, so that a hub's neighbours are summed once, and not for each of them.
            slices = baselines.smoothed(self._data, self._nodes, hops)
            return _stacked([reduce(lambda x, hop: hop @ x, each[::-1]) for each in slices])

        return [rows(hops) for hops in range(3)]

    @cached_property
    def _products(self) -> np.ndarray:
        """`[3, n, 3, n]`: the inner products of all those rows, once each kind is centred."""
        rows, count = _stacked(self._rows), len(self._nodes)
        if sparse.issparse(rows):
            used = np.unique(rows.indices)
            # Smoothing fills the zeros, and a dense product is then far quicker.
            rows = rows[:, used].toarray() if 3 * count * len(used) <= _MOST_DENSE else rows
        rows = rows.astype(float)
        products = rows @ rows.T
        products = products.toarray() if sparse.issparse(products) else products
        products = products.reshape(3, count, 3, count)
        for axis in (1, 3):
            products -= products.mean(axis, keepdims=True)
        return products

    def _gram(self, shares: np.ndarray) -> np.ndarray:
        return np.einsum("a,aibj,b->ij", shares, self._products, shares, optimize=True)

    def _ridge(self, gram: np.ndarray) -> Fit:
        """Unlike machines may round differently, and must still choose one form."""
        return self._data.division.from_first(lambda: self._left_out(gram))

    def _left_out(self, gram: np.ndarray) -> Fit:
        """Leaves each node out in turn, in closed form. `gram` is that of centred inputs."""
        count, answers = len(gram), self._answers
        square = max(float(np.trace(gram)) / count, 1e-12)
        values, vectors = np.linalg.eigh(gram / square)
        values, projected, fits = values.clip(0), vectors.T @ answers, []
        slack = np.ptp(answers, axis=0) / 2
        lowest, highest = answers.min(0) - slack, answers.max(0) + slack
        for penalty in _PENALTIES:
            kept = values / (values + penalty)
            leverage = np.square(vectors) @ kept + 1 / count  # the offset has no penalty
            left = (answers - vectors @ (kept[:, None] * projected)) / (1 - leverage)[:, None]
            # A row far out is guessed far beyond the labels' range, and would decide alone.
            left = left.clip(answers - highest, answers - lowest)
            fits.append(Fit(np.square(left).sum(1), float(penalty), square**0.5))
        best = min(fits, key=lambda fit: fit.errors.mean())
        return best._replace(penalty=max(fit.penalty for fit in fits if not best.beats(fit, 1)))


def _stacked(parts: list[Any]) -> Any:
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)
