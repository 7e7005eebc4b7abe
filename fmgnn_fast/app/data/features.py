"""What is done to the features before a model sees them. None of it looks at a label."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.decomposition import PCA
from sklearn.preprocessing import QuantileTransformer, normalize
from torch import Tensor

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.dataset import FAR, DataError, Dataset, is_wide
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.files.matrices import is_mostly_zero, to_matrix, to_tensor
from fmgnn_fast.app.processes.division import ALONE, Division

_MOST_DEGREE = 5
DEGREE_COLUMNS = _MOST_DEGREE + 2
_TOPICS = 128
_MOST_QUANTILES = 10_000
_SAMPLE_ROWS = 1000
_MOST_CODES, _MOST_CODES_IN_ALL = 128, 1024  # in one column, and in all of them
_NO_CODE = 0.5  # pads a column's codes, which are whole numbers
_TINY = 1e-300  # the least spread that is divided by

# What each scaling learns from the features, with the number of axes of each array.
_AFFINE = {"mean": 1, "factor": 1}
_LEARNED = {
    "balanced": _AFFINE,
    "standard": _AFFINE,
    "codes": _AFFINE | {"codes": 2},
    "rank": _AFFINE | {"quantiles": 2},
    "words": _AFFINE | {"is_word": 1},
    "idf": {"idf": 1},
    "lsa": {"idf": 1, "mean": 1, "axes": 2},
}
# These are the same for a column that is shifted. Where float64 could not hold its mean, they also
# learn an "origin", from which their other arrays count.
_CENTERING = ("balanced", "standard", "codes", "rank", "words")
_RANGE_OF_FLOAT32 = 1e30  # a factor beyond it, or its inverse, is applied in float64


class Scaling(NamedTuple):
    """A scaling of the features, with what it has learned from those that it was fitted to."""

    name: str
    learned: dict[str, Tensor]  # each has a row for each feature
    unit_rows: bool = False  # it was fitted to rows of length 1, as a public data set's words are

    @classmethod
    def fitted(cls, name: str, data: Dataset) -> Scaling:
        """Fits the scaling of this name to the data, once for all the runs on it."""
        if name not in data.cache:
            data.cache[name] = cls(name, _learn(name, data), data.has_unit_rows)
        return data.cache[name]

    def of_all(self, data: Dataset) -> Tensor:
        """The scaled features of all this process's nodes, kept for the other runs on this data."""
        if (key := (self.name, "all")) not in data.cache:
            data.cache[key] = self.apply(data)
        return data.cache[key]

    def apply(self, data: Dataset, nodes: np.ndarray | None = None) -> Tensor:
        """The scaled features of these nodes, or of all this process's, in float32."""
        assert data.x is not None
        x = data.x if nodes is None else data.features(nodes)
        # scikit-learn takes no empty table.
        return self._scaled(x, data) if len(x) else torch.empty(0, self.width(x.shape[1]))

    def _scaled(self, x: Tensor, data: Dataset) -> Tensor:
        origin = data.x_origin
        if self.name == "codes":
            plain = self._replace(name="balanced")._scaled(x, data)
            return torch.cat([plain, _one_hot(self.learned["codes"], x, origin)], 1)
        if "origin" in self.learned:
            origin = (0 if origin is None else origin) - self.learned["origin"]
        if self.unit_rows and not data.has_unit_rows:
            x, origin = to_tensor(normalize(_exact(x, origin))), None
        if self.name == "none" and origin is None:
            return x.float()
        if self.name == "words":
            return to_tensor(_scale_words(self.learned, to_matrix(x.double()), origin)).float()
        if self.name not in ("balanced", "standard"):
            x, origin = to_tensor(_transform(self.name, self.learned, _exact(x, origin))), None
        if "factor" not in self.learned:
            return x.float()
        # Wide numbers are centred before they are rounded to float32.
        mean = self.learned["mean"] - (0 if origin is None else origin)
        factor, most = self.learned["factor"], _RANGE_OF_FLOAT32
        is_extreme = (factor > most) | ((factor > 0) & (factor < 1 / most)) | (mean.abs() > most)
        dtype = torch.float64 if is_wide(x.dtype) or is_extreme.any() else torch.float32
        return (x.to_dense().to(dtype) - mean.to(dtype)).mul_(factor.to(dtype)).float()

    def width(self, features: int) -> int:
        """The width of the result. Raises if this cannot be a scaling of so many features."""
        found = {name: array.dim() for name, array in self.learned.items()}
        if self.name in _CENTERING and found.get("origin") == 1:
            del found["origin"]
        fits = (len(array) == features and array.numel() for array in self.learned.values())
        if found != _LEARNED.get(self.name, {}) or not all(fits):
            raise ValueError(f"its arrays are not those of {self.name} on {features} features")
        if self.name == "codes":
            return features + int((self.learned["codes"] != _NO_CODE).sum())
        return self.learned["axes"].shape[1] if self.name == "lsa" else features


