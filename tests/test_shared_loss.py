"""`contrastive_loss` over a group gives what one process gives for the joined batch.

Every process draws the whole batch, and so can check its own rows.
"""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import in_processes, own_rows
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from fmgnn_fast import lorentz, use_backend
from fmgnn_fast.diagnostics.measure import track_memory
from fmgnn_fast.lorentz import _shared_loss

K, SCALE = -0.7, 2.5
EXACT = {"rtol": 1e-9, "atol": 1e-11}


def batch(rows, dtype=torch.float64, width=5):
    x, y = torch.randn(2, sum(rows), width, dtype=torch.float64).to(dtype)
    return [x, y, torch.tensor(K, dtype=torch.float64), torch.tensor(SCALE, dtype=torch.float64)]


def with_gradients(inputs, weights, needs=(True,) * 4, **options):
    leaves = [x.clone().requires_grad_(need) for x, need in zip(inputs, needs, strict=True)]
    out = lorentz.contrastive_loss(*leaves, **options)
    (out * weights).sum().backward()
    return [out.detach(), *(leaf.grad for leaf in leaves)]


def both_ways(inputs, rows, group=None, needs=(True,) * 4):
    """This process's losses and gradients, and what they should be, from float64."""
    group = group or dist.group.WORLD
    own, weights = own_rows(rows, group), torch.randn(sum(rows), 2).to(inputs[0].dtype)
    whole = with_gradients([x.double() for x in inputs], weights.double(), reduction="none")
    mine = [inputs[0][own], inputs[1][own], *inputs[2:]]
    found = with_gradients(mine, weights[own], needs, reduction="none", group=group)
    return found, [*(x[own] for x in whole[:3]), *(x / len(rows) for x in whole[3:])]


def with_small_pieces():
    return mock.patch.multiple(_shared_loss, _LEAST_SQUARE=3, _MOST_IN_STRIP=8)


def uneven_rows(splits, backend="cpu"):
    with with_small_pieces(), use_backend(backend):
        for rows in splits:
            assert_close(*both_ways(batch(rows), rows), **EXACT)


def test_two_processes_have_the_losses_and_gradients_of_one():
    in_processes(2, uneven_rows, [(4, 4), (13, 5), (0, 3), (1, 1), (0, 0)])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_three_processes_have_the_losses_and_gradients_of_one(backend):
    in_processes(3, uneven_rows, [(4, 4, 4), (11, 2, 7), (5, 0, 6), (0, 0, 1)], backend)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the points lie on the CPU")
def test_the_ring_runs_on_tritons_kernels():
    pytest.importorskip("triton")
    in_processes(2, uneven_rows, [(4, 3)], "triton")


def narrow_dtypes():
    rows = 300, 170, 129
    for dtype, rounding in (torch.float32, 2e-6), (torch.bfloat16, 2**-8), (torch.float16, 2**-11):
        found, right = both_ways(batch(rows, dtype), rows)
        assert [x.dtype for x in found] == [dtype] * 3 + [torch.float64] * 2
        for one, other in zip(found, right, strict=True):
            assert (one - other).norm() <= rounding * other.norm()

    x, y = (points[own_rows(rows)].requires_grad_() for points in batch(rows, torch.half)[:2])
    with torch.autocast("cpu", torch.half):
        loss = lorentz.contrastive_loss(x, y, K, group=dist.group.WORLD)
    right = lorentz.contrastive_loss(x.float(), y.float(), K, group=dist.group.WORLD)
    assert_close(loss, right)
    scaled = torch.autograd.grad(65_536 * loss, x)[0].float() / 65_536
    assert_close(scaled, torch.autograd.grad(right, x)[0].float(), rtol=2e-3, atol=1e-6)

    # Far from all others, a pair has a loss that `logsumexp - logit` would round to 0.
    rows = 4, 3, 2
    x = lorentz.expmap0(2 * torch.eye(9), K)
    with with_small_pieces():
        found, right = both_ways([x, 1.01 * x, torch.tensor(K), torch.tensor(7.0)], rows)
    assert right[0].max() < 1e-7
    for one, other in zip(found, right, strict=True):
        assert (one - other).norm() <= 3e-5 * other.norm()


@pytest.mark.slow
def test_narrow_dtypes_lose_only_their_rounding():
    in_processes(3, narrow_dtypes)


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ModuleList(torch.nn.Linear(5, 4) for _ in "xy")
        self.logs = torch.nn.Parameter(torch.tensor([0.0, 1.0]))

    def forward(self, x, y):
        k, scale = -self.logs[0].exp(), self.logs[1].exp()
        return lorentz.expmap0(self.heads[0](x), k), lorentz.expmap0(self.heads[1](y), k), k, scale


