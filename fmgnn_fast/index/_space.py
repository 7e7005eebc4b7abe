"""The space of an index: which points it takes, and their exact distances.

Inside this package, points are always `[N, F, d]` on the CPU, where one space has F = 1.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import _checks, lorentz, ops
from fmgnn_fast.ops._arguments import Curvature, Curvatures, curvature, curvatures

Points = Tensor | Sequence[Tensor]

_MANIFOLDS = {"stereographic": ops, "lorentz": lorentz}
_AT_ONCE = 2**20  # numbers in a temporary tensor


class Space(NamedTuple):
    manifold: str
    curvatures: Sequence[float | None]
    widths: Sequence[int]
    is_product: bool  # whether the user's points have an axis of factors

    @classmethod
    def of(cls, points: Points, k: Curvature | Curvatures | None, manifold: str) -> Self:
        if manifold not in _MANIFOLDS:
            raise ValueError(f"manifold must be one of {', '.join(_MANIFOLDS)}, got {manifold!r}")
        like = torch.empty(0, device="cpu")
        k = k.detach().cpu() if isinstance(k, Tensor) else k
        if k is None:
            each_k = [None]
        elif isinstance(k, Sequence) or getattr(k, "ndim", 0) == 1:
            each_k = curvatures(k, like, "factors").tolist()  # type: ignore[arg-type]
        else:
            each_k = curvature(k, like).tolist()
        if manifold == "lorentz" and any(one is None or one > 0 for one in each_k):
            raise ValueError(f"on the hyperboloid, k must be a curvature of at most 0, got {k}")

        factors = _checked_tensors("points", points)
        is_product = points.dim() == 3 if isinstance(points, Tensor) else len(factors) > 1
        if isinstance(points, Tensor) and is_product:
            factors = points.unbind(1)
        for x in factors:
            fits = x.dim() == 2 and x.shape[1] > 0
            _checks.check_shape("points", x, fits, "[N, d] with d >= 1, or [N, F, d] in a product")
        if len(factors) != len(each_k):
            raise ValueError(
                f"k must hold a curvature for each of the points' {len(factors)} factors, got {k}"
            )
        return cls(manifold, each_k, [x.shape[1] for x in factors], is_product)

    def checked(self, name: str, given: Points) -> Tensor:
        """Returns the points as `[..., F, d]` on the CPU, if all of them lie in this space."""
        factors, width = _checked_tensors(name, given), max(self.widths)
        if isinstance(given, Tensor):
            shape = [*self.shape] if self.is_product else [width]
            fits = list(given.shape[-len(shape) :]) == shape
            expected = f"[..., {', '.join(map(str, shape))}], as the index's points have"
            _checks.check_shape(name, given, fits, expected)
            points = given if self.is_product else given.unsqueeze(-2)
        else:
            shapes = [list(x.shape) for x in factors]
            if shapes != [[*shapes[0][:-1], own] for own in self.widths]:
                raise ValueError(
                    f"{name} must be factors of the widths {list(self.widths)}, each with the same "
                    f"rows, got the shapes {shapes}"
                )
            padded = [torch.nn.functional.pad(x, (0, width - x.shape[-1])) for x in factors]
            points = torch.stack(padded, -2)
        points = points.cpu().to(torch.promote_types(points.dtype, torch.float32))
        self._check_inside(name, points.detach().reshape(-1, *self.shape).numpy())
        return points

    def _check_inside(self, name: str, points: np.ndarray) -> None:
        squares = _squared_norms(points)
        if len(bad := np.argwhere(~np.isfinite(squares))):
            is_finite = np.isfinite(points[row := bad[0, 0]]).all()
            cause = "a norm over 1e154" if is_finite else "a NaN or an infinity"
            raise ValueError(f"row {row} of {name} has {cause}")
        if self.manifold == "stereographic" and len(bad := np.argwhere(self._k * squares <= -1)):
            row, factor = bad[0]
            where = f", in factor {factor}" if self.is_product else ""
            norm, radius = squares[row, factor] ** 0.5, (-self._k[factor]) ** -0.5
            raise ValueError(
                f"row {row} of {name} is not inside the ball{where}: its norm is {norm:.9g}, and "
                f"the radius {radius:.9g}. ops.project moves a point inside. For points of the "
                'hyperboloid, pass manifold="lorentz"'
            )

    @property
    def _k(self) -> np.ndarray:
        """Euclidean distances are in the same order as those at k = 0."""
        return np.array([k or 0.0 for k in self.curvatures])

    @property
    def shape(self) -> tuple[int, int]:
        """That of one point, whose narrower factors are padded with zeros."""
        return len(self.widths), max(self.widths)

    def stretch(self, points: np.ndarray) -> np.ndarray:
        """`1/(1 + k‖x‖²)` of each point's stereographic coordinates, `[N, F]` in float64."""
        squares = self._k * _squared_norms(points)
        return (1 + np.sqrt(1 - squares)) / 2 if self.manifold == "lorentz" else 1 / (1 + squares)

    @property
    def _ops(self) -> ModuleType:
        return _MANIFOLDS[self.manifold]

    def distances(self, queries: Tensor, points: Tensor, rows: Tensor) -> Tensor:
        """The distance of each query from the points that `rows [Q, count]` names for it."""
        dtype, parts = torch.promote_types(queries.dtype, points.dtype), []
        step = _rows_at_once(rows.shape[1] * points.shape[1:].numel())
        for x, some in zip(queries.split(step), rows.split(step), strict=True):
            y = points.index_select(0, some.flatten()).unflatten(0, some.shape)
            pairs = x[:, None].to(dtype).unbind(2), y.to(dtype).unbind(2)
            parts.append(_joined(list(map(self._ops.dist, *pairs, self.curvatures))))
        return torch.cat(parts)

    def nearest(self, queries: Tensor, points: Tensor, count: int) -> Tensor:
        """The rows `[Q, count]` that an exact search finds."""
        dtype = torch.promote_types(queries.dtype, points.dtype)
        queries, others = queries.detach().to(dtype), points.to(dtype).unbind(1)
        if len(others) == 1:
            return self._ops.knn(queries[:, 0], others[0], count, self.curvatures[0]).indices
        parts = []
        for x in queries.split(max(16, _rows_at_once(len(points)))):
            distances = _joined(list(map(self._ops.cdist, x.unbind(1), others, self.curvatures)))
            parts.append(distances.topk(count, largest=False).indices)
        return torch.cat(parts)


def _squared_norms(points: np.ndarray) -> np.ndarray:
    """`[N, F]` in float64, since `1 + k‖x‖²` cancels near the boundary of a ball."""
    return np.einsum("nfd,nfd->nf", points, points, dtype=np.float64)


def _checked_tensors(name: str, points: Points) -> Sequence[Tensor]:
    factors: Sequence[Any] = points if isinstance(points, list | tuple) and points else [points]
    for x in factors:
        _checks.check_floats(**{name: x})
    return factors


def _joined(of_each_factor: list[Tensor]) -> Tensor:
    if len(of_each_factor) == 1:
        return of_each_factor[0]
    return torch.linalg.vector_norm(torch.stack(of_each_factor, -1), dim=-1)


def _rows_at_once(numbers_in_each: int) -> int:
    return max(1, _AT_ONCE // max(1, numbers_in_each))
