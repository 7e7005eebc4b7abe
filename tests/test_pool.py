"""`ops.coreset_pool`, against PyG's pooling of the whole readout."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.utils import scatter

from fmgnn_fast import nn, ops, use_backend
from fmgnn_fast.ops import _pool

LANDMARKS = 7


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    for name in "_CPU_SLICE", "_GPU_SLICE":
        monkeypatch.setattr(_pool, name, 12 * LANDMARKS)


def inputs(nodes=21, dtype=torch.float32, device="cpu"):
    """Graph 2 has no node, and the nodes of the others are shuffled."""
    torch.manual_seed(0)
    floats = 0.4 * torch.randn(nodes, 3, 2), 0.3 * torch.randn(LANDMARKS, 2)
    v, coreset = (x.to(device, dtype).requires_grad_() for x in floats)
    k = torch.tensor([0.0, -1.0, 0.7], dtype=torch.float64, device=device, requires_grad=True)
    return v, coreset, k, torch.tensor([0, 1, 3])[torch.randint(3, [nodes])].to(device)


@pytest.mark.only("reference", "cpu", "triton")  # `cuda` leaves the readout to Triton
def test_slices_give_the_pooled_readout_and_its_gradients(cell):
    reduce, attention = "sum", "paper"
    *leaves, batch = inputs(device=cell.device)
    found = ops.coreset_pool(*leaves, batch, 5, reduce=reduce, attention=attention)
    weights = torch.randn_like(found)
    gradients = torch.autograd.grad(found, leaves, weights)
    with use_backend("reference"):
        wanted = scatter(ops.coreset_readout(*leaves, attention), batch, 0, 5, reduce)
        of_reference = torch.autograd.grad(wanted, leaves, weights)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(gradients, of_reference, rtol=1e-4, atol=1e-5)
    assert not found[[2, 4]].any()


def test_it_has_second_derivatives():
    v, coreset, k, batch = inputs(9, torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda v: ops.coreset_pool(v, coreset, k, batch), [v], fast_mode=True
    )


class Heights(TorchDispatchMode):
    """Notes the most rows of any new tensor that has a column for each landmark."""

    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and out.shape[1:] == (LANDMARKS,):
            self.most = max(self.most, len(out))
        return out


@pytest.mark.only("cpu", "triton")
def test_neither_pass_holds_the_distances_of_all_nodes(cell):
    v, coreset, k, batch = inputs(device=cell.device)
    with Heights() as heights:
        ops.coreset_pool(v, coreset.detach(), k.detach(), batch, 4).square().sum().backward()
    assert heights.most == 12
    assert v.grad.abs().amax((1, 2)).all()


def test_a_half_dtype_keeps_the_mean_of_a_graph_whose_sum_it_cannot_hold(monkeypatch):
    monkeypatch.undo()
    v, coreset = torch.zeros(50_000, 1, 2).half(), torch.tensor([[1.0, 0.0]]).half()
    batch = torch.zeros(len(v), dtype=torch.int32)
    assert ops.coreset_pool(v, coreset, [0.0], batch, attention="mean").item() == 2


def test_the_layer_pools_with_its_own_landmarks():
    (v, _, _, batch), readout = inputs(), nn.CoresetReadout(2, LANDMARKS)
    torch.testing.assert_close(readout.pool(v, batch), scatter(readout(v), batch, reduce="mean"))
    assert readout.pool(v[:0], batch[:0]).shape == (0, LANDMARKS)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"size": 3}, IndexError, r"batch must hold indices in the range \[0, 3\), got 3"),
        ({"batch": torch.zeros(21)}, TypeError, "batch must have dtype int64 or int32"),
        ({"batch": torch.zeros(4).long()}, ValueError, r"batch must have shape \[21\]"),
        ({"reduce": "max"}, ValueError, "reduce must be one of"),
        ({"coreset": torch.zeros(LANDMARKS, 5)}, ValueError, "coreset must have shape"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    given = dict(zip(("v", "coreset", "k", "batch"), inputs(), strict=True))
    with pytest.raises(error, match=message):
        ops.coreset_pool(**given | change)