def usual_scaling(data: Dataset) -> str:
    """`words` if the features are many and mostly 0, or else `balanced`."""
    assert data.x is not None
    if "usual" not in data.cache:
        count = min(_SAMPLE_ROWS, spill.rows_per_slice(data.x.shape[1]), data.num_nodes)
        rows = data.features(np.linspace(0, data.num_nodes - 1, count, dtype=np.int64))
        data.cache["usual"] = "words" if is_mostly_zero(rows.to_dense()) else "balanced"
    return str(data.cache["usual"])


def find_codes(data: Dataset) -> Tensor:
    """Returns `[F, L]`: the values of each column that holds a few whole numbers, padded.

    Such a column may name a kind, such as an atom's element, whose numbers have no order. Two
    values are as good as 0 and 1 already, and columns of too many values in all are counts.
    """
    assert data.x is not None
    if "codes found" not in data.cache:
        values = dict.fromkeys(range(data.x.shape[1]), np.empty(0))
        for rows in data.feature_slices():
            x = _exact(rows, data.x_origin)
            is_whole = (x == x.round()).all(0)
            values = {i: np.union1d(seen, x[:, i]) for i, seen in values.items() if is_whole[i]}
            values = {i: seen for i, seen in values.items() if len(seen) <= _MOST_CODES}
        kept = {i: seen for i, seen in values.items() if len(seen) > 2}
        kept = kept if sum(map(len, kept.values())) <= _MOST_CODES_IN_ALL else {}
        table = np.full((data.x.shape[1], max(map(len, kept.values()), default=0)), _NO_CODE)
        for column, seen in kept.items():
            table[column, : len(seen)] = seen
        data.cache["codes found"] = torch.from_numpy(table)
    return data.cache["codes found"]


def _one_hot(codes: Tensor, x: Tensor, origin: Tensor | None) -> Tensor:
    """Returns a feature for each code, in rows of length 1. An unknown code gets all 0."""
    is_code, exact = codes != _NO_CODE, _dense(_exact(x, origin))
    marks = exact[:, is_code.nonzero()[:, 0].numpy()] == codes[is_code].numpy()
    return torch.from_numpy(marks) * torch.tensor(max(int(is_code.any(1).sum()), 1) ** -0.5).float()


def with_degrees(x: Tensor, degrees: Tensor) -> Tensor:
    """Appends a one-hot degree, capped, and a constant, as Chami et al. 2019 do on Airport."""
    one_hot = F.one_hot(degrees.long().clamp_max(_MOST_DEGREE), _MOST_DEGREE + 1)
    return torch.cat([x.to_dense(), F.pad(one_hot, (0, 1), value=1).to(x.dtype)], 1)


def _exact(x: Tensor, origin: Tensor | None) -> Any:
    return to_matrix(x.double() if origin is None else x.to_dense() + origin)


def _dense(x: Any) -> np.ndarray:
    return x.toarray() if scipy.sparse.issparse(x) else x


def _transform(name: str, learned: dict[str, Tensor], x: Any) -> Any:
    """All but the last step of a scaling, which shifts and stretches each column."""
    arrays = {key: array.numpy() for key, array in learned.items()}
    if name == "rank":
        ranks = QuantileTransformer()
        ranks.quantiles_ = arrays["quantiles"].T
        ranks.references_ = np.linspace(0, 1, len(ranks.quantiles_))
        return ranks.transform(_dense(x))
    if name == "binary":
        x = (x != 0).astype(x.dtype)
    if "idf" in arrays:
        x = scipy.sparse.csr_array(x).multiply(arrays["idf"]).tocsr()
    if name == "lsa":
        x = normalize(x) @ arrays["axes"] - arrays["mean"] @ arrays["axes"]
    return x if name == "none" else normalize(x)


