"""Calls on DTensors in each process of a group, held to the same calls on plain tensors."""

import contextlib

import torch
import torch.distributed as dist
from torch.testing import assert_close


def mesh_of(*shape):
    from torch.distributed.tensor import init_device_mesh

    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


def spread(x, mesh, placements):
    """A leaf with the values of `x`, which is plain for None. A pending sum has uneven terms."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    x = x.detach().clone()
    if placements is not None and placements[0].is_partial():
        ranks = dist.get_world_size()
        share = (dist.get_rank() + 1) / (ranks * (ranks + 1) / 2)
        x = DTensor.from_local(x * share, mesh, placements)
    elif placements is not None:
        x = distribute_tensor(x, mesh, placements, src_data_rank=None)
    return x.requires_grad_(x.is_floating_point())


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def answers(call, inputs, order=1):
    """The result and its derivatives. The gradient that comes back is placed as the result is."""
    out = call(*inputs)
    leaves = [x for x in inputs if x.requires_grad]
    incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    if hasattr(out, "placements"):
        placements = [one if one.is_shard() else _replicated() for one in out.placements]
        incoming = spread(incoming, out.device_mesh, placements).detach()
    found = [out, *torch.autograd.grad(out, leaves, incoming, True, order > 1, allow_unused=True)]
    if order > 1:
        squares = sum(whole(x).square().sum() for x in found[1:] if x is not None)
        found += torch.autograd.grad(squares, leaves, allow_unused=True)
    return found


def _replicated():
    from torch.distributed.tensor import Replicate

    return Replicate()


def assert_as_in_one_process(call, inputs, mesh, placements, expected=None, order=1, name=""):
    """`placements` has those of each input. Returns the result's, and the number of collectives."""
    expected = expected or answers(call, [spread(x, mesh, None) for x in inputs], order)
    given = [spread(x, mesh, one) for x, one in zip(inputs, placements, strict=True)]
    with counted_collectives() as collectives:
        found = answers(call, given, order)
    message = f"{name} with the placements {placements}: {{}}".format
    for ours, right in zip(found, expected, strict=True):
        assert (ours is None) == (right is None), message("a gradient is missing")
        if right is not None:
            assert ours.shape == right.shape, message(f"the shape is {ours.shape}")
            assert_close(*_own_parts(ours, right), rtol=1e-9, atol=1e-10, msg=message)
    return found[0].placements, len(collectives)


def _own_parts(ours, right):
    """Each process compares its own shard, which takes no collective."""
    if not hasattr(ours, "placements") or any(one.is_partial() for one in ours.placements):
        return whole(ours), right
    return ours.to_local(), spread(right, ours.device_mesh, ours.placements).to_local()


@contextlib.contextmanager
def counted_collectives():
    """Lists the collectives of the default group. Unlike a dispatch mode, it changes no call."""
    group, seen = dist.group.WORLD, []
    before = group._get_sequence_number_for_group()
    yield seen
    seen += range(before, group._get_sequence_number_for_group())
