"""Brings curvatures, scalars and rows into the one form that the back ends take."""

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeGuard

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast._torch_internals import current_raw_stream
from fmgnn_fast.op_table.axes import LIMITS
from fmgnn_fast.ops._precision import widest

Curvature = float | Tensor
Curvatures = Sequence[Curvature] | Tensor

_NUMBERS = {float, int}


def curvature(k: Curvature | None, like: Tensor, name: str = "k") -> Tensor:
    """`k` as float64 `[1]` on the device of `like`: rounding it would move the ball's boundary."""
    if _checks.is_plain((k, like)) and like.is_cpu:  # the usual calls, spared the checks below
        if type(k) is float:
            return _shared((k,))
        if isinstance(k, Tensor) and (number := fixed_number(k)) is not None:
            return _shared((number,))
    if isinstance(k, Tensor):
        _checks.check_shape("k", k, k.numel() == 1, "[] (one curvature: this op has none per row)")
        return _from_tensor(k, like, name)
    return _from_numbers((_finite(k),), like)


def optional_curvature(k: Curvature | None, like: Tensor) -> Tensor | None:
    return None if k is None else curvature(k, like)


def curvatures(k: Curvatures, like: Tensor, axis: str = "manifolds") -> Tensor:
    """`k` as float64 `[M]` on the device of `like`. M is held to the limits of `axis`."""
    if isinstance(k, Tensor):
        _checks.check_shape("k", k, k.dim() == 1, "[M] (a curvature for each manifold)")
    elif not hasattr(k, "__len__"):
        raise TypeError(f"k must be a sequence or tensor of curvatures, got {type(k).__name__}")
    least, most = LIMITS[axis]
    if not least <= len(k) <= most:
        raise ValueError(f"k must hold {least} to {most} curvatures, got {len(k)}")
    if isinstance(k, Tensor):
        return _from_tensor(k, like)
    numbers: tuple[Any, ...] = tuple(k)
    if _checks.is_plain(numbers) and _NUMBERS.issuperset(map(type, numbers)):
        return _from_numbers(numbers, like)
    if not any(isinstance(one, Tensor) for one in numbers):
        return _from_numbers(tuple(_finite(one) for one in numbers), like)
    return torch.cat([curvature(one, like) for one in numbers])


def scalar(name: str, value: float | Tensor, like: Tensor) -> Tensor:
    """An op's `Scalar`, as float64 `[1]` on the device of `like`."""
    if isinstance(value, Tensor):
        _checks.check_dense(name, value)
        _checks.check_shape(name, value, value.numel() == 1, "[] (one number)")
        finite = not _checks.is_readable(value) or bool(value.isfinite())
    else:
        finite = isinstance(value, float | int | Real) and -math.inf < value < math.inf
    if not finite:
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    return curvature(value, like, name)


def is_by_row(number: object) -> TypeGuard[Tensor]:
    """Whether a curvature or a scalar is to be broadcast over the rows, as `[..., 1]`."""
    return isinstance(number, Tensor) and (number.dim() > 1 or number.numel() != 1)


def broadcast_over(x: Tensor, name: str, numbers: Tensor) -> Tensor:
    """Vectors `[..., d]`, expanded to the leading dimensions that they share with `numbers`."""
    _checks.check_dense(name, numbers)
    _checks.check_shape(name, numbers, numbers.shape[-1] == 1, "[], or [..., 1] for each row's own")
    if _has_leading(numbers, x.shape[:-1]):
        return x
    try:
        return torch.broadcast_tensors(x, numbers)[0]
    except RuntimeError:
        raise ValueError(
            f"{name} must have leading dimensions that broadcast with {list(x.shape[:-1])}, "
            f"got shape {list(numbers.shape)}"
        ) from None


def row_numbers(name: str, numbers: Tensor, leading: Sequence[int], like: Tensor) -> Tensor:
    """`[..., 1]` as float64 `[rows]`, for the rows of these leading dimensions, or as `[1]`."""
    _check_real(name, numbers, like)
    numbers = numbers.to(like.device, widest(like))  # first, so that its gradient is summed in it
    if name == "k" and _checks.is_readable(numbers):
        _finite(numbers.detach().sum().item())
    if numbers.numel() != 1 and not _has_leading(numbers, leading):
        numbers = numbers.expand(*leading, 1)
    return numbers.flatten()


def _has_leading(numbers: Tensor, leading: Sequence[int]) -> bool:
    """The ranks come first: to compare the sizes of unrelated axes would tie them in a trace."""
    return numbers.dim() == len(leading) + 1 and numbers.shape[:-1] == leading


