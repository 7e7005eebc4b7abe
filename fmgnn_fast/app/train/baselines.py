"""Cheap methods that a trained model should beat, on the same splits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from torch import Tensor

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.features import Scaling, usual_scaling
from fmgnn_fast.app.data.hops import in_reach, power_times
from fmgnn_fast.app.data.paths import Paths, Weights
from fmgnn_fast.app.data.shares import whole
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.files.label import Label
from fmgnn_fast.app.files.matrices import to_matrix
from fmgnn_fast.app.train.targets import Classes, Target

# What a linear baseline sees of some rows, in slices that suit a result of a width. A slice is a
# list of matrices, whose product has a row for each.
Input = Callable[[np.ndarray, int], Iterator[list[Any]]]

INPUTS = {"x": "X", "a2x": "Â²X", "sums": "the graphs' sums of X"}
_TITLES = {
    "majority": "the majority class",
    "median": "the median",
    "constant": "the majority or the median",
    "adamic_adar": "Adamic-Adar",
    "item_cosine": "item-to-item cosines",
}
PENALTY = 0.1  # scikit-learn's 1 / C, for rows whose mean square distance from their mean is 1
_MOST_ITERATIONS, _MOST_LABELS, _MOST_WEIGHTS, _MOST_LOGITS = 100, 50_000, 10**7, 10**7
# Above so many features and edges in all, Â²X is estimated from so many neighbours at each hop.
_LARGE, _NEIGHBORS = 2**27, 10
_MOST_TRIED, _LEAST_TRIED = 3000, 30  # labels on which the scales of a number are compared
_CLEARLY_BETTER = 0.95


def title(name: str) -> str:
    """Returns the words for a baseline's key in the report."""
    kind, _, inputs = name.partition("_")
    return _TITLES.get(name) or f"{kind} regression on {INPUTS[inputs]}"


def node_inputs(data: Dataset) -> dict[str, Input]:
    counts = {"a2x": 2} if data.x is None else {"x": 0, "a2x": 2}
    return {name: _Smoothed(data, count) for name, count in counts.items()}


@dataclass
class _Smoothed:
    data: Dataset
    hops: int

    def __call__(self, nodes: np.ndarray, width: int) -> Iterator[list[Any]]:
        return smoothed(self.data, nodes, self.hops, width)

    def is_wider(self, nodes: np.ndarray, most: int) -> bool:
        """Whether a graph without features gives these rows over `most` columns that are not 0."""
        data = self.data
        return data.x is None and data.num_nodes > most and _nodes_in_reach(data, nodes) > most


