"""Leaves to geoopt what the kernels do not take."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import geoopt
from torch import Tensor

Class = TypeVar("Class", bound=type)

_K_OF_BALL = vars(geoopt.PoincareBall)["k"]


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


def _stored_k(manifold: Any) -> Tensor:
    """A tensor with the shape of `k`. A ball computes its `k`, which costs more than a small op."""
    return manifold.isp_c if getattr(type(manifold), "k", None) is _K_OF_BALL else manifold.k