def check_points(name: str, x: Tensor) -> None:
    _checks.check_shape(name, x, x.dim() >= 1 and x.shape[-1] >= 1, "[..., d] with d >= 1")


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def with_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == shape else x.view(shape)


def broadcast_leading(vectors: dict[str, Tensor], kept: int) -> tuple[Tensor, ...]:
    """Expand vectors of one width to the same leading dimensions, all but the last `kept`."""
    (first_name, first), *others = vectors.items()
    check_points(first_name, first)
    width = first.shape[-1]
    for name, x in others:
        fits = x.shape[-1:] == (width,)
        _checks.check_shape(name, x, fits, "[..., {}], as wide as {}", width, first_name)
    if all(x.shape[:-kept] == first.shape[:-kept] for _, x in others):
        return tuple(vectors.values())
    try:
        if kept == 1:  # this takes a fifth of the time of the general way
            return torch.broadcast_tensors(*vectors.values())
        leading = torch.broadcast_shapes(*(x.shape[:-kept] for x in vectors.values()))
    except RuntimeError:
        shapes = " and ".join(str(list(x.shape)) for x in vectors.values())
        raise ValueError(
            f"{' and '.join(vectors)} must have leading dimensions that broadcast, "
            f"got shapes {shapes}"
        ) from None
    return tuple(x.expand(*leading, *x.shape[-kept:]) for x in vectors.values())


def _finite(k: object) -> float:
    if not isinstance(k, float | int | Real):
        raise TypeError(f"k must be a number or a tensor, got {type(k).__name__}")
    if not -math.inf < float(k) < math.inf:
        raise ValueError(f"k must be a finite curvature, got {k}")
    return float(k)


def fixed_number(k: Tensor) -> float | None:
    """The value of a 0-dim tensor on the CPU, if it is a finite float and needs no gradient."""
    is_learned = k.requires_grad and torch.is_grad_enabled()
    if is_learned or not k.is_cpu or k.dim() or k.layout is not torch.strided:
        return None
    number = k.item()
    return number if type(number) is float and math.isfinite(number) else None


def _check_real(name: str, k: Tensor, like: Tensor) -> None:
    _checks.check_dense(name, k)
    if k.is_complex() or k.dtype == torch.bool:
        raise TypeError(f"{name} must have a real dtype, got {k.dtype}")
    if not k.is_cpu:
        _checks.check_device(name, k.device, "the points", like)


def _from_tensor(k: Tensor, like: Tensor, name: str = "k") -> Tensor:
    """A tensor of one axis, or of one number, in the form that the back ends take."""
    _check_real(name, k, like)
    if _checks.is_readable(k):
        numbers = tuple(k.tolist()) if k.dim() == 1 else (k.item(),)
        if not (k.requires_grad and torch.is_grad_enabled()) and _checks.is_plain((k,)):
            return _from_numbers(numbers, like)
        for number in numbers:
            _finite(number)
    if k.dim() != 1:
        k = k.reshape(1)
    dtype, device = widest(like), like.device
    return (k if k.dtype == dtype and k.device == device else k.to(device, dtype)).contiguous()


def _from_numbers(numbers: tuple[float, ...], like: Tensor) -> Tensor:
    """Returns the numbers as a float64 tensor on the device of `like`.

    Plain calls share these tensors, which saves a GPU its launches. Never write to one.
    """
    if _checks.is_plain((like,)):
        if like.is_cpu:
            return _shared(numbers)
        # A captured graph would outlive the tensor, and another stream might not see it filled.
        if like.is_cuda and not torch.cuda.is_current_stream_capturing():
            stream = current_raw_stream(like.get_device())
            return _shared(numbers, like.device, stream)
    return _filled(numbers, like)


@functools.lru_cache(maxsize=256)
def _shared(numbers: tuple[float, ...], device: Any = "cpu", stream: int = 0) -> Tensor:
    with torch.inference_mode(False):  # so that any later call may save it for backward
        return _filled(numbers, torch.empty(0, device=device))


def _filled(numbers: tuple[float, ...], like: Tensor) -> Tensor:
    if like.is_cpu and len(numbers) > 1:
        finite = [_finite(number) for number in numbers]
        return torch.tensor(finite, dtype=torch.float64, device=like.device)
    # A fill, unlike a copy from the host, neither waits nor breaks the capture of a CUDA graph.
    parts = [like.new_full((1,), _finite(number), dtype=widest(like)) for number in numbers]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