def _learn(name: str, data: Dataset) -> dict[str, Tensor]:
    assert data.x is not None
    may_overflow = name not in _CENTERING and data.x.dtype == torch.float64
    if may_overflow and any(rows.float().isinf().any() for rows in data.feature_slices()):
        raise DataError(f"a feature exceeds 3e38, too much for the scaling {name}: use balanced")
    if name not in _LEARNED:
        return {}
    origin = data.x_origin
    if name in _CENTERING and origin is not None and (is_far := origin.abs() >= FAR).any():
        return _learn_from(origin * ~is_far, name, data) | {"origin": origin * is_far}
    return _learn_from(origin, name, data)


def _learn_from(origin: Tensor | None, name: str, data: Dataset) -> dict[str, Tensor]:
    """Learns the scaling's arrays, for features that are `data.x` plus this origin."""
    assert data.x is not None
    shift = torch.zeros(data.x.shape[1], dtype=torch.float64) if origin is None else origin
    if name == "words":
        return _learn_words(data, shift.numpy())
    if name == "codes":
        padded = F.pad(find_codes(data), (0, 1), value=_NO_CODE)  # a saved array is never empty
        return _learn_from(origin, "balanced", data) | {"codes": padded}
    if name in ("balanced", "standard"):
        own = data.own_feature_slices
        return _affine(lambda: (x.double().add_(shift) for x in own()), name, data.division)
    if name == "rank":
        return _learn_ranks(data, origin)
    x = scipy.sparse.csr_array(_exact(data.x, origin))
    # This is scikit-learn's smoothed inverse document frequency.
    documents = shares.total(data.division, np.bincount(x.indices, minlength=x.shape[1]))
    learned = {"idf": np.log((data.num_nodes + 1) / (documents + 1)) + 1}
    if name == "lsa":  # latent semantic analysis: the leading principal components of TF-IDF
        if min(data.num_nodes, x.shape[1]) < 2:
            raise ValueError("the scaling lsa needs two or more features and nodes")
        weighted = x.multiply(learned["idf"]).tocsr()
        learned |= _principal_axes(normalize(weighted) if x.shape[0] else weighted, data)
    return {key: torch.from_numpy(array.copy()) for key, array in learned.items()}


def _learn_ranks(data: Dataset, origin: Tensor | None) -> dict[str, Tensor]:
    """Ranks a few columns at a time, each with all of its rows."""
    assert data.x is not None
    x, parts = _exact(data.x, origin), []
    step = spill.rows_per_slice(data.num_nodes)
    ranks = QuantileTransformer(n_quantiles=min(data.num_nodes, _MOST_QUANTILES), subsample=None)
    for first in range(0, x.shape[1], step):
        columns = shares.whole(data.division, _dense(x[:, first : first + step]))
        ranked = [torch.from_numpy(ranks.fit_transform(columns))]
        learned = _affine(ranked.__iter__, "standard")
        parts.append(learned | {"quantiles": to_tensor(ranks.quantiles_.T)})
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _principal_axes(own: scipy.sparse.csr_array, data: Dataset) -> dict[str, np.ndarray]:
    """Returns the mean and the leading axes of a table, from each process's rows of it."""
    nodes, width, division = data.num_nodes, own.shape[1], data.division
    count = min(_TOPICS, nodes - 1, width - 1)
    if division.is_alone:
        topics = PCA(count, random_state=0).fit(own)
        return {"mean": topics.mean_, "axes": topics.components_.T}
    mean = shares.total(division, own.sum(0)) / nodes

    def covariance_times(v: np.ndarray) -> np.ndarray:
        return shares.total(division, own.T @ (own @ v)) / nodes - mean * (mean @ v)

    covariance = LinearOperator((width, width), covariance_times, dtype=float)
    axes = eigsh(covariance, count, v0=np.random.default_rng(0).normal(size=width))[1][:, ::-1]
    # As in scikit-learn, the largest entry of each axis is positive.
    return {"mean": mean, "axes": axes * np.sign(axes[np.abs(axes).argmax(0), range(count)])}


