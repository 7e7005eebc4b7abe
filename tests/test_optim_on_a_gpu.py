"""On the stand-in GPU, a step never waits, can be captured, and gives the CPU's result."""

import pytest
import torch
from optimizers import every_manifold, every_optimizer, gradient, optimizer_of, table, take_steps
from stand_in_gpu import on_stand_in_gpu
from stand_in_gpu.counts import counted
from torch.testing import assert_close

every_layout = pytest.mark.parametrize("layout", ["dense", "rows", "entries"])
RATES = [0.05, 0.02, 0.07, 0.01]


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            step()
        finally:
            graph.capture_end()
    return graph


def on_the_cpu(name, manifold, layout, **options):
    optimizer = optimizer_of(name, [table(manifold)], manifold, **options)
    for seed, rate in enumerate(RATES):
        optimizer.param_groups[0]["lr"] = rate
        points = take_steps(optimizer, [seed], layout)
    return points, optimizer.state_dict()["state"]


def assert_like(optimizer, expected):
    found = optimizer.param_groups[0]["params"][0].detach(), optimizer.state_dict()["state"]
    assert_close(found, expected, check_device=False)


@every_optimizer
@every_manifold
@every_layout
@pytest.mark.pairwise
@on_stand_in_gpu
def test_no_step_waits_or_copies(name, manifold, layout):
    options = {"weight_decay": 0.1, "stabilize": 2}
    points = table(manifold, "cuda")
    optimizer = optimizer_of(name, [points], manifold, **options)
    for seed, rate in enumerate(RATES):
        optimizer.param_groups[0]["lr"], points.grad = rate, gradient(seed, layout).cuda()
        with counted() as counts:
            optimizer.step()
        assert not counts.waits + counts.copies + counts.unordered_sums, counts
    assert_like(optimizer, on_the_cpu(name, manifold, layout, **options))


@every_optimizer
@every_manifold
@every_layout
@pytest.mark.pairwise
@on_stand_in_gpu
def test_replays_count_their_steps_and_follow_a_tensor_rate(name, manifold, layout):
    points, lr = table(manifold, "cuda"), torch.tensor(RATES[0], device="cuda")
    optimizer = optimizer_of(name, [points], manifold, lr, stabilize=3)
    take_steps(optimizer, [0], layout)
    graph = captured(optimizer.step)
    for seed, rate in enumerate(RATES[1:], 1):
        lr.fill_(rate)
        if layout == "dense":
            points.grad.copy_(gradient(seed))
        else:
            points.grad._indices().copy_(gradient(seed, layout)._indices())
            points.grad._values().copy_(gradient(seed, layout)._values())
        graph.replay()
    assert_like(optimizer, on_the_cpu(name, manifold, layout, stabilize=3))


@every_optimizer
@on_stand_in_gpu
def test_a_capture_that_would_replay_wrongly_is_refused(name):
    points = table("curvature", "cuda")
    points.grad = gradient(0).cuda()
    optimizer = optimizer_of(name, [points], lr=torch.tensor(0.05))
    optimizer.step()
    with pytest.raises(ValueError, match="must be on cuda:0 for a captured step"):
        captured(optimizer.step)
    with pytest.raises(RuntimeError, match="take a step before you capture one"):
        captured(optimizer_of(name, [points]).step)


@every_optimizer
@on_stand_in_gpu
def test_state_moves_between_the_cpu_and_the_gpu(name):
    expected = take_steps(optimizer_of(name, [table("curvature")]), range(6))
    state, points = None, table("curvature")
    for device, seeds in ("cuda", [0, 1]), ("cpu", [2, 3]), ("cuda", [4, 5]):
        lr = torch.tensor(0.05, dtype=torch.float64, device=device)
        optimizer = optimizer_of(name, [torch.nn.Parameter(points.detach().to(device))], lr=lr)
        if state:
            optimizer.load_state_dict(state)
        assert optimizer.param_groups[0]["lr"].device == lr.device
        points, state = take_steps(optimizer, seeds), optimizer.state_dict()
        state["param_groups"][0]["lr"] = lr.cpu()
    assert_close(points.cpu(), expected)


@every_optimizer
@every_manifold
@pytest.mark.parametrize("layout", ["dense", "rows"])
@on_stand_in_gpu
def test_the_gpu_skips_an_overflowed_step_without_a_wait(name, manifold, layout):
    points = table(manifold, "cuda")
    optimizer = optimizer_of(name, [points], manifold, fused=True, stabilize=2)
    scaler = torch.amp.GradScaler("cuda", init_scale=1024.0)
    for seed in None, 0, None, 1, 2:  # None overflows
        scaler.scale(points.new_ones(()))
        factor = torch.inf if seed is None else scaler.get_scale()
        points.grad, before = (gradient(seed or 0, layout) * factor).cuda(), points.detach().clone()
        with counted() as counts:
            scaler.step(optimizer)
            scaler.update()
        assert not counts.waits, counts
        assert torch.equal(points, before) == (seed is None), seed
    assert_close(points.grad.cpu().to_dense(), gradient(2, layout).to_dense())
    plain = optimizer_of(name, [table(manifold)], manifold, stabilize=2)
    assert_like(optimizer, (take_steps(plain, range(3), layout), plain.state_dict()["state"]))
