"""The layers under `fully_shard` give the average of the processes' gradients."""

import copy

import pytest
import torch
import torch.distributed as dist
from processes import in_processes
from shards import mesh_of, whole
from torch.testing import assert_close

from fmgnn_fast import nn
from fmgnn_fast.nn.utils import share_statistics, unsqueeze_scalars

fsdp = pytest.importorskip("torch.distributed.fsdp")


def sharded(model, **options):
    return fsdp.fully_shard(model, mesh=mesh_of(), **options)


def rows_of(rank):
    return 0.3 * torch.randn(9, 5, generator=torch.Generator().manual_seed(rank))


def on_a_graph(model, rank):
    return model(rows_of(rank), torch.arange(8).view(2, 4) + rank).square().sum()


def assert_averaged(model, unsharded, loss_of):
    loss_of(model, dist.get_rank()).backward()
    ((loss_of(unsharded, 0) + loss_of(unsharded, 1)) / 2).backward()
    for ours, right in zip(model.parameters(), unsharded.parameters(), strict=True):
        assert (ours.grad is None) == (right.grad is None)
        if right.grad is not None:
            assert_close(whole(ours.grad).view_as(right), right.grad)


def layer_by_layer():
    """The model joins the stages of its layers, unless FSDP2's hooks must see them."""
    unsharded = nn.FMGNN(5, 4, 2, 3, coreset_size=6, learn_curvature=True)
    model = copy.deepcopy(unsharded)
    for conv in model.convs:
        sharded(conv)
    assert_averaged(sharded(model), unsharded, on_a_graph)


def with_scalars():
    unsharded = torch.nn.Sequential(
        nn.LorentzLinear(5, 4, learn_curvature=True), nn.LorentzBatchNorm(4)
    )
    model = sharded(unsqueeze_scalars(copy.deepcopy(unsharded)))
    assert_averaged(model, unsharded, lambda model, rank: model(rows_of(rank)).square().sum())
    unsharded.load_state_dict({name: whole(x) for name, x in model.state_dict().items()})


def with_the_entities_apart():
    def loss_of(model, rank):
        heads = torch.arange(3) + rank
        return model.softmax_loss(heads, heads % 3, 2 * heads)

    unsharded = nn.RotH(9, 3, 4, init_std=0.3)
    model = copy.deepcopy(unsharded)
    sharded(model.node_emb)
    fsdp.register_fsdp_forward_method(sharded(model), "softmax_loss")
    assert_averaged(model, unsharded, loss_of)


def in_mixed_precision():
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for prepare in (lambda model: model), share_statistics:
        exact = prepare(nn.FMGNN(5, 4, 2, 3, coreset_size=6, norm="batch"))
        model = sharded(copy.deepcopy(exact), mp_policy=policy)
        for training in True, False:
            found, right = (on_a_graph(m.train(training), dist.get_rank()) for m in (model, exact))
            assert found.item() == pytest.approx(right.item(), rel=0.05)
            found.backward()


def built_on_meta():
    def build():
        return nn.FMGNN(5, 4, 2, 3, coreset_size=6, learn_curvature=True)

    with torch.device("meta"):
        model = build()
    sharded(model).to_empty(device="cpu").reset_parameters()
    found = dict(model.named_parameters())
    for name, right in build().named_parameters():
        if name.endswith((".k", ".coreset")):  # the others are drawn
            assert_close(whole(found[name]), right)


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [layer_by_layer, with_scalars, with_the_entities_apart, in_mixed_precision, built_on_meta],
)
def test_a_sharded_model(check):
    in_processes(2, check)
