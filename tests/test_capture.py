"""A step is replayed as a CUDA graph or, where it cannot be, goes on eagerly to the same result."""

import itertools
import warnings

import pytest
import torch
from stand_in_gpu import on_stand_in_gpu
from stand_in_gpu.counts import counted

from fmgnn_fast.app.runs.capture import CapturedStep

STEPS = 6


def descend(fault, *, captured):
    """The losses, the weights and the warnings of a few steps with noise, and their counts."""
    weights = torch.ones(5, device="cuda", requires_grad=True)
    optimizer = torch.optim.Adam([weights], 0.1, fused=True, capturable=True)
    generator, host = torch.Generator("cuda").manual_seed(1), {}
    torch.manual_seed(2)

    def step():
        noise = torch.rand(5, device="cuda", generator=generator) + torch.rand(5, device="cuda")
        loss = (weights * noise).square().sum() * (host["step"] if fault == "number" else 1)
        if fault == "address":
            loss = loss * host["kept"][-1]
        if fault == "wait":
            loss.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def state():
        return itertools.chain([weights], optimizer.state[weights].values())

    run = CapturedStep(step, state, weights.device, [generator]) if captured else step
    losses = []
    with warnings.catch_warnings(record=True) as warned, counted() as counts:
        warnings.simplefilter("always")
        for host["step"] in range(1, STEPS + 1):
            host.setdefault("kept", []).append(weights.new_full((), host["step"]))
            losses.append(run())
    return torch.stack(losses).tolist(), weights.tolist(), [str(w.message) for w in warned], counts


@pytest.mark.parametrize(
    ("fault", "replays", "warning"),
    [
        (None, STEPS - 2, None),
        ("wait", 0, "could not be captured as a CUDA graph (CUDA error: _local_scalar_dense"),
        ("number", 1, "gave another result"),
        ("address", 1, "gave another result"),
    ],
)
@pytest.mark.pairwise
@on_stand_in_gpu
def test_a_captured_step_gives_the_eager_result(fault, replays, warning):
    *expected, _, _ = descend(fault, captured=False)
    *found, warned, counts = descend(fault, captured=True)
    assert found == expected, (found, expected)
    assert counts.replays.total() == replays, counts
    assert [warning in message for message in warned] == [True] * bool(warning), warned


def test_on_the_cpu_a_step_is_only_called():
    total = torch.zeros(())
    step = CapturedStep(lambda: total.add_(1).clone(), lambda: [total], total.device)
    assert [step().item() for _ in range(4)] == [1, 2, 3, 4]
