"""Reads a manifold's curvature, and leaves to geoopt what the kernels do not take."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import geoopt
import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast._checks import check_shape, is_plain
from fmgnn_fast.ops._arguments import Curvature, fixed_number

Class = TypeVar("Class", bound=type)

_ON_ONE_CURVATURE = ("dist2plane", "weighted_midpoint")  # their kernels are no row ops
_K_OF_BALL, _C_OF_BALL = vars(geoopt.PoincareBall)["k"], vars(geoopt.PoincareBall)["c"]


def on_kernels(cls: Class) -> Class:
    """Keeps geoopt's own method for a call whose tensor of curvatures the kernels do not take."""

    def guarded(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        # No super(): geoopt.Scaled calls these functions on an object of another class.
        @functools.wraps(ours)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            k = _stored_k(self)
            fits = k.numel() == 1 or _is_for_each_vector(k, ours.__name__, args, kwargs)
            return (ours if fits else theirs)(self, *args, **kwargs)

        method.__doc__ = theirs.__doc__
        return method

    for name, ours in list(vars(cls).items()):
        if callable(ours) and not name.startswith("_") and hasattr(cls.__bases__[0], name):
            setattr(cls, name, guarded(ours, getattr(cls.__bases__[0], name)))
    return cls


def has_size_one(numbers: Tensor, dim: int, rank: int) -> bool:
    """Whether the numbers broadcast along the axis `dim` of a tensor with `rank` axes."""
    from_end = dim - rank * (dim >= 0)
    return numbers.dim() < -from_end or numbers.shape[from_end] == 1


def _is_for_each_vector(k: Tensor, method: str, args: Any, kwargs: dict[str, Any]) -> bool:
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    rank = max([x.dim() for x in (k, *given)])
    return method not in _ON_ONE_CURVATURE and has_size_one(k, kwargs.get("dim", -1), rank)


def check_one_curvature(manifold: Any) -> None:
    k = _stored_k(manifold)
    check_shape("k", k, k.numel() == 1, "[] (one curvature: cdist has none per row)")


def k_of(manifold: Any) -> Curvature:
    """Returns `manifold.k`, from a cache where it can.

    A ball computes it from `isp_c` each time, at more than a small op's cost.
    """
    if is_plain(()) and _is_geoopts_ball(manifold):
        stored = manifold.isp_c
        if is_plain((stored,)) and (number := fixed_number(stored)) is not None:
            return _k_of_ball(number, stored.dtype)
    return manifold.k


@functools.lru_cache(maxsize=64)
def _k_of_ball(isp_c: float, dtype: torch.dtype) -> float:
    return -F.softplus(torch.tensor(isp_c, dtype=dtype, device="cpu")).item()


def _stored_k(manifold: Any) -> Tensor:
    """A tensor with the shape of `k`."""
    return manifold.isp_c if _is_geoopts_ball(manifold) else manifold.k


def _is_geoopts_ball(manifold: Any) -> bool:
    """Whether it is a ball whose class leaves the curvature as geoopt defines it."""
    kind = type(manifold)
    return getattr(kind, "k", None) is _K_OF_BALL and kind.c is _C_OF_BALL
