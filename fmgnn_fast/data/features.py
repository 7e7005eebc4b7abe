"""What is done to the features before a model sees them. None of it looks at a label."""

from collections.abc import Callable
from typing import Any

import scipy.sparse
import torch
import torch.nn.functional as F
from sklearn import preprocessing
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from torch import Tensor

_MOST_DEGREE = 5
_TOPICS = 128


def _ranks(x: Any) -> Any:
    count = x.shape[0]
    return preprocessing.scale(
        preprocessing.quantile_transform(x, n_quantiles=count, subsample=None)
    )


def _topics(x: Any) -> Any:
    """Latent semantic analysis: the leading principal components of TF-IDF."""
    weighted = TfidfTransformer().fit_transform(x)
    count = min(_TOPICS, min(x.shape) - 1)
    return preprocessing.normalize(PCA(count, random_state=0).fit_transform(weighted))


# The first three keep sparse features sparse.
SCALINGS: dict[str, Callable[[Any], Any]] = {
    "unit": preprocessing.normalize,
    "binary": lambda x: preprocessing.normalize((x != 0).astype(x.dtype)),
    "idf": lambda x: TfidfTransformer().fit_transform(x),
    "lsa": _topics,
    "standard": lambda x: preprocessing.scale(_dense(x)),
    "rank": lambda x: _ranks(_dense(x)),
}


def scaled(x: Tensor, scaling: str) -> Tensor:
    if scaling == "none":
        return x
    result = SCALINGS[scaling](_matrix(x.cpu().double()))
    tensor = (
        csr_tensor(result)
        if scipy.sparse.issparse(result)
        else torch.from_numpy(result).contiguous()
    )
    return tensor.to(x.device, x.dtype)


def with_degrees(x: Tensor, edge_index: Tensor) -> Tensor:
    """Appends a one-hot degree, capped, and a constant, as Chami et al. 2019 do on Airport."""
    degrees = edge_index[1].bincount(minlength=x.shape[0]).clamp_max(_MOST_DEGREE)
    columns = F.pad(F.one_hot(degrees, _MOST_DEGREE + 1), (0, 1), value=1)
    return torch.cat([x.to_dense(), columns.to(x.dtype)], 1)


def csr_tensor(matrix: Any) -> Tensor:
    matrix = matrix.tocsr().sorted_indices()
    # int32 halves what a layer compares at each step, to see that the features' pattern stands.
    offsets, columns = (torch.from_numpy(part).int() for part in (matrix.indptr, matrix.indices))
    values = torch.from_numpy(matrix.data).double()
    return torch.sparse_csr_tensor(offsets, columns, values, matrix.shape, check_invariants=True)


def _matrix(x: Tensor) -> Any:
    if x.layout == torch.strided:
        return x.numpy()
    parts = x.values(), x.col_indices(), x.crow_indices()
    return scipy.sparse.csr_array(tuple(part.numpy() for part in parts), tuple(x.shape))


def _dense(x: Any) -> Any:
    return x.toarray() if scipy.sparse.issparse(x) else x
