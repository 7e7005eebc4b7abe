"""A step of Riemannian Adam or SGD, on any manifold. `optim.RiemannianAdam` has the formulas."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fmgnn_fast.backends.reference import formulas, lorentz, stereographic
from fmgnn_fast.op_table import StepRates


class Manifold(Protocol):
    """What a step needs of a manifold, under geoopt's names."""

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor: ...

    def component_inner(self, x: Tensor, u: Tensor) -> Tensor: ...

    def retr(self, x: Tensor, u: Tensor) -> Tensor: ...

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...


def step_on(
    manifold: Manifold,
    x: Tensor,
    gradient: Tensor,
    indices: Tensor | None,
    momentum: Tensor | None,
    mean_square: Tensor | None,
    max_square: Tensor | None,
    rates: StepRates,
    nesterov: bool,
) -> None:
    """Update the point and its state in place, computing in the dtype of the gradient.

    A rate may also be a 0-dim tensor.
    """
    dtype = gradient.dtype

    def read(state: Tensor) -> Tensor:
        rows = state if indices is None else state[indices]
        return rows if rows.dtype is dtype else rows.to(dtype)

    def write(state: Tensor, value: Tensor) -> Tensor:
        if indices is None:
            state.copy_(value)
        else:
            state[indices] = value.to(state.dtype)
        return value

    point, step_size = read(x), -rates.step_size
    slope = direction = manifold.egrad2rgrad(point, _plus(gradient, point, rates.weight_decay))
    if momentum is not None:
        average = _plus(read(momentum) * rates.momentum_decay, slope, rates.momentum_gain)
        direction = _plus(slope, average, rates.momentum_decay) if nesterov else average
    if mean_square is not None:
        square = manifold.component_inner(point, slope)
        mean = write(mean_square, read(mean_square).lerp(square, 1 - rates.square_decay))
        if max_square is not None:
            mean = write(max_square, torch.maximum(read(max_square), mean))
        direction = direction / (mean * rates.square_correction).sqrt_().add_(rates.eps)
    if momentum is None:
        write(x, manifold.retr(point, direction * step_size))
    else:
        point, average = manifold.retr_transp(point, direction * step_size, average)
        write(momentum, average)
        write(x, point)


def _plus(a: Tensor, b: Tensor, scale: float | Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        return a.addcmul(b, scale)
    return a.add(b, alpha=scale) if scale else a


class _Stereographic(NamedTuple):
    k: Tensor
    stored_as: torch.dtype

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return stereographic.egrad2rgrad(x, u, self.k)

    def component_inner(self, x: Tensor, u: Tensor) -> Tensor:
        return stereographic.inner(x, u, u, self.k)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return formulas.project(x + u, self.k, self.stored_as)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y = self.retr(x, u)
        return y, stereographic.transp(x, y, v, self.k)


class _Lorentz(NamedTuple):
    k: Tensor

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return lorentz.egrad2rgrad(x, u, self.k)

    def component_inner(self, x: Tensor, u: Tensor) -> Tensor:
        return lorentz.inner(u, u, self.k).clamp_min(0)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return lorentz.expmap(x, u, self.k, project=True, to_tangent=True)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y = self.retr(x, u)
        return y, lorentz.transp(x, y, v, self.k)


def named_manifold(name: str, k: Tensor, stored_as: torch.dtype) -> Manifold:
    return _Lorentz(k) if name == "lorentz" else _Stereographic(k, stored_as)
