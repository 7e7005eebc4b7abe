"""`fmgnn_fast.lorentz` as the fastest plain PyTorch that a good user would write.

It stays in the input's dtype and clamps where it must, with no care for close or far points.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_TINY = 1e-7


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)


def _radii(x: Tensor, k: float) -> Tensor:
    return (-k) ** 0.5 * torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(_TINY)


def _cosh(x: Tensor, k: float | Tensor) -> Tensor:
    return (1 - k * _dot(x, x)).sqrt()


def _cosh_between(x: Tensor, y: Tensor, k: float) -> Tensor:
    return _cosh(x, k) * _cosh(y, k) + k * _dot(x, y)


def _length(cosh: Tensor, k: float | Tensor) -> Tensor:
    return cosh.clamp_min(1 + _TINY).acosh() * (-k) ** -0.5


def expmap0(v: Tensor, k: float) -> Tensor:
    radii = _radii(v, k)
    return radii.sinh() / radii * v


def logmap0(x: Tensor, k: float) -> Tensor:
    radii = _radii(x, k)
    return radii.asinh() / radii * x


def translate(x: Tensor, y: Tensor, k: float) -> Tensor:
    return torch.addcmul(y, _cosh(y, k) - k * _dot(x, y) / (1 + _cosh(x, k)), x)


def to_ball(x: Tensor, k: float) -> Tensor:
    return x / (1 + _cosh(x, k))


def from_ball(x: Tensor, k: float) -> Tensor:
    return 2 / (1 + k * _dot(x, x)) * x


def dist(x: Tensor, y: Tensor, k: float) -> Tensor:
    return _length(_cosh_between(x, y, k), k)[..., 0]


def residual(x: Tensor, y: Tensor, k: float) -> Tensor:
    return (x + y) * (2 + 2 * _cosh_between(x, y, k)).rsqrt()


def exterior_angle(x: Tensor, y: Tensor, k: float) -> Tensor:
    cosh = _cosh_between(x, y, k)
    sinh = (cosh.square() - 1).clamp_min(_TINY).sqrt()
    cosine = (_cosh(y, k) - cosh * _cosh(x, k)) / (_radii(x, k) * sinh)
    return cosine.clamp(_TINY - 1, 1 - _TINY).acos()[..., 0]


def half_aperture(x: Tensor, k: float) -> Tensor:
    return (0.2 / _radii(x, k)).clamp_max(1 - _TINY).asin()[..., 0]


def cdist(x: Tensor, y: Tensor, k: float | Tensor) -> Tensor:
    """All distances, from one matmul that takes the times as a further coordinate."""
    left, right = torch.cat([k * x, _cosh(x, k)], -1), torch.cat([y, _cosh(y, k)], -1)
    return _length(left @ right.mT, k)


def contrastive_loss(x: Tensor, y: Tensor, k: Tensor, scale: Tensor) -> Tensor:
    """The loss from one matrix of logits, which both directions share without a transpose."""
    left, right = torch.cat([k * x, _cosh(x, k)], -1), torch.cat([y, _cosh(y, k)], -1)
    logits = (left @ right.mT).clamp_min(1 + _TINY).acosh() * (-scale * (-k) ** -0.5)
    return -(F.log_softmax(logits, 1).trace() + F.log_softmax(logits, 0).trace()) / (2 * len(x))


def attention(query: Tensor, key: Tensor, value: Tensor, k: float) -> Tensor:
    """The centroids under a softmax of all distances, which it holds."""
    logits = cdist(query, key, k) * -(query.shape[-1] ** -0.5)
    total = logits.softmax(-1) @ torch.cat([_cosh(value, k), value], -1)
    time, space = total[..., :1], total[..., 1:]
    return space * (time.square() + k * space.square().sum(-1, keepdim=True)).rsqrt()
