"""With `share_statistics`, a batch norm in each process acts as one does on the joined batch."""

import copy
import importlib.util
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from processes import in_processes, own_rows
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from fmgnn_fast import nn, ops
from fmgnn_fast.nn._state_norm import StateNorm
from fmgnn_fast.nn.utils import share_statistics

K, EXACT = -0.7, {"rtol": 1e-8, "atol": 1e-10}
CURVED = {"curvature": K, "learn_curvature": True}
IMAGE = 3, 2, 2


class InHypll(torch.nn.Module):
    """One of HypLL's norms, on plain tensors."""

    def __init__(self, name, is_flat=False, **options):
        from hypll.manifolds.euclidean import Euclidean
        from hypll.manifolds.poincare_ball import Curvature

        from fmgnn_fast import hypll

        super().__init__()
        ball = hypll.PoincareBall(Curvature(0.0, requires_grad=True))
        self.norm = getattr(hypll.nn, name)(3, Euclidean() if is_flat else ball, **options)

    def forward(self, x):
        from hypll.tensors import ManifoldTensor

        return self.norm(ManifoldTensor(x, self.norm.manifold, 1)).tensor


# Each layer, and the shape of a row of its input.
NORMS = {
    "lorentz": (partial(nn.LorentzBatchNorm, 3, **CURVED), (3,)),
    "lorentz images": (partial(nn.LorentzBatchNorm2d, 3, curvature=K), IMAGE),
    "midpoint": (partial(nn.PoincareBatchNorm2d, 3, **CURVED), IMAGE),
    "frechet": (partial(nn.PoincareBatchNorm2d, 3, mean="frechet", **CURVED), IMAGE),
    "flat frechet": (partial(nn.PoincareBatchNorm2d, 3, mean="frechet", curvature=0.0), IMAGE),
    "states": (partial(StateNorm, "batch", 3, 0.5), (2, 3)),
}
if importlib.util.find_spec("hypll"):
    NORMS |= {
        "hypll": (partial(InHypll, "HBatchNorm"), (3,)),
        "hypll images": (partial(InHypll, "HBatchNorm2d", use_midpoint=True), IMAGE),
        "hypll, euclidean": (partial(InHypll, "HBatchNorm", is_flat=True), (3,)),
    }


def twins(make, dtype=torch.float64, group=None):
    alone = make().to(dtype)
    with torch.no_grad():
        for parameter in alone.parameters():
            parameter += 0.2 * torch.rand_like(parameter)
    return alone, share_statistics(copy.deepcopy(alone), group)


def points(rows, shape, spread=0.5):
    v = spread * torch.randn(sum(rows), *shape, dtype=torch.float64) + 0.2
    return ops.expmap0(v.movedim(1, -1), K).movedim(-1, 1)


def after_a_pass(layer, x, weights, needs_gradient=True):
    layer.zero_grad()
    x = x.clone().requires_grad_(needs_gradient)
    out = layer(x)
    (out * weights).sum().backward()
    found = {name: p.grad for name, p in layer.named_parameters()} | dict(layer.named_buffers())
    return found | {"out": out.detach(), "x": x.grad}


def both_ways(alone, shared, x, rows, group=None, needs_gradient=True):
    """This process's results, with the parameters' gradients summed, and what they should be."""
    own, weights = own_rows(rows, group), torch.randn_like(x)
    right = after_a_pass(alone, x, weights)
    right |= {"out": right["out"][own], "x": right["x"][own] if needs_gradient else None}
    found = after_a_pass(shared, x[own], weights[own], needs_gradient)
    for parameter in shared.parameters():
        dist.all_reduce(parameter.grad, group=group)
    return found, right


def uneven_rows(splits):
    for name, (make, shape) in NORMS.items():
        alone, shared = twins(make)
        for rows in splits:
            needs_gradient = rows[dist.get_rank()] > 0  # as for a `torch.empty` with no rows
            results = both_ways(alone, shared, points(rows, shape), rows, None, needs_gradient)
            assert_close(*results, **EXACT, msg=lambda text, at=(name, rows): f"{at}: {text}")
        x = points([4], shape)
        if dist.get_rank() == 0:  # in evaluation it waits for no one
            assert_close(shared.eval()(x), alone.eval()(x), **EXACT)


def test_two_processes_have_the_results_of_one():
    in_processes(2, uneven_rows, [(5, 2), (0, 4)])


@pytest.mark.slow
def test_three_processes_have_the_results_of_one():
    in_processes(3, uneven_rows, [(3, 3, 3), (6, 0, 1), (1, 1, 0)])


