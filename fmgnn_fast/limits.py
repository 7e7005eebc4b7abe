"""The largest models and graphs that the library takes, and checks of settings against them.

The layers make these checks when they are built. A program can make them sooner, and so refuse a
bad setting before it has read any data. Each error names the argument as the caller calls it.
"""

import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.graph import _MAX_NODES
from fmgnn_fast.op_table import axes
from fmgnn_fast.ops._arguments import curvature, curvatures

__all__ = [
    "LIMITS",
    "as_count",
    "as_curvatures",
    "as_fraction",
    "as_index_pairs",
    "as_size",
    "check_landmarks",
]

DEFAULT_CURVATURES = (0.0, -1.0, 1.0)

LIMITS = {
    "features": 100_000_000,
    "width": 16_384,
    "layers": 1_000,
    "hops": 10_000,
    "landmarks": 4_096,
    "classes": 1_000_000,
    "factors": axes.LIMITS["factors"][1],
    "nodes": _MAX_NODES - 1,
}
"""The largest sizes, by name. They turn a slip of the keyboard into an error, where it would
otherwise use up the memory or never end."""

# k-means takes time in proportion to landmarks² times width: at this limit, about a minute.
_LANDMARK_WORK_LIMIT = 2**31


def as_count(name: str, value: int, least: int = 1) -> int:
    """Returns `value` as a Python integer, if it is a whole number of `least` or more.

    Examples:
        >>> from fmgnn_fast import limits
        >>> limits.as_count("epochs", 0)
        Traceback (most recent call last):
        ValueError: epochs must be at least 1, got 0
    """
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return count


def as_size(name: str, value: int, limit: str, least: int = 1) -> int:
    """Returns `value` as a Python integer, if it is from `least` to `LIMITS[limit]`.

    Examples:
        >>> from fmgnn_fast import limits
        >>> limits.as_size("hidden", 20_000, "width")
        Traceback (most recent call last):
        ValueError: hidden must be at most 16,384 (the limit on width), got 20,000
    """
    size = as_count(name, value, least)
    if size > LIMITS[limit]:
        raise ValueError(
            f"{name} must be at most {LIMITS[limit]:,} (the limit on {limit}), got {size:,}"
        )
    return size


def as_fraction(name: str, value: float) -> float:
    """Returns `value` as a Python float, if it is from 0 to 1.

    Examples:
        >>> from fmgnn_fast import limits
        >>> limits.as_fraction("dropout", 1)
        1.0
    """
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return float(value)


def as_curvatures(values: Sequence[float] | Tensor) -> tuple[float, ...]:
    """Returns one to four finite curvatures as Python floats, which `Module.half()` cannot round.

    Examples:
        >>> from fmgnn_fast import limits
        >>> limits.as_curvatures([0, -1])
        (0.0, -1.0)
    """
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


def as_index_pairs(name: str, pairs: Tensor, nodes: int | None) -> Tensor:
    """Returns `pairs [2, E]` as a plain tensor on the CPU, if it holds node numbers.

    Args:
        name: what an error calls the tensor.
        pairs: int32 or int64, on any device. PyG's `EdgeIndex` is taken too.
        nodes: every number must be below this. With None, only the limit on nodes holds.

    Examples:
        >>> import torch
        >>> from fmgnn_fast import limits
        >>> limits.as_index_pairs("edges", torch.tensor([[0], [3]]), 3)
        Traceback (most recent call last):
        IndexError: edges must hold indices in the range [0, 3), got 3
    """
    _checks.check_index_pairs(name, pairs, "E")
    pairs = _checks.unwrapped(pairs).cpu()
    _checks.check_index_range(name, pairs, LIMITS["nodes"] if nodes is None else nodes)
    return pairs


def check_landmarks(coreset_size: int, width: int) -> None:
    """Refuses more landmarks than k-means can place in about a minute, in `width` dimensions.

    Examples:
        >>> from fmgnn_fast import limits
        >>> limits.check_landmarks(100, width=64)
    """
    most = math.isqrt(_LANDMARK_WORK_LIMIT // width)
    if as_size("coreset_size", coreset_size, "landmarks") > most:
        raise ValueError(
            f"coreset_size must be at most {most:,} (the limit on landmarks at a width of "
            f"{width:,}), got {coreset_size:,}"
        )
