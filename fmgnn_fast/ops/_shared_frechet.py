"""The Fréchet mean of points in a ball that lie in several processes, by Newton's method.

With the logarithms u of the points at the mean, in an orthonormal frame, `½ Σ d²` has the gradient
`-Σ u`. Each point adds to its Hessian 1 along u, and `z/tanh z` across it, with `z = √-k ‖u‖`.
"""

import torch
from torch import Tensor

from fmgnn_fast._peers import Peers
from fmgnn_fast.ops._frechet import frechet_mean
from fmgnn_fast.ops._precision import unrounded, widened
from fmgnn_fast.ops._rows import row_op

_MOST_STEPS = 40  # from the midpoint, 1 to 3 are usual
_ROUNDINGS = 4  # of each logarithm, and of the mean itself


def shared_frechet_mean(x: Tensor, start: Tensor, k: Tensor, peers: Peers) -> Tensor:
    """The mean of all processes' `x [n, d]`, sought from `start`, whose dtype it has."""
    if peers.all_rows <= x.shape[1]:  # the points are fewer numbers than the Hessian
        return frechet_mean(peers.joined(widened(x)), None, k)
    mean = start.detach()
    with torch.no_grad():
        for steps_left in reversed(range(_MOST_STEPS)):
            sums = peers.total(_sums(x, mean, k))
            hessian, descent, noise = sums[:-2], sums[-2], sums[-1]
            # Only totals decide, so all processes stop together. A NaN stops them too.
            if not (steps_left and (descent.abs() > noise).any()):
                break
            mean = _moved(mean, _solve(hessian, descent), k)
    # At the solution, the derivative of one more step is the implicit derivative of the mean.
    logs = peers.total(row_op("logmap", mean, x, k=k).sum(0, dtype=k.dtype))
    return (mean + _solve(hessian, logs)).to(mean.dtype)


def _sums(x: Tensor, mean: Tensor, k: Tensor) -> Tensor:
    """`[d + 2, d]`: the Hessian, `Σ u`, and how much of that sum may be rounding."""
    factor = row_op("conformal_factor", mean, k=k)
    u = row_op("logmap", mean, x, k=k).mul_(factor)
    length = torch.linalg.vector_norm(u, dim=1).to(k.dtype)
    z = k.neg().sqrt() * length
    across = (z / z.tanh()).where(z > 0, 1)
    along = ((1 - across) / length.square()).where(z > 0, 0)
    hessian = unrounded(torch.matmul, u.T, u * along.to(u.dtype)[:, None]).to(k.dtype)
    hessian.diagonal().add_(across.sum())
    noise = length.sum() + across.sum() * factor * mean.norm()
    noise = _ROUNDINGS * torch.finfo(u.dtype).eps * noise
    return torch.vstack([hessian, u.sum(0, dtype=k.dtype), noise.expand(len(mean))])


def _moved(mean: Tensor, step: Tensor, k: Tensor) -> Tensor:
    """Over a distance t the Hessian grows by `exp(2√-k t)` at most, so this step descends."""
    growth = 2 * k.neg().sqrt() * step.norm()
    step = step * (growth.asinh() / growth).where(growth > 0, 1)
    point = mean.to(step.dtype)
    tangent = step / row_op("conformal_factor", point, k=k)
    return row_op("expmap", point, tangent, k=k, project=False).to(mean.dtype)


def _solve(hessian: Tensor, vector: Tensor) -> Tensor:
    return torch.linalg.solve_ex(hessian, vector).result  # `solve` would raise for a NaN