def _learn_words(data: Dataset, origin: np.ndarray) -> dict[str, Tensor]:
    """Finds the columns that are words: mostly 0, or all 0 and 1. Each gets a mean square of 1.

    The other columns are standardised, and then each weighs as much as a word that occurs.
    """
    assert data.x is not None
    nodes, width = data.num_nodes, data.x.shape[1]
    counts, ones, lengths = np.zeros((3, width))
    for rows in [data.x] if data.x.is_sparse_csr else data.own_feature_slices():
        entries = scipy.sparse.coo_array(to_matrix(rows.double()))
        values, largest = entries.data, np.full(width, _TINY)
        counts += np.bincount(entries.col, values != 0, width)
        ones += np.bincount(entries.col, values == 1, width)
        np.maximum.at(largest, entries.col, np.abs(values))
        squares = np.bincount(entries.col, np.square(values / largest[entries.col]), width)
        lengths = np.hypot(lengths, largest * np.sqrt(squares))
    counts, ones = shares.total(data.division, np.stack([counts, ones]))
    lengths = _joint_lengths(torch.from_numpy(lengths), data.division).numpy()
    is_word = (2 * counts <= nodes) | (ones == counts)
    is_word &= data.x_origin is None or data.x_origin.numpy() == 0
    mean = np.zeros(width)
    factor = np.sqrt(np.maximum(counts, 1)) / np.where(counts, lengths.clip(_TINY), 1)
    if len(others := np.flatnonzero(~is_word)):
        columns, own = torch.from_numpy(others), data.own_feature_slices
        plain = _affine(lambda: (x[:, columns].double() for x in own()), "standard", data.division)
        mean[others] = plain["mean"].numpy() + origin[others]
        factor[others] = plain["factor"].numpy() / max(counts @ is_word / nodes, len(others)) ** 0.5
    learned = {"mean": mean, "factor": factor, "is_word": is_word.astype(float)}
    return {name: torch.from_numpy(array) for name, array in learned.items()}


def _scale_words(learned: dict[str, Tensor], x: Any, origin: Tensor | None) -> Any:
    """Returns the words, in rows of length 1, followed by the other columns."""
    mean = (learned["mean"] - (0 if origin is None else origin)).numpy()
    factor, is_word = learned["factor"].numpy(), learned["is_word"].numpy() > 0
    x = scipy.sparse.csr_array(x)
    if mean[is_word].any():  # in a later file, a word may lie far from 0
        x = scipy.sparse.csr_array(x.toarray() - mean * is_word)
    words = x[:, is_word] @ scipy.sparse.diags_array(factor[is_word])
    others = (x[:, ~is_word].toarray() - mean[~is_word]) * factor[~is_word]
    words = normalize(words) if is_word.any() else words
    return scipy.sparse.hstack([words, scipy.sparse.csr_array(others)], "csr")


def _joint_lengths(own: Tensor, division: Division) -> Tensor:
    """Returns the lengths of whole columns from those of each process's rows, with no overflow."""
    return reduce(torch.hypot, division.joined(own[None]))


def _affine(
    slices: Callable[[], Iterable[Tensor]], name: str, division: Division = ALONE
) -> dict[str, Tensor]:
    """Centres the columns and gives them one spread, in two passes over each process's slices.

    `balanced` then brings the rows to about unit length. It lets columns of 0 and 1 keep their
    spread, or the rarest words of a text would weigh the most.
    """
    first = division.from_first(lambda: next(iter(slices()))[0].clone())
    count, total, lengths = 0, torch.zeros_like(first), torch.zeros_like(first)
    is_binary = torch.ones_like(first, dtype=torch.bool)
    for x in slices():  # measured from the first row, a constant column has no rounding error
        count, total = count + len(x), total + (x - first).sum(0)
        is_binary &= ((x == 0) | (x == 1)).all(0)
    count = int(shares.total(division, count))
    is_binary = division.total(is_binary.byte(), "min").bool()
    mean = first + division.total(total) / count
    for x in slices():  # over the largest one, no square leaves float64's range
        largest = (sizes := (x - mean).abs_()).amax(0).clamp_min(_TINY)
        lengths = lengths.hypot(largest * sizes.div_(largest).square_().sum(0).sqrt())
    spread = _joint_lengths(lengths, division) / count**0.5
    factor = spread.clamp_min(_TINY).reciprocal().where(spread > 0, 0.0)
    if name == "balanced":
        factor[is_binary & (spread > 0)] = 2
        factor /= (spread * factor).norm().clamp_min(1)
    return {"mean": mean, "factor": factor}
