"""The host cannot check a CSR that lies on a GPU, so the kernels must survive a bad one."""

import pytest
import torch

from fmgnn_fast import backends

pytestmark = [pytest.mark.only("triton"), pytest.mark.compiled]

# Row 2 is a hub: the first launch sums its edges 256 to 511.
OFFSETS = [0, 2, 3, 600, 602]


def both_passes(cell, offsets, neighbors):
    """With one CSR for both directions: the result, and the gradients in x and the weights."""
    x, weights = torch.ones(4, 4, device=cell.device), torch.ones(602, device=cell.device)
    csr = (weights, torch.tensor(offsets, device=cell.device), neighbors.to(cell.device))
    kernel = backends.kernel("triton", "aggregate")
    gradients = kernel.backward(x, [True, True], x, *csr, *csr, None)
    return [t.cpu().nan_to_num(-1) for t in (kernel.forward(x, *csr, *csr, None), *gradients)]


@pytest.mark.parametrize("bad", [-1, 4, 2**31 - 1])
@pytest.mark.parametrize(("edge", "sums"), [(1, [-1, 1, 597, 2]), (300, [2, 1, -1, 2])])
def test_a_bad_neighbor_spoils_only_its_row_and_its_edge(cell, bad, edge, sums):
    neighbors = torch.zeros(602, dtype=torch.int32)
    neighbors[edge] = bad
    out, d_x, d_weights = both_passes(cell, OFFSETS, neighbors)
    assert out[:, 0].tolist() == d_x[:, 0].tolist() == sums
    assert d_weights.tolist() == [-1 if e == edge else 4 for e in range(602)]


@pytest.mark.parametrize(
    ("offsets", "sums"),
    [
        ([-(2**40), 2, 3, 600, 602], [-1, 1, 597, 2]),
        ([0, 2, 3, 600, 2**40], [2, 1, 597, -1]),
        ([0, 2, 3, 600, 603], [2, 1, 597, -1]),
        ([0, 2, 1, 600, 602], [2, -1, 599, 2]),
    ],
)
def test_bad_offsets_give_nan(cell, offsets, sums):
    out, d_x, d_weights = both_passes(cell, offsets, torch.zeros(602, dtype=torch.int32))
    assert out[:, 0].tolist() == d_x[:, 0].tolist() == sums
    assert set(d_weights.tolist()) <= {4, -1}
