"""Features as torch's dense or CSR tensors, and as NumPy's or SciPy's matrices."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

_LEAST_SPARSE_COLUMNS = 64


def is_mostly_zero(rows: Tensor) -> bool:
    """Whether these dense rows are wide and empty enough to be kept as CSR."""
    return rows.shape[1] >= _LEAST_SPARSE_COLUMNS and 2 * int(rows.count_nonzero()) < rows.numel()


def to_matrix(x: Tensor) -> Any:
    """Returns NumPy's or SciPy's view of a dense or CSR tensor."""
    if x.layout == torch.strided:
        return x.numpy()
    parts = x.values(), x.col_indices(), x.crow_indices()
    return scipy.sparse.csr_array(tuple(part.numpy() for part in parts), tuple(x.shape))


def to_tensor(matrix: Any) -> Tensor:
    if not scipy.sparse.issparse(matrix):
        return torch.from_numpy(matrix).contiguous()
    matrix = matrix.tocsr().sorted_indices()
    # int32 halves what a layer compares at each step, to see that the features' pattern stands.
    offsets, columns = (torch.from_numpy(part).int() for part in (matrix.indptr, matrix.indices))
    values = torch.from_numpy(matrix.data)
    return torch.sparse_csr_tensor(offsets, columns, values, matrix.shape, check_invariants=True)


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """Returns the CSR matrix `x` with other values at the same positions."""
    pattern = x.crow_indices(), x.col_indices()
    return torch.sparse_csr_tensor(*pattern, values, x.shape, check_invariants=False)


def take_rows(x: Tensor, rows: np.ndarray) -> Tensor:
    if x.layout == torch.strided:
        return x.index_select(0, torch.from_numpy(rows))
    return to_tensor(to_matrix(x)[rows])
