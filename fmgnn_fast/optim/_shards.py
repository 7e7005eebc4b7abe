"""Parameters that are spread over processes, as FSDP2 and tensor parallelism make them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    """Whether it is a `DTensor`. There is none until its module, which is slow to load, is."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def on_whole_points(
    change: Callable[..., None], written: Sequence[Any], read: Sequence[Any], point_axes: int
) -> None:
    """Call `change(*written, *read)` on this process's part of each, in which no point is cut.

    `written[0]` is the parameter, and its last `point_axes` axes make a point. Shards along other
    axes are changed where they lie. The rest is gathered, changed by every process, and put back.
    """
    parameter = written[0]
    if not is_sharded(parameter):
        return change(*written, *read)
    from torch.distributed.tensor import Replicate

    if any(placement.is_partial() for placement in parameter.placements):
        raise ValueError(
            f"a parameter must be sharded or replicated, got the placements {parameter.placements}"
        )
    leading = range(parameter.dim() - point_axes)
    placements = tuple(
        placement if getattr(placement, "dim", None) in leading else Replicate()
        for placement in parameter.placements
    )

    def placed(tensor: Any) -> Any:
        if tensor is not None and not is_sharded(tensor):
            raise TypeError("the gradient and the state of a DTensor must be DTensors too")
        if tensor is None or tensor.placements == placements:
            return tensor
        return tensor.redistribute(placements=placements)

    parts = [placed(tensor) for tensor in (*written, *read)]
    change(*(None if part is None else part.to_local() for part in parts))
    for tensor, part in zip(written, parts, strict=False):
        if part is not tensor:
            tensor.copy_(part.redistribute(placements=tensor.placements))
    torch.autograd.graph.increment_version(parameter)


def placed_like(tensor: Tensor, parameter: Any) -> Tensor:
    """Shards saved state as its parameter is sharded, whether it was saved whole or in shards."""
    if not is_sharded(parameter):
        return whole(tensor)
    if is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(tensor.to(parameter.device), mesh, placements, src_data_rank=None)
