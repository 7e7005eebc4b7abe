"""The manifolds that a parameter lies on, and the part of its tensors that each one updates."""

import copy
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmgnn_fast._checks import HALVES
from fmgnn_fast._replaced_parameters import check_not_of_hypll, was_on_a_manifold
from fmgnn_fast.ops._arguments import check_points
from fmgnn_fast.ops._riemannian_step import KernelManifold, StepTensors


class Flat:
    """The manifold of an ordinary parameter."""

    ndim = 0

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def component_inner(self, x: Tensor, u: Tensor) -> Tensor:
        return u.square()

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return x + u, v


class Factor(NamedTuple):
    """One manifold of a parameter, which takes `columns` of its last axis in the shape `shape`.

    On a manifold with a kernel, Adam's squares are the same for all coordinates of a point. So
    they take a single column, and `square_columns` says where the factor's lie.
    """

    manifold: Any
    columns: slice
    square_columns: slice
    shape: tuple[int, ...]

    def part_of(self, tensors: StepTensors) -> StepTensors:
        """Returns this factor's views of contiguous tensors, as `riemannian_step` takes them."""
        on_kernel = isinstance(self.manifold, KernelManifold)

        def view(tensor: Tensor | None, columns: slice) -> Any:
            if tensor is None:
                return None
            if not on_kernel:
                return tensor[..., columns].view(tensor.shape[:-1] + self.shape)
            rows = tensor if tensor.dim() == 2 else tensor.view(-1, tensor.shape[-1])
            return rows if columns.stop - columns.start == rows.shape[1] else rows[:, columns]

        indices, points_per_row = tensors.indices, tensors.x.shape[1:-1].numel()
        if on_kernel and indices is not None and points_per_row != 1:
            within = torch.arange(points_per_row, device=indices.device)
            indices = (indices[:, None] * points_per_row + within).flatten()
        x, gradient, momentum = (view(t, self.columns) for t in (*tensors[:2], tensors.momentum))
        squares = (view(t, self.square_columns) for t in (tensors.mean_square, tensors.max_square))
        return StepTensors(x, gradient, indices, momentum, *squares)


def manifold_of(parameter: Tensor, curvature: float | Tensor | None) -> Any:
    """Returns the manifold of a geoopt parameter, or else that of its group's `curvature`."""
    manifold = getattr(parameter, "manifold", None)
    if manifold is not None:
        return _with_kernel(manifold)
    return Flat() if curvature is None else KernelManifold("stereographic", curvature)


def point_axes(manifold: Any) -> int:
    """How many of a parameter's last axes make one point."""
    return getattr(manifold, "ndim", 1)


def check_not_flattened(parameters: list[Tensor], curvature: float | Tensor | None) -> None:
    """Refuses a parameter that FSDP1 has cut into a vector, whose points cannot be told apart."""
    for parameter in parameters:
        if not getattr(parameter, "_fsdp_flattened", False):
            continue
        joined = getattr(parameter, "_param_infos", ())
        if point_axes(manifold_of(parameter, curvature)) or any(
            was_on_a_manifold(part.module, part.param_name) for part in joined
        ):
            raise ValueError(
                "FullyShardedDataParallel has flattened a parameter that lies on a manifold: "
                "use fully_shard, or name the parameter in ignored_states"
            )


def in_float32(manifold: Any) -> Any:
    """Returns the manifold, or a float32 copy of it if `half()` has rounded its tensors."""
    if isinstance(manifold, torch.nn.Module):
        held = *manifold.parameters(), *manifold.buffers()
        if any(tensor.dtype in HALVES for tensor in held):
            return copy.deepcopy(manifold).float()
    return manifold


def factors_of(parameter: Tensor, manifold: Any) -> list[Factor]:
    """Lists the parameter's factors.

    The list is empty for a manifold that neither has a kernel nor is a product, whose tensors are
    updated whole.
    """
    if isinstance(manifold, KernelManifold):
        check_points("a parameter on a manifold", parameter)
        parts = [(manifold, parameter.shape[-1:])]
    elif hasattr(manifold, "manifolds") and type(manifold) in _kernel_names():
        parts = list(zip(map(_with_kernel, manifold.manifolds), manifold.shapes, strict=True))
    else:
        return []
    factors, start, square_start = [], 0, 0
    for index, (part, shape) in enumerate(parts):
        if isinstance(part, KernelManifold) and len(shape) != 1:  # several points in one factor
            part = in_float32(manifold.manifolds[index])
        width = torch.Size(shape).numel()
        square_width = 1 if isinstance(part, KernelManifold) else width
        columns = slice(start, start := start + width)
        squares = slice(square_start, square_start := square_start + square_width)
        factors.append(Factor(part, columns, squares, tuple(shape)))
    return factors


def compacted(squares: Tensor, factors: list[Factor]) -> Tensor:
    """Converts Adam's squares from geoopt's layout, which is the parameter's, to ours."""
    parts = [squares[..., factor.columns] for factor in factors]
    widths = [factor.square_columns.stop - factor.square_columns.start for factor in factors]
    return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1)


def expanded(squares: Tensor, factors: list[Factor]) -> Tensor:
    leading = squares.shape[:-1]
    widths = [factor.columns.stop - factor.columns.start for factor in factors]
    parts = [squares[..., factor.square_columns] for factor in factors]
    return torch.cat(
        [p.expand(*leading, width) for p, width in zip(parts, widths, strict=True)], -1
    )


def _with_kernel(manifold: Any) -> Any:
    if type(manifold) not in _kernel_names():
        check_not_of_hypll(manifold)
        return in_float32(manifold)
    if (name := _kernel_names()[type(manifold)]) is None:
        return manifold
    k = manifold.k
    return KernelManifold(name, k) if k.numel() == 1 else in_float32(manifold)


@functools.cache
def _kernel_names() -> dict[type, str | None]:
    """Maps geoopt's classes and ours to their kernel's name, or to None for a product.

    It goes by exact type, since a subclass may step in another way.
    """
    import geoopt

    import fmgnn_fast.geoopt

    names = dict.fromkeys(("Stereographic", "PoincareBall", "SphereProjection"), "stereographic")
    names["Lorentz"] = "lorentz"
    found: dict[type, str | None] = {
        getattr(package, manifold): name
        for package in (geoopt, fmgnn_fast.geoopt)
        for manifold, name in names.items()
    }
    return found | {geoopt.ProductManifold: None, geoopt.StereographicProductManifold: None}
