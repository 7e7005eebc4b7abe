"""Checks of the layers' settings, made when a layer is built and not at its first use."""

import operator
from collections.abc import Sequence

import torch

from fmgnn_fast.ops._arguments import curvatures

DEFAULT_CURVATURES = (0.0, -1.0, 1.0)


def as_curvatures(values: Sequence[float]) -> tuple[float, ...]:
    """Python floats, which `Module.half()` cannot round."""
    try:
        return tuple(curvatures(values, torch.empty(0, device="cpu")).tolist())
    except (TypeError, ValueError) as error:
        raise type(error)(f"bad curvatures: {error}") from None


def as_count(name: str, value: int, least: int = 1) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return count


def as_fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return float(value)
