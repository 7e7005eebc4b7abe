"""Reads a manifold's curvature, and leaves to geoopt what the kernels do not take."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import geoopt
import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast._checks import is_plain
from fmgnn_fast.ops._arguments import Curvature, fixed_number

Class = TypeVar("Class", bound=type)

_K_OF_BALL, _C_OF_BALL = vars(geoopt.PoincareBall)["k"], vars(geoopt.PoincareBall)["c"]


def with_one_curvature(cls: Class) -> Class:
    """The kernels take one curvature. A manifold with a tensor of them keeps geoopt's methods."""

    def guarded(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        # No super(): geoopt.Scaled calls these functions on an object of another class.
        @functools.wraps(ours)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return (ours if _stored_k(self).numel() == 1 else theirs)(self, *args, **kwargs)

        method.__doc__ = theirs.__doc__
        return method

    for name, ours in list(vars(cls).items()):
        if callable(ours) and not name.startswith("_") and hasattr(cls.__bases__[0], name):
            setattr(cls, name, guarded(ours, getattr(cls.__bases__[0], name)))
    return cls


def k_of(manifold: Any) -> Curvature:
    """`manifold.k`. A ball computes it from `isp_c` each time, at more than a small op's cost."""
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
