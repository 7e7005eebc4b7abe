"""Givens rotations and reflections, and the queries of RotH and AttH, step by step as published."""

import math

import torch
from torch import Tensor

from fmgnn_fast.backends.reference import formulas
from fmgnn_fast.backends.reference.precision import finite_or_nan, like, wide


def givens(x: Tensor, pairs: Tensor, reflect: bool) -> Tensor:
    return like(x, _turn(wide(x), wide(pairs), reflect))


def rotate_and_translate(
    v: Tensor, pairs: Tensor, before: Tensor, after: Tensor, k: Tensor, reflect: bool
) -> Tensor:
    k = finite_or_nan(k)[:, None]
    moved = _translate(_exp(wide(v), k), wide(before), k, torch.float64)
    return _query(v, _turn(moved, wide(pairs), reflect), after, k)


def attend_and_translate(
    v: Tensor, rotation: Tensor, reflection: Tensor, context: Tensor, after: Tensor, k: Tensor
) -> Tensor:
    k, x = finite_or_nan(k)[:, None], wide(v)
    turned = torch.stack([_turn(x, wide(rotation), False), _turn(x, wide(reflection), True)])
    weights = (formulas.dot(turned, wide(context)) / math.sqrt(v.shape[-1])).softmax(0)
    return _query(v, _exp((weights * turned).sum(0), k), after, k)


def _turn(x: Tensor, pairs: Tensor, reflect: bool) -> Tensor:
    a, b = pairs[..., 0::2], pairs[..., 1::2]
    is_zero = (a == 0) & (b == 0)
    # The larger of the two divides both, so that no square leaves the range.
    size = torch.maximum(a.abs(), b.abs()).detach().masked_fill(is_zero, 1)
    a, b = (a / size).masked_fill(is_zero, 1), (b / size).masked_fill(is_zero, 0)
    length = (a.square() + b.square()).sqrt()
    a, b = a / length, b / length
    first, second = x[..., 0::2], -x[..., 1::2] if reflect else x[..., 1::2]
    return torch.stack([a * first - b * second, b * first + a * second], -1).flatten(-2)


def _exp(v: Tensor, k: Tensor) -> Tensor:
    return formulas.project(formulas.exp(v, k), k, torch.float64)


def _translate(x: Tensor, v: Tensor, k: Tensor, rim_of: torch.dtype) -> Tensor:
    return formulas.project(formulas.mobius_add(x, _exp(v, k), k), k, rim_of)


def _query(first: Tensor, x: Tensor, after: Tensor, k: Tensor) -> Tensor:
    rim_of = first.dtype if first.itemsize == 2 else torch.float64
    return like(first, _translate(x, wide(after), k, rim_of))
