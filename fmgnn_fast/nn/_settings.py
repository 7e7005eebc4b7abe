"""Checks of the layers' settings, made when a layer is built and not at its first use."""

import operator
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fmgnn_fast.ops._arguments import curvatures

DEFAULT_CURVATURES = (0.0, -1.0, 1.0)

Floats = TypeVar("Floats", float, tuple[float, ...])


def as_curvatures(values: Sequence[float] | Tensor) -> tuple[float, ...]:
    """Python floats, which `Module.half()` cannot round."""
    try:
        return tuple(curvatures(values, torch.empty(0, device="cpu")).tolist())
    except (TypeError, ValueError) as error:
        raise type(error)(f"bad curvatures: {error}") from None


def held_curvature(given: object, values: Floats, learn: bool) -> Floats | Tensor:
    """What a module keeps as `k`. A `Parameter` is kept itself, so that layers can share one."""
    if isinstance(given, torch.nn.Parameter):
        return given
    parts = given if isinstance(given, Sequence) else [given]
    if any(isinstance(part, Tensor) and part.requires_grad for part in parts):
        raise TypeError(
            "to train curvature, pass learn_curvature=True or one Parameter: "
            "a gradient would not reach this tensor"
        )
    return torch.nn.Parameter(torch.tensor(values)) if learn else values


@torch.no_grad()
def reset_curvature(k: Floats | Tensor, values: Floats) -> None:
    if isinstance(k, Tensor):
        k.copy_(k.new_tensor(values))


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
