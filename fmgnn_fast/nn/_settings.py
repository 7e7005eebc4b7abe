"""Checks of the layers' settings, made when a layer is built and not at its first use."""

import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmgnn_fast.ops._arguments import curvature, curvatures

DEFAULT_CURVATURES = (0.0, -1.0, 1.0)

# The largest sizes of a model. They turn a slip of the keyboard into an error, where it would
# otherwise use up the memory or never end. docs/limits.md lists them.
LIMITS = {
    "features": 100_000_000,
    "width": 16_384,
    "layers": 1_000,
    "hops": 10_000,
    "landmarks": 4_096,
    "classes": 1_000_000,
}
# k-means takes time in proportion to landmarks² times width: at this limit, about a minute.
_LANDMARK_WORK_LIMIT = 2**31


def as_curvatures(values: Sequence[float] | Tensor) -> tuple[float, ...]:
    """Python floats, which `Module.half()` cannot round."""
    return _as_floats("curvatures", curvatures, values)


def as_curvature(value: float | Tensor) -> float:
    return _as_floats("curvature", curvature, value)[0]


def _as_floats(name: str, checked: Callable[..., Tensor], given: object) -> tuple[float, ...]:
    parts = given if isinstance(given, Sequence) else [given]
    if any(isinstance(part, Tensor) and part.is_meta for part in parts):
        raise ValueError(f"bad {name}: a tensor on the meta device has no values, so give numbers")
    try:
        return tuple(checked(given, torch.empty(0, device="cpu")).tolist())
    except (TypeError, ValueError) as error:
        raise type(error)(f"bad {name}: {error}") from None


def as_count(name: str, value: int, least: int = 1) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return count


def as_size(name: str, value: int, limit: str, least: int = 1) -> int:
    """A count that is at most `LIMITS[limit]`. `name` is the caller's word for it."""
    size = as_count(name, value, least)
    if size > LIMITS[limit]:
        raise ValueError(
            f"{name} must be at most {LIMITS[limit]:,} (the limit on {limit}), got {size:,}"
        )
    return size


def check_landmarks(coreset_size: int, width: int) -> None:
    """Refuses a coreset that k-means would take too long to place."""
    most = math.isqrt(_LANDMARK_WORK_LIMIT // width)
    if as_size("coreset_size", coreset_size, "landmarks") > most:
        raise ValueError(
            f"coreset_size must be at most {most:,} (the limit on landmarks at a width of "
            f"{width:,}), got {coreset_size:,}"
        )


def as_fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return float(value)
