"""`fmgnn_fast.optim` against geoopt's optimisers."""

import pytest
import torch
from harness.comparison import Comparison, Contender, copies, faster, on_backends

from fmgnn_fast import ops, optim, use_backend


@pytest.mark.parametrize(("width", "gain"), [(10, 6), (64, 12)], ids=["d10", "d64"])
def test_adam_step(compare, plan, width, gain):
    geoopt = pytest.importorskip("geoopt")
    rows = plan.pick(tiny=12, cpu=82_115, gpu=2_000_000)
    vectors = torch.randn(2, rows, width, device=plan.device) / (2 * width**0.5)
    start, gradient = ops.expmap0(vectors[0], -1.0), vectors[1]

    def stepper(package, count=rows):
        ball = geoopt.PoincareBall().to(plan.device)
        points = geoopt.ManifoldParameter(start[:count].clone(), ball)
        points.grad = gradient[:count].clone()
        optimizer = package.RiemannianAdam([points], 1e-3)

        def step():
            optimizer.step()
            return points.detach()

        return step

    def check_parity():
        found = stepper(optim, 12)()
        with use_backend("reference"):
            torch.testing.assert_close(found, stepper(optim, 12)(), rtol=1e-5, atol=1e-7)

    contenders = [
        *on_backends(plan.backends("riemannian_step"), lambda: stepper(optim)),
        # The point, its momentum and its gradient are read, and the first two are written.
        *copies(5 * start.nbytes, plan.device)[-1:],
        Contender("geoopt", "geoopt", lambda: stepper(geoopt.optim)),
    ]
    about = f"`RiemannianAdam.step` on {rows:,} points of a ball, float32, d = {width}"
    compare(Comparison(about, check_parity, contenders, [start], [faster(gain, "geoopt")]))
