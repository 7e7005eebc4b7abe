"""`hypll.optim`, with its names, arguments and numbers, and a quicker step of Adam."""

from typing import Any

import torch
from hypll import optim
from hypll.manifolds.euclidean import Euclidean
from hypll.optim import RiemannianSGD
from hypll.tensors import ManifoldParameter, ManifoldTensor, TangentTensor
from torch import Tensor

__all__ = ["RiemannianAdam", "RiemannianSGD"]


class RiemannianAdam(optim.RiemannianAdam):
    """Riemannian Adam (Bécigneul and Ganea, 2019), with one second moment for each vector.

    HypLL keeps a copy of that moment for each coordinate, and takes a dozen passes over a layer's
    weights, where this takes four. Each loads the other's state dict.

    Examples:
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> RiemannianAdam([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([-0.0600, -0.0800])
    """

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if isinstance(parameter, ManifoldParameter):
                    values, dim = parameter.tensor, parameter.man_dim
                    is_flat = type(parameter.manifold) is Euclidean
                else:
                    values, dim, is_flat = parameter, -1, True
                if (grad := values.grad) is None:
                    continue
                if group["weight_decay"]:
                    grad.add_(values, alpha=group["weight_decay"])
                state = self.state[parameter]
                if is_flat:
                    rates = _advance(state, group, grad, grad.square().sum(dim, keepdim=True))
                    values.addcmul_(state["exp_avg"], rates)
                else:
                    _move_points(parameter, grad, state, group)


def _advance(state: dict[str, Any], group: dict[str, Any], grad: Tensor, squares: Tensor) -> Tensor:
    """Updates the moments. Returns each vector's factor from the first moment to its step."""
    first, second = group["betas"]
    if not state:
        state |= {"step": 0, "exp_avg": torch.zeros_like(grad)}
        for name in ("exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]):
            state[name] = torch.zeros_like(squares)
    state["step"] += 1
    state["exp_avg"].lerp_(grad, 1 - first)
    moment = state["exp_avg_sq"].lerp_(squares, 1 - second)
    if group["amsgrad"]:
        moment = state["max_exp_avg_sq"].clamp_min_(moment)
    below = moment.div(1 - second ** state["step"]).sqrt_().add_(group["eps"])
    return below.reciprocal_().mul_(-group["lr"] / (1 - first ** state["step"]))


def _move_points(
    points: ManifoldParameter, grad: Tensor, state: dict[str, Any], group: dict[str, Any]
) -> None:
    manifold, dim = points.manifold, points.man_dim
    slope = manifold.euc_to_tangent(points, ManifoldTensor(grad, manifold, dim))
    squares = manifold.inner(slope, slope, keepdim=True, safe_mode=False)
    rates = _advance(state, group, slope.tensor, squares)
    momentum = state["exp_avg"]
    moved = manifold.expmap(TangentTensor(rates * momentum, points, manifold, dim))
    momentum.copy_(manifold.transp(TangentTensor(momentum, points, manifold, dim), moved).tensor)
    points.tensor.copy_(moved.tensor)
