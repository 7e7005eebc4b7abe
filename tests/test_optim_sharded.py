"""Sharded parameters take the unsharded step, in two processes that talk over loopback."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from optimizers import MANIFOLDS, ROWS, gradient, optimizer_of, table, take_steps
from torch.testing import assert_close

from fmgnn_fast import optim

PROCESSES = 2


class Table(torch.nn.Module):
    def __init__(self, points):
        super().__init__()
        self.points = points

    def forward(self, slopes):
        return (self.points * slopes).sum()


def with_fully_shard(name, manifold, mesh, rows=ROWS):
    """Each process has a batch of its own. The run goes on from a checkpoint half way."""
    from torch.distributed.checkpoint import state_dict as checkpoints
    from torch.distributed.fsdp import fully_shard

    def make():
        points = table(manifold)
        points.data = points.data[:rows]
        return Table(points)

    model, whole = fully_shard(make(), mesh=mesh), make()
    plain = optimizer_of(name, whole.parameters(), manifold, stabilize=2)
    options, saved = checkpoints.StateDictOptions(full_state_dict=True), None
    for seeds in (0, 2), (4, 6):
        optimizer = optimizer_of(name, model.parameters(), manifold, stabilize=2)
        if saved:
            checkpoints.set_optimizer_state_dict(model, optimizer, saved, options=options)
        for seed in seeds:
            model(gradient(seed + dist.get_rank())[:rows]).backward()
            whole((gradient(seed) + gradient(seed + 1))[:rows] / 2).backward()
            for each in optimizer, plain:
                each.step()
                each.zero_grad()
        saved = checkpoints.get_optimizer_state_dict(model, optimizer, options=options)
    assert_close(model.points.full_tensor(), whole.points.data)


def with_placements(name, manifold, mesh, placement):
    """The gradient is a pending sum. The run goes on from an unsharded one's state."""
    from torch.distributed.tensor import DTensor, Partial, distribute_tensor

    plain = optimizer_of(name, [whole := table(manifold)], manifold, stabilize=2)
    points = torch.nn.Parameter(distribute_tensor(take_steps(plain, [0]), mesh, [placement]))
    points.__dict__.update(whole.__dict__)  # its manifold
    optimizer = optimizer_of(name, [points], manifold, stabilize=2)
    optimizer.load_state_dict(plain.state_dict())
    for seed in 1, 2:
        points.grad = DTensor.from_local(gradient(seed) / PROCESSES, mesh, [Partial()])
        optimizer.step()
    assert points.placements == (placement,)
    assert_close(points.full_tensor(), take_steps(plain, [1, 2]))
    plain.load_state_dict(optimizer.state_dict())
    assert_close(take_steps(plain, [3]), take_steps_from_start(name, manifold, range(4)))


def take_steps_from_start(name, manifold, seeds):
    return take_steps(optimizer_of(name, [table(manifold)], manifold, stabilize=2), seeds)


def with_grad_scaler(name, mesh):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Table(table("curvature")), mesh=mesh)
    optimizer = optimizer_of(name, model.parameters(), fused=True)
    scaler, overflow = torch.amp.GradScaler("cpu"), torch.zeros(ROWS, 1)
    overflow[0] = torch.inf  # in the first process's rows only
    for slopes in gradient(5) + overflow, gradient(0), gradient(1):
        optimizer.zero_grad()
        scaler.scale(model(slopes)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(model.points.full_tensor(), take_steps_from_start(name, "curvature", range(2)))


def with_what_is_refused(name, mesh):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor import DTensor, Partial

    points = torch.nn.Parameter(DTensor.from_local(table("flat").data, mesh, [Partial()]))
    points.grad = points.detach().clone()
    with pytest.raises(ValueError, match="must be sharded or replicated"):
        optimizer_of(name, [points]).step()
    for manifold, views in itertools.product(["curvature", "lorentz", "flat"], [False, True]):
        model = FullyShardedDataParallel(
            Table(table(manifold)), device_id=torch.device("cpu"), use_orig_params=views
        )
        if manifold == "flat":
            optimizer_of(name, model.parameters(), manifold)
            continue
        with pytest.raises(ValueError, match=r"has flattened a parameter.*use fully_shard"):
            optimizer_of(name, model.parameters(), manifold)


def one_process(rank, store):
    from torch.distributed.tensor import Replicate, Shard, init_device_mesh

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=PROCESSES)
    mesh = init_device_mesh("cpu", (PROCESSES,))
    for name in optim.__all__:
        for manifold in MANIFOLDS:
            with_fully_shard(name, manifold, mesh)
            for placement in Shard(0), Shard(1), Replicate():
                with_placements(name, manifold, mesh, placement)
        with_fully_shard(name, "product", mesh, rows=1)  # the second process has none
        with_grad_scaler(name, mesh)
        with_what_is_refused(name, mesh)
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(not dist.is_available(), reason="this build of torch has no gloo")
def test_sharded_parameters_take_the_unsharded_step(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(one_process, (tmp_path / "store",), PROCESSES)