def training():
    alone, shared = (Towers().double() for _ in range(2))
    shared.load_state_dict(alone.state_dict())
    wrapped = DistributedDataParallel(shared)
    optimizer = torch.optim.SGD([*alone.parameters(), *shared.parameters()], lr=0.5)
    compiled = torch.compile(lorentz.contrastive_loss, backend="aot_eager")
    for rows, loss_of in ((7, 2, 4), lorentz.contrastive_loss), ((3, 0, 5), compiled):
        (x, y, *_), own = batch(rows), own_rows(rows)
        right = lorentz.contrastive_loss(*alone(x, y))
        found = loss_of(*wrapped(x[own], y[own]), group=dist.group.WORLD)
        assert_close(found, right, **EXACT)
        optimizer.zero_grad()
        (right + found).backward()
        optimizer.step()
        assert_close(shared.state_dict(), alone.state_dict(), **EXACT)


@pytest.mark.slow
def test_under_ddp_the_mean_trains_as_one_process():
    in_processes(3, training)


def partial_needs():
    rank, rows = dist.get_rank(), (6, 4, 5)
    for by_rank in ("x", "", ""), ("", "y", "x"), ("ks", "", "k"), ("", "s", ""):
        needs = [letter in by_rank[rank] for letter in "xyks"]
        with with_small_pieces():
            found, right = both_ways(batch(rows), rows, needs=needs)
        for position, letter in (3, "k"), (4, "s"):  # those that ask share the whole gradient
            right[position] *= len(rows) / max("".join(by_rank).count(letter), 1)
        right[1:] = [x if need else None for x, need in zip(right[1:], needs, strict=True)]
        assert_close(found, right, **EXACT)

    x, y = (points.requires_grad_() for points in batch(rows)[:2])
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            own = own_rows(rows)
            found = lorentz.contrastive_loss(x[own], y[own], K, group=dist.group.WORLD)
            assert_close(found, lorentz.contrastive_loss(x, y, K), **EXACT)

    outer, middle = dist.new_group([0, 2]), dist.new_group([1])
    rows, group = ((4,), middle) if rank == 1 else ((3, 5), outer)
    assert_close(*both_ways(batch(rows), rows, group), **EXACT)
    with pytest.raises(ValueError, match="one that this process belongs to"):
        lorentz.contrastive_loss(x, y, K, group=outer if rank == 1 else middle)


@pytest.mark.slow
def test_some_gradients_no_gradients_and_subgroups():
    in_processes(3, partial_needs)


def bad_input():
    x, is_odd = torch.randn(4, 3, requires_grad=True), dist.get_rank() == 1
    good = {"x": x, "y": x, "k": K, "scale": SCALE, "group": dist.group.WORLD}
    for change, error, words in [
        ({"y": x[:2]}, ValueError, "y must have shape"),
        ({"x": None}, TypeError, "x must be a tensor"),
        ({"k": 1.0}, ValueError, "k must be at most 0"),
        ({"k": -2.0}, ValueError, "k must be the same .* -0.7 in process 0 and -2.0 in process 1"),
        ({"scale": 1.0}, ValueError, "scale must be the same"),
        ({"reduction": "none"}, ValueError, "reduction must be the same"),
        ({"x": x[:, :2], "y": x[:, :2]}, ValueError, "the width must be the same"),
        ({"x": x.double(), "y": x.double()}, ValueError, "the precision must be the same"),
        ({"x": x.to("meta"), "y": x.to("meta")}, ValueError, "got a tensor on meta"),
    ]:
        with pytest.raises(error, match=words):
            lorentz.contrastive_loss(**good | (change if is_odd else {}))
    off = torch.no_grad() if is_odd else contextlib.nullcontext()
    with off, pytest.raises(RuntimeError, match="process 1 of the group has gradients switched"):
        lorentz.contrastive_loss(**good)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(lorentz.contrastive_loss(**good), x, create_graph=True)
    # The group is still in step, and a last bit may differ.
    return lorentz.contrastive_loss(**good | {"scale": SCALE * (1 + is_odd * 2**-23)}).item()


def test_bad_input_in_one_process_raises_in_all():
    first, second = in_processes(2, bad_input, timeout=30)
    assert first == second > 0
    with pytest.raises(TypeError, match="group must be a ProcessGroup"):
        lorentz.contrastive_loss(*batch([2]), group="all")


def peak_bytes(rows, width):
    x, y = (torch.randn(rows[dist.get_rank()], width, requires_grad=True) for _ in "xy")
    with track_memory(x.device) as memory:
        lorentz.contrastive_loss(x, y, K, group=dist.group.WORLD).backward()
    return memory.peak


@pytest.mark.slow
def test_memory_follows_the_local_batch():
    rows, width = 1024, 32
    four, eight = (max(in_processes(n, peak_bytes, [rows] * n, width)) for n in (4, 8))
    uneven = max(in_processes(3, peak_bytes, [rows, rows - 1, rows - 300], width))
    assert four < 12 * rows * width * 4  # which is a tenth of one [n, N]
    assert uneven < rows * rows * 4
    assert eight < 1.05 * four
