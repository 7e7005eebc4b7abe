"""What `make gpu-check` asks first: each op at the usual shapes, and a short training run."""

import pytest
import torch
from judge import assert_parity, each_dtype, heavy

from fmgnn_fast import use_backend
from fmgnn_fast.backends import METHODS, OPS
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.default_model import AUTOCAST_TOLERANCE, VARIANTS, SmallTask

pytestmark = [pytest.mark.only("triton", "cuda"), pytest.mark.slow]

HAS_GPU = torch.cuda.is_available()
HEADLINE_OPS = ("fuse_tangent", "coreset_readout", "cdist", "aggregate")
OTHER_OPS = [op for op in (*OPS, *METHODS) if op not in HEADLINE_OPS]
STEPS = 5 if HAS_GPU else 2


@each_dtype(torch.float32, torch.bfloat16)
@pytest.mark.parametrize(
    ("op", "width"),
    [
        *((op, 64) for op in HEADLINE_OPS),
        *(heavy(op, 128) for op in HEADLINE_OPS),
        *(heavy(op, 64) for op in OTHER_OPS),
    ],
)
def test_the_usual_shapes(cell, op, width, dtype):
    case = parity.build(op, rows=3001 if HAS_GPU else 9, width=width, columns=100)
    assert_parity(case.rounded(dtype), cell)


def train(device, *, autocast=False, compiled=False, in_a_graph=False):
    """The losses, and how far the parameters have moved."""
    task = SmallTask(VARIANTS[0]._replace(autocast=autocast)).to(device)
    start = torch.nn.utils.parameters_to_vector(task.parameters()).detach()
    optimizer = torch.optim.SGD(task.parameters(), lr=0.05)

    def step():
        optimizer.zero_grad()
        loss = task()[1]
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses = [step()]  # builds the graph of the edges, and compiles the kernels
    if compiled:
        task.compile(fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    if in_a_graph:
        step = captured(step)
    losses += [step() for _ in range(STEPS - 1)]
    moved = torch.nn.utils.parameters_to_vector(task.parameters()).detach() - start
    return torch.stack(losses).cpu(), moved.cpu()


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        loss = step()

    def replay():
        graph.replay()
        return loss.clone()

    return replay


@pytest.mark.parametrize("mode", ["eager", "autocast", "compiled", "in_a_graph"])
def test_training(cell, mode):
    if mode == "in_a_graph" and not HAS_GPU:
        pytest.skip("needs a GPU")
    # A graph cannot be captured on the default stream. With no GPU this does nothing.
    with torch.cuda.stream(torch.cuda.Stream() if HAS_GPU else None):
        losses, moved = train(cell.device, **({} if mode == "eager" else {mode: True}))
    with use_backend("reference"):
        right_losses, right_moved = train(cell.device, autocast=mode == "autocast")
    tolerance = AUTOCAST_TOLERANCE if mode == "autocast" else 1e-3
    assert losses[-1] < losses[0]
    torch.testing.assert_close(losses, right_losses, rtol=tolerance / 10, atol=0)
    assert (moved - right_moved).norm() < tolerance * right_moved.norm()
