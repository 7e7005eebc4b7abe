"""Parameters that are spread over processes, as FSDP2 and tensor parallelism make them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast._shards import by_rows, is_sharded, may_be_sharded, own_rows, placed, whole
from fmgnn_fast.ops._riemannian_step import KernelManifold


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
    if not all(tensor is None or is_sharded(tensor) for tensor in written):
        raise TypeError("the state of a DTensor must be DTensors too")
    mesh, leading = parameter.device_mesh, range(parameter.dim() - point_axes)
    has_sparse = any(tensor.is_sparse for tensor in read)
    placements = tuple(
        placement if getattr(placement, "dim", None) in leading else Replicate()
        for placement in (by_rows(parameter) if has_sparse else parameter.placements)
    )
    parts = [None if tensor is None else placed(tensor, mesh, placements) for tensor in written]

    def part_of(tensor: Tensor) -> Tensor:
        if tensor.is_sparse:
            return _own_entries(tensor, parts[0])
        _checks.check_dense("grad", tensor)
        return placed(tensor, mesh, placements).to_local()

    change(*(None if part is None else part.to_local() for part in parts), *map(part_of, read))
    for tensor, part in zip(written, parts, strict=True):
        if part is not tensor:
            tensor.copy_(placed(part, mesh, tensor.placements))
    torch.autograd.graph.increment_version(parameter)


def _own_entries(gradient: Tensor, parameter: Any) -> Tensor:
    """The part of a whole sparse gradient that falls in this process's rows of the parameter."""
    if not any(placement.is_shard() for placement in parameter.placements):
        return gradient
    _checks.check_sparse_storage("grad", gradient)
    start, stop = own_rows(parameter)
    if gradient.sparse_dim() == 0:
        return gradient.to_dense()[start:stop]
    indices, values = gradient._indices(), gradient._values()
    is_own = (indices[0] >= start) & (indices[0] < stop)
    indices, shape = indices[:, is_own], (stop - start, *gradient.shape[1:])
    indices[0] -= start
    return torch.sparse_coo_tensor(
        indices, values[is_own], shape, is_coalesced=gradient.is_coalesced(), check_invariants=False
    )


def gathered(manifold: Any) -> Any:
    """Returns the manifold, or a copy with whole tensors if any of its own are sharded.

    Every process must call it, also one that holds no point.
    """
    if isinstance(manifold, KernelManifold):
        return manifold._replace(k=whole(manifold.k)) if is_sharded(manifold.k) else manifold
    if not (isinstance(manifold, torch.nn.Module) and may_be_sharded()):
        return manifold
    held = *manifold.parameters(), *manifold.buffers()
    copies = {id(tensor): whole(tensor) for tensor in held if is_sharded(tensor)}
    return copy.deepcopy(manifold, copies) if copies else manifold