def narrow_dtypes():
    rows = 40, 23
    for name, (make, shape) in NORMS.items():
        for dtype, rounding in (torch.float32, 2e-5), (torch.bfloat16, 2**-6):
            x = points(rows, shape).to(dtype)
            with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
                found, right = both_ways(*twins(make, torch.float32), x, rows)
            for key, value in right.items():
                assert found[key].dtype == value.dtype
                assert (found[key] - value).norm() <= rounding * value.norm(), (name, dtype, key)

    # The midpoint of points that are spread by the boundary is far from their Fréchet mean.
    make, shape = NORMS["frechet"]
    x = points(rows, shape, spread=3.0)
    assert_close(*both_ways(*twins(partial(make, learn_curvature=False)), x, rows), **EXACT)

    for make, shape in NORMS["frechet"], NORMS["lorentz"]:
        layer, x = share_statistics(make()), points([4], shape).float()
        assert layer(x if dist.get_rank() else x * torch.inf).isnan().all()
        assert_close(layer.state_dict(), make().state_dict())  # the averages pass over it


@pytest.mark.slow
def test_narrow_dtypes_far_points_and_an_overflow():
    in_processes(2, narrow_dtypes)


def training():
    rank, rows = dist.get_rank(), (6, 3)
    alone, shared = twins(partial(nn.FMGNN, 4, 6, 2, 3, coreset_size=5, norm="batch"))
    x, labels, own = points(rows, (4,)), torch.randint(3, (sum(rows),)), own_rows(rows)
    edges = [torch.randint(count, (2, 8)) for count in rows]
    loss = partial(torch.nn.functional.cross_entropy, reduction="sum")
    loss(alone(x, torch.cat([edges[0], edges[1] + rows[0]], 1)), labels).backward()
    wrapped = DistributedDataParallel(shared)
    (len(rows) * loss(wrapped(x[own], edges[rank]), labels[own])).backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (shared, alone)), **EXACT)
    assert_close(shared.state_dict(), alone.state_dict(), **EXACT)

    make, shape = NORMS["frechet"]
    alone, shared = twins(make)
    shared.compile(backend="eager")
    assert_close(*both_ways(alone, shared, points(rows, shape), rows), **EXACT)


@pytest.mark.slow
def test_a_model_under_ddp_and_a_compiled_layer():
    in_processes(2, training)


def a_node_in_both():
    alone, shared = twins(NORMS["states"][0])
    x, held = points([7], (2, 3)).requires_grad_(), (slice(0, 5), slice(3, 7))
    weights, rank = torch.randn(2, 7, 2, 3), dist.get_rank()
    shared.counted = (torch.arange(7) >= 5 * rank)[held[rank]]
    out, right = shared(x[held[rank]]), alone(x)
    assert_close(out, right[held[rank]], **EXACT)
    (found,) = torch.autograd.grad((out * weights[rank, held[rank]]).sum(), x)
    dist.all_reduce(found)
    loss = sum((right * weights[one])[rows].sum() for one, rows in enumerate(held))
    assert_close(found, torch.autograd.grad(loss, x)[0], **EXACT)
    assert_close(shared.state_dict(), alone.state_dict(), **EXACT)


@pytest.mark.slow
def test_a_node_that_two_processes_hold_counts_once():
    in_processes(2, a_node_in_both)


def copies():
    (make, shape), rows = NORMS["lorentz"], (4, 2, 3)
    alone, shared = twins(make)
    shared = pickle.loads(pickle.dumps(shared))
    assert_close(*both_ways(alone, shared, points(rows, shape), rows), **EXACT)

    outer, middle = dist.new_group([0, 2]), dist.new_group([1])
    rows, group = ((4,), middle) if dist.get_rank() == 1 else ((3, 5), outer)
    alone, shared = twins(make, group=group)
    x = points(rows, shape)
    assert_close(*both_ways(alone, copy.deepcopy(shared), x, rows, group), **EXACT)
    opened = pickle.loads(pickle.dumps(shared))
    with pytest.raises(RuntimeError, match="pickled with a subgroup"):
        opened(x)
    return shared, x, share_statistics(opened, group)(x[own_rows(rows, group)]).detach()


@pytest.mark.slow
def test_a_layer_with_a_group_is_copied_and_pickled():
    (layer, x, first), _, (_, _, last) = in_processes(3, copies)
    assert_close(layer(x), torch.cat([first, last]), **EXACT)  # here it is alone
    assert layer.state_dict().keys() == NORMS["lorentz"][0]().state_dict().keys()


def bad_input():
    is_odd = dist.get_rank() == 1
    for make, shape in NORMS.values():
        layer, x = share_statistics(make()), points([4], shape).float()
        with pytest.raises(ValueError, match="shape"):
            layer(x.narrow(shape.index(3) + 1, 0, 2) if is_odd else x)
        with pytest.raises(ValueError, match="the precision must be the same"):
            layer(x.double() if is_odd else x)
        assert layer(x).isfinite().all()
    with pytest.raises(ValueError, match="2 or more points with those of the other processes"):
        share_statistics(nn.LorentzBatchNorm(3))(torch.zeros(int(is_odd), 3))


@pytest.mark.slow
def test_bad_input_in_one_process_raises_in_all():
    in_processes(2, bad_input, timeout=30)
    with pytest.raises(TypeError, match="group must be a ProcessGroup"):
        share_statistics(nn.LorentzBatchNorm(3), 0)
