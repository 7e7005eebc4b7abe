"""Cheap methods that a trained model should beat, on the same splits."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.features import Scaling, usual_scaling
from fmgnn_fast.app.data.paths import Paths, Weights
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.files.matrices import to_matrix

NAMES = {
    "majority": "the majority class",
    "logistic_x": "logistic regression on X",
    "logistic_a2x": "logistic regression on Â²X",
    "adamic_adar": "Adamic-Adar",
    "item_cosine": "item-to-item cosines",
}
_PENALTY = 0.1  # scikit-learn's 1 / C, for rows whose mean square distance from their mean is 1
_MOST_ITERATIONS, _MOST_LABELS, _MOST_WEIGHTS, _MOST_LOGITS = 100, 50_000, 10**7, 10**7
# Above so many features and edges in all, Â²X is estimated from so many neighbours at each hop.
_LARGE, _NEIGHBORS = 2**27, 10


def class_guesses(
    data: Dataset, train: np.ndarray, test: np.ndarray, class_weights: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Each baseline's classes for the test nodes."""
    assert data.y is not None
    guesses = {"majority": np.full(len(test), np.bincount(data.y[train]).argmax())}
    classes = len(np.unique(data.y[train]))
    most = min(_MOST_LABELS, _MOST_LOGITS // classes)
    train = np.sort(np.random.default_rng(0).permutation(train)[:most])
    labels, y = np.unique(data.y[train], return_inverse=True)
    weights = np.ones(len(y)) if class_weights is None else class_weights[labels][y]
    for name, hops in (("logistic_x", 0), ("logistic_a2x", 2)):
        if (data.x is None and not hops) or (data.num_features or 0) * classes > _MOST_WEIGHTS:
            continue
        rows, columns = _used_columns(list(smoothed(data, train, hops)))
        if len(columns) * classes <= _MOST_WEIGHTS:
            slopes, offsets = _logistic_regression(rows, y, weights)
            logits = (
                _product([*first, last[:, columns]]) @ slopes + offsets
                for *first, last in smoothed(data, test, hops, classes)
            )
            guesses[name] = labels[np.concatenate([part.argmax(1) for part in logits])]
    return guesses


def smoothed(data: Dataset, nodes: np.ndarray, hops: int, width: int = 1) -> Iterator[list[Any]]:
    """These rows of Â^hops X, a slice at a time, as factors. Without features, X is the identity.

    Sparse features are not multiplied out, since smoothing would fill their zeros.
    """
    x, topology = data.x, data.topology
    is_dense = x is not None and usual_scaling(data) != "words"
    entries = 0 if x is None else (x.values() if x.is_sparse_csr else x).numel()
    most = _NEIGHBORS if entries + topology.matrix.nnz > _LARGE else None
    if most and is_dense:
        width = max(width, (data.num_features or 0) * most**hops // 8)
    for part in torch.from_numpy(nodes).split(spill.rows_per_slice(width)):
        reached, factors = part.numpy(), []
        for _ in range(hops):
            offsets, sources, weights = topology.incoming(reached, "symmetric", most)
            reached, places = np.unique(sources, return_inverse=True)
            factors.append(sparse.csr_array((weights, places, offsets)))
        if x is None:
            ones = np.ones(len(reached), np.float32), reached, np.arange(len(reached) + 1)
            rows = sparse.csr_array(ones, (len(reached), data.num_nodes))
        else:
            rows = to_matrix(Scaling.fitted(usual_scaling(data), data).apply(data, reached))
        yield [_product(factors) @ rows] if is_dense and hops else [*factors, rows]


def _product(factors: Sequence[Any]) -> LinearOperator:
    first, *rest = factors
    return aslinearoperator(first) @ _product(rest) if rest else aslinearoperator(first)


def _used_columns(slices: list[list[Any]]) -> tuple[LinearOperator, np.ndarray]:
    """The slices as one matrix, without the sparse columns that are all 0."""
    if not sparse.issparse(slices[0][-1]):
        rows = np.concatenate([only for (only,) in slices])
        return aslinearoperator(rows), np.arange(rows.shape[1])
    *hops, features = zip(*slices, strict=True)
    rows = sparse.vstack(features, "csr")
    columns = np.flatnonzero(np.bincount(rows.indices, minlength=1))
    return _product([*(sparse.block_diag(hop, "csr") for hop in hops), rows[:, columns]]), columns


def _logistic_regression(
    x: LinearOperator, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns slopes and offsets. scikit-learn's would need the factors of `x` multiplied out."""
    (count, width), one_hot = x.shape, np.equal.outer(y, np.arange(y.max() + 1))
    # Random signs give the rows' spread (Hutchinson 1989), so that the penalty suits any scale.
    probes = x @ np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (width, 16))
    scale, transposed = 1 / max(float(probes.var(0).mean()) ** 0.5, 1e-6), x.H

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        table = flat.reshape(width + 1, -1)
        slopes, offsets = table[:-1], table[-1]
        logs = scipy.special.log_softmax(x @ (scale * slopes).astype(np.float32) + offsets, 1)
        errors = (np.exp(logs) - one_hot) * weights[:, None]
        loss = _PENALTY / 2 * np.square(slopes).sum() - logs[one_hot] @ weights
        of_slopes = scale * (transposed @ errors.astype(np.float32)) + _PENALTY * slopes
        return loss / count, np.append(of_slopes, errors.sum(0)) / count

    start = np.zeros((width + 1) * one_hot.shape[1])
    options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-4, "maxcor": 5}
    found = scipy.optimize.minimize(
        loss_and_gradient, start, method="L-BFGS-B", jac=True, options=options
    ).x.reshape(width + 1, -1)
    return (scale * found[:-1]).astype(np.float32), found[-1]


class PathRule(NamedTuple):
    """A pair's score is a sum over its paths, times a factor for its target."""

    name: str
    weights: Weights
    of_target: np.ndarray

    @classmethod
    def for_graph(cls, paths: Paths, is_bipartite: bool) -> "PathRule":
        """Returns the rule of Adamic and Adar 2003 or, for items, of Sarwar et al. 2001.

        A user and an item never share a neighbour, so the first would score every pair 0.
        """
        ones, root = np.ones_like(paths.degrees), np.maximum(paths.degrees, 1) ** np.float32(-0.5)
        if is_bipartite:  # the sum of the item's cosines with the user's items
            return cls("item_cosine", [root, ones], root)
        return cls("adamic_adar", [1 / np.log(np.maximum(paths.degrees, 2))], ones)