def guesses(
    target: Target,
    inputs: Mapping[str, Input],
    train: np.ndarray,
    answers: Tensor,
    rows: np.ndarray,
) -> dict[str, Tensor]:
    """Each baseline's guesses for `rows`, once it has learned the `answers` of the rows `train`."""
    constant, linear = target.baselines
    found = {constant: target.guesses(target.constant(answers)[None]).repeat(len(rows), 1)}
    has_many_classes = isinstance(target, Classes) and target.width > 2
    width = len(answers.unique()) if has_many_classes else target.width
    (train, answers), decode = _sample(train, answers, width), target.guesses
    if isinstance(target, Classes) and has_many_classes:  # only those that occur get weights
        classes, answers = answers.unique(return_inverse=True)
        target, decode = target.among(classes), lambda logits: classes[logits.argmax(1), None]
    for name, slices in inputs.items():
        if isinstance(slices, _Smoothed) and slices.is_wider(train, _MOST_WEIGHTS // width):
            continue
        if (x := _used_columns(slices(train, 1), _MOST_WEIGHTS // width)) is not None:
            slopes, offsets = _linear_model(x[0], target, answers)
            logits = (
                _product([*first, last[:, x[1]]]) @ slopes + offsets
                for *first, last in slices(rows, width)
            )
            found[f"{linear}_{name}"] = torch.cat([decode(torch.from_numpy(z)) for z in logits])
    return found


def regression_on_mix(
    data: Dataset,
    shares: np.ndarray,
    target: Target,
    train: np.ndarray,
    answers: Tensor,
    decay: float,
) -> tuple[np.ndarray, np.ndarray] | None:
    """The slopes and offsets of the baselines' regression on `Σ shares[h] Âʰ X`, unless too many.

    The penalty is `decay / 2` times the slopes' squares, beside the mean loss.
    """
    (train, answers), terms = _sample(train, answers, target.width), []
    for hops in np.flatnonzero(shares).tolist():
        used = _used_columns(smoothed(data, train, hops), _MOST_WEIGHTS // target.width)
        if used is None:
            return None
        columns = sparse.eye_array(data.num_features, dtype=np.float32, format="csr")[used[1]]
        terms.append(used[0] @ aslinearoperator(float(shares[hops]) * columns))
    return _linear_model(sum(terms[1:], terms[0]), target, answers, decay * len(train))


def regression_on(
    table: np.ndarray, target: Target, train: np.ndarray, answers: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """The slopes and offsets of the baselines' regression on the rows `train` of a dense table."""
    train, answers = _sample(train, answers, target.width)
    return _linear_model(aslinearoperator(table[train]), target, answers)


def _sample(train: np.ndarray, answers: Tensor, width: int) -> tuple[np.ndarray, Tensor]:
    """The labels that a regression with so many outputs learns from, in the order of their rows."""
    most = min(_MOST_LABELS, _MOST_LOGITS // width)
    chosen = np.random.default_rng(0).permutation(len(train))[:most]
    chosen = chosen[np.argsort(train[chosen])]
    return train[chosen], answers[chosen]


def best_scale(
    inputs: Mapping[str, Input], scales: Sequence[Target], label: Label, rows: np.ndarray
) -> Target:
    """Returns the last of the scales, unless the baselines do clearly better on another.

    A skewed number may be a product of effects, which its logarithm adds up, or else a plain sum of
    skewed features. Two thirds of these training `rows` are learned, and the rest tell which.
    """
    if len(scales) == 1 or len(rows) < _LEAST_TRIED:
        return scales[-1]
    rows = np.random.default_rng(0).permutation(rows)[:_MOST_TRIED]
    held_out, train = np.split(rows, [len(rows) // 3])

    def error(scale: Target) -> float:
        found = guesses(scale, inputs, train, scale.answers(label.truth(train)), held_out)
        least = min(scale.score(each.numpy(), label.truth(held_out)) for each in found.values())
        return least * (_CLEARLY_BETTER if scale is scales[-1] else 1)

    return min(scales, key=error)


def smoothed(data: Dataset, nodes: np.ndarray, hops: int, width: int = 1) -> Iterator[list[Any]]:
    """These rows of Â^hops X, a slice at a time, as factors. Without features, X is the identity.

    Sparse features are not multiplied out, since smoothing would fill their zeros.
    """
    x, topology = data.x, data.topology
    is_dense = x is not None and usual_scaling(data) != "words"
    most = _most_neighbors(data)
    if most and is_dense:
        width = max(width, (data.num_features or 0) * most**hops // 8)
    for part in torch.from_numpy(nodes).split(spill.rows_per_slice(width)):
        reached, factors = part.numpy(), []
        if is_dense:
            yield [_smoothed_densely(data, reached, hops, most)]
            continue
        for _ in range(hops):
            offsets, sources, weights = topology.incoming(reached, "symmetric", most)
            reached, places = np.unique(sources, return_inverse=True)
            factors.append(sparse.csr_array((weights, places, offsets)))
        if x is None:
            ones = np.ones(len(reached), np.float32), reached, np.arange(len(reached) + 1)
            rows = sparse.csr_array(ones, (len(reached), data.num_nodes))
        else:
            rows = to_matrix(Scaling.fitted(usual_scaling(data), data).apply(data, reached))
        yield [*factors, rows]


def _smoothed_densely(data: Dataset, nodes: np.ndarray, hops: int, most: int | None) -> np.ndarray:
    rows_of = partial(Scaling.fitted(usual_scaling(data), data).apply, data)
    own = power_times(
        data.topology, "symmetric", rows_of, data.num_features or 0, nodes, hops, most
    )
    return whole(data.division, own).numpy()


def _most_neighbors(data: Dataset) -> int | None:
    return _NEIGHBORS if data.feature_entries + data.topology.num_edges > _LARGE else None


def _nodes_in_reach(data: Dataset, nodes: np.ndarray) -> int:
    """Counts the columns of Â² that these rows use, without making them."""
    for _ in range(2):
        nodes = np.flatnonzero(in_reach(data.topology, nodes, _most_neighbors(data)))
    return len(nodes)


def _product(factors: Sequence[Any]) -> LinearOperator:
    first, *rest = factors
    return aslinearoperator(first) @ _product(rest) if rest else aslinearoperator(first)


def _used_columns(
    parts: Iterator[list[Any]], most: int
) -> tuple[LinearOperator, np.ndarray] | None:
    """The slices as one matrix, without the sparse columns that are all 0, if `most` are left."""
    first = next(parts)
    if not sparse.issparse(first[-1]):
        if first[-1].shape[1] > most:
            return None
        rows = np.concatenate([only for (only,) in (first, *parts)])
        return aslinearoperator(rows), np.arange(rows.shape[1])
    slices = [first, *parts]
    *hops, features = zip(*slices, strict=True)
    rows = sparse.vstack(features, "csr")
    columns = np.flatnonzero(np.bincount(rows.indices, minlength=1))
    if len(columns) > most:
        return None
    return _product([*(sparse.block_diag(hop, "csr") for hop in hops), rows[:, columns]]), columns


def _linear_model(
    x: LinearOperator, target: Target, answers: Tensor, decay: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the slopes and offsets that minimise the target's own loss, with a penalty.

    A `decay` is another penalty, for the rows as they are. scikit-learn's regressions would need
    the factors of `x` multiplied out.
    """
    count, width = x.shape
    # Random signs give the rows' spread (Hutchinson 1989), so that the penalty suits any scale.
    probes = x @ np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (width, 16))
    scale, transposed = 1 / max(float(probes.var(0).mean()) ** 0.5, 1e-6), x.H
    penalty = PENALTY if decay is None else decay * scale**2

    @torch.enable_grad()
    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        table = flat.reshape(width + 1, -1)
        slopes, offsets = table[:-1], table[-1]
        logits = torch.tensor(x @ (scale * slopes).astype(np.float32) + offsets, requires_grad=True)
        misfit = target.losses(logits, answers).sum()
        errors = torch.autograd.grad(misfit, logits)[0].numpy()
        loss = penalty / 2 * np.square(slopes).sum() + misfit.item()
        of_slopes = scale * (transposed @ errors.astype(np.float32)) + penalty * slopes
        return loss / count, np.append(of_slopes, errors.sum(0)) / count

    start = np.zeros((width + 1) * target.width)
    # The last digits of the slopes seldom change a class, but they do change a number.
    tolerance = 1e-4 if isinstance(target, Classes) else 1e-6
    options = {"maxiter": _MOST_ITERATIONS, "ftol": tolerance, "maxcor": 5}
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
