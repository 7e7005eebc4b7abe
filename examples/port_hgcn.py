"""Move the manifold of HazyResearch/hgcn to the kernels, and keep its layers and checkpoints.

In that project, write `class Ball(OnKernels, manifolds.PoincareBall)`. Its `c` is `-k` here.
"""

import torch

from fmgnn_fast import ops


class OnKernels:
    def proj(self, x, c):
        return ops.project(x, -c)

    def expmap0(self, u, c):
        return ops.expmap0(u, -c)

    def logmap0(self, p, c):
        return ops.logmap0(p, -c)

    def mobius_add(self, x, y, c):
        return ops.mobius_add(x, y, -c)

    def mobius_matvec(self, m, x, c):
        return ops.expmap0(ops.logmap0(x, -c) @ m.T, -c)

    def sqdist(self, p1, p2, c):
        return ops.dist(p1, p2, -c).square()


def hyp_linear(x, weight, bias):
    """A Möbius product and a Möbius bias, as in HGCN's `HypLinear`."""
    return ball.proj(ball.mobius_add(ball.mobius_matvec(weight, x, c), ball.expmap0(bias, c), c), c)


# One such layer learns to copy another.
torch.manual_seed(0)
ball, c = OnKernels(), torch.ones(1)
x = ball.expmap0(0.2 * torch.randn(100, 8), c)
wanted = hyp_linear(x, torch.randn(4, 8) / 4, torch.randn(4) / 4)
weight, bias = torch.zeros(4, 8, requires_grad=True), torch.zeros(4, requires_grad=True)
optimizer = torch.optim.Adam([weight, bias], lr=0.02)

for _ in range(100):
    errors = ball.sqdist(hyp_linear(x, weight, bias), wanted, c)
    optimizer.zero_grad()
    errors.mean().backward()
    optimizer.step()

print(f"Points within 0.05 of where they belong: {(errors.sqrt() < 0.05).float().mean():.3f}")
