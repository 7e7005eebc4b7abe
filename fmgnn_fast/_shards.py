"""Tensors that are spread over processes: torch's `DTensor`.

Its module is slow to load, and missing from a torch without `distributed`. So it is imported only
once such a tensor has been met. A plain tensor beside a DTensor counts as replicated.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def is_sharded(value: object) -> bool:
    """Whether it is a `DTensor`, with any placements."""
    return type(value) is not Tensor and isinstance(value, Tensor) and hasattr(value, "device_mesh")


def any_sharded(values: Iterable[object]) -> bool:
    for value in values:  # small ops pay for this, so the usual types take no call
        if type(value) is not Tensor and type(value) is not float and is_sharded(value):
            return True
    return False


def may_be_sharded() -> bool:
    """Whether this process has joined a group, as it has if it holds any DTensor."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def placed(tensor: Any, mesh: Any, placements: Sequence[Any] | None = None) -> Any:
    """Returns a DTensor with these placements, or else a replicated one. It is differentiable."""
    from torch.distributed.tensor import DTensor, Replicate

    replicated = [Replicate()] * mesh.ndim
    placements = tuple(placements or replicated)
    if not is_sharded(tensor):
        # Unlike `from_local`, `redistribute` has a backward pass that can be differentiated.
        return DTensor.from_local(tensor, mesh, replicated).redistribute(mesh, placements)
    return tensor if tensor.placements == placements else tensor.redistribute(mesh, placements)


def placed_like(tensor: Tensor, like: Any) -> Tensor:
    return placed(tensor, like.device_mesh, like.placements) if is_sharded(like) else whole(tensor)


def by_rows(tensor: Any) -> tuple[Any, ...]:
    """Returns the tensor's placements, with each that does not divide its rows as `Replicate`."""
    from torch.distributed.tensor import Replicate, Shard

    return tuple(one if one == Shard(0) else Replicate() for one in tensor.placements)


def own_rows(tensor: Any) -> tuple[int, int]:
    """The start and the end of the rows that this process holds under `by_rows`."""
    mesh, start, stop = tensor.device_mesh, 0, tensor.shape[0]
    for axis, placement in enumerate(by_rows(tensor)):
        if placement.is_shard():  # as `torch.chunk` divides them
            most = -((start - stop) // mesh.size(axis))
            start = min(start + most * mesh.get_local_rank(axis), stop)
            stop = min(start + most, stop)
    return start, stop


def selected_rows(tensor: Any, rows: Tensor) -> Tensor:
    """`tensor[rows]`, whole in every process. Only those rows travel. It has no gradient."""
    from torch.distributed.tensor import DTensor, Partial

    mesh, placements, (start, stop) = tensor.device_mesh, by_rows(tensor), own_rows(tensor)
    local = placed(tensor.detach(), mesh, placements).to_local()
    is_own = (rows >= start) & (rows < stop)
    found = local.new_zeros(len(rows), *local.shape[1:])
    found[is_own] = local[rows[is_own] - start]
    sums = [Partial() if one.is_shard() else one for one in placements]
    return DTensor.from_local(found, mesh, sums).full_tensor()


def check_replicated(given: Mapping[str, Tensor], mesh: Any) -> None:
    """Raises in every process unless they all gave the same plain tensors, by sizes and sums."""
    from torch.distributed.tensor import DTensor, Shard

    plain = {name: x for name, x in given.items() if x.dim() and not is_sharded(x)}
    if not plain or torch.compiler.is_compiling():
        return
    sums = [x.detach().sum(dtype=torch.float64).to(mesh.device_type) for x in plain.values()]
    sizes = sums[0].new_tensor([x.numel() for x in plain.values()])
    own = torch.stack([sizes, torch.stack(sums)])[None]
    every = DTensor.from_local(own, mesh, [Shard(0)] * mesh.ndim).full_tensor()
    agree = every.isclose(every[0], rtol=1e-5, atol=1e-5, equal_nan=True).all(1).all(0).tolist()
    if differing := [name for name, is_same in zip(plain, agree, strict=True) if not is_same]:
        raise ValueError(
            f"{' and '.join(differing)} must be the same in every process, since a plain tensor "
            "beside a DTensor counts as replicated. Make a process's own batch a DTensor too or, "
            "under fully_shard, make this call in the module's forward"
        )
