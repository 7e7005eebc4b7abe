"""The running averages of a batch norm."""

from typing import Any

import torch
from torch import Tensor

from fmgnn_fast._torch_internals import has_func_transform


def track(
    averages: tuple[Tensor, ...], values: tuple[Tensor, ...], share: float | Tensor
) -> Tensor:
    """Moves each average by this share of the way to its value, and says whether it did.

    It does not if a value has overflowed, as they now and then do under a gradient scaler.
    """
    values = tuple(new.detach().to(old.dtype) for old, new in zip(averages, values, strict=True))
    if has_func_transform():
        return _Track.apply(share, *averages, *values)
    return _Track.forward(share, *averages, *values)


class _Track(torch.autograd.Function):
    """Updates the averages. As a Function, it runs beneath the transforms of `torch.func`."""

    @staticmethod
    def forward(share: Any, *tensors: Tensor) -> Tensor:
        averages, values = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        is_finite = torch.cat([value.flatten() for value in values]).isfinite().all()
        for average, value in zip(averages, values, strict=True):
            # An average that was saved as NaN starts anew.
            moved = average.lerp(value, share).where(average.isfinite(), value)
            average.copy_(moved.where(is_finite, average))
        return is_finite

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        """Updates as a loop would.

        Shared averages see every batch, and stacked ones each their own.
        """
        slices = (
            [x if dim is None else x.select(dim, i) for x, dim in zip(args, in_dims, strict=True)]
            for i in range(info.batch_size)
        )
        return torch.stack([_Track.apply(*one) for one in slices]), 0
