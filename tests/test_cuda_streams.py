"""Both GPU back ends queue their work on torch's stream, and never wait for the host."""

import pytest
import torch
import torch.nn.functional as F
from judge import every_op

from fmgnn_fast import Graph, ops, use_backend
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.nn import FMGNN

pytestmark = pytest.mark.only("triton", "cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Training:
    """Steps on a loss that goes through every op, with learned curvatures."""

    def __init__(self, device, nodes=12, width=8):
        torch.manual_seed(0)
        self.x = torch.randn(nodes, width).to(device)
        self.pairs = torch.randint(nodes, (2, 3 * nodes)).to(device)
        self.graph = Graph.from_edge_index(self.pairs, nodes)
        self.model = FMGNN(width, width, 1, width, coreset_size=5).to(device)
        self.learned = [
            start.to(device).requires_grad_()
            for start in (torch.tensor([-1.0, 0.5]), torch.rand(2, 2), torch.rand(width) / 9)
        ]
        self.start = torch.cat([x.detach().flatten() for x in self.learned])
        self.optimizer = torch.optim.SGD([*self.model.parameters(), *self.learned], lr=0.01)

    def loss(self):
        k, lam, bias = self.learned
        v = F.normalize(self.model(self.x, self.graph)) / 2
        states = ops.fuse(ops.fuse_tangent(v[:, None], lam, k, bias) / 2, lam, k)
        x, y = ops.expmap0(self.x / 9, k[0]), ops.project(states[:, 0], k[0])
        terms = (
            ops.logmap0(ops.mobius_add(x, y, k[0]), k[0]),
            ops.dist(x, y, k[0]),
            ops.cdist(x, states[:, 1], k[1]),
            ops.pair_sqdist(y, self.pairs, k[0]),
            ops.coreset_readout(states, self.x[:5] / 9, k),
        )
        return sum(term.square().mean() for term in terms)

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()

    def progress(self):
        return torch.cat([x.detach().flatten() for x in self.learned]) - self.start

    def assert_took(self, steps):
        with use_backend("reference"):
            plain = Training(self.x.device)
            for _ in range(steps):
                plain.step()
        assert plain.progress()[:2].abs().min() > 1e-4, "the curvatures hardly learn"
        torch.testing.assert_close(self.progress(), plain.progress(), rtol=1e-3, atol=2e-6)


def test_a_step_follows_the_reference(cell):
    pytest.importorskip("triton")
    training = Training(cell.device)
    training.step()
    training.assert_took(1)


@needs_gpu
def test_a_step_never_waits_for_the_host(cell):
    training = Training(cell.device)
    training.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        training.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    training.assert_took(2)


@needs_gpu
def test_a_step_replays_from_a_cuda_graph(cell):
    training, graph, stream = Training(cell.device), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        training.step()  # compiles and loads the kernels
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        training.step()
    for _ in range(3):
        graph.replay()
    training.assert_took(4)


@needs_gpu
@every_op
def test_kernels_run_on_the_current_stream(cell, op):
    case = parity.build(op).rounded(torch.float32).on(cell.device)
    # An incoming gradient from the host would make backward wait for the stream.
    case = parity.Case(op, case.arguments, torch.rand_like(case.call()))
    expected = parity.evaluate(case)
    right = case.first.clone()
    case.first.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would overtake the copy, and read NaN.
        torch.cuda._sleep(200_000_000)
        case.first.copy_(right)
        found = parity.evaluate(case)
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_kernels_run_on_the_device_of_their_tensors(cell, op):
    case = parity.build(op).rounded(torch.float32)
    found, expected = (parity.evaluate(case.on(torch.device("cuda", index))) for index in (1, 0))
    assert (found["value"].device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(found, expected, check_device=False)
