"""The stand-in GPU notices what the tests that use it rely on it to notice."""

import pytest
import torch
from stand_in_gpu import on_stand_in_gpu
from stand_in_gpu.counts import counted

from fmgnn_fast import ops


@on_stand_in_gpu
def test_it_counts_waits_copies_and_atomic_sums():
    x, index, large = torch.rand(4).cuda(), torch.tensor([0, 0, 1, 2]).cuda(), torch.rand(1 << 15)
    events = {
        "waits": [x[0].item, x.cpu, x.nonzero, index.unique, lambda: x[x > 0], lambda: x[[0, 1]]],
        "blocking_copies": [large.cuda, lambda: large.cuda(non_blocking=True)],
        "copies": [lambda: large.pin_memory().cuda(non_blocking=True)],
        "unordered_sums": [lambda: x.index_add(0, index, x), lambda: x.scatter_add(0, index, x)],
    }
    for kind, calls in events.items():
        for call in calls:
            with counted() as counts:
                call()
            assert getattr(counts, kind).total() == 1, (kind, counts)
            assert bool(counts.waits) == (kind in ("waits", "blocking_copies")), (kind, counts)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.rand(4)


@on_stand_in_gpu
def test_an_op_is_launched_through_triton_and_has_the_values_of_the_cpu():
    def passes(x):
        out = ops.expmap0(x.requires_grad_(), -1.0)
        return out, *torch.autograd.grad(out.square().sum(), x)

    x = torch.rand(5, 3)
    on_gpu = x.cuda()
    with counted() as counts:
        found = passes(on_gpu)
    assert counts.triton_launches.total() == 2, counts
    torch.testing.assert_close([part.cpu() for part in found], passes(x), rtol=0, atol=0)


@on_stand_in_gpu
def test_a_graph_works_only_when_replayed_and_not_on_freed_memory():
    total, term, graph = torch.zeros(2).cuda(), torch.ones(2).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        total += 2 * term
        graph.capture_end()
    assert total.tolist() == [0, 0]
    graph.replay()
    term.fill_(3)
    graph.replay()
    assert total.tolist() == [8, 8]
    del term
    with pytest.raises(AssertionError, match="freed"):
        graph.replay()
