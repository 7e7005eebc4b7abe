"""Seeded arguments for any op, drawn as its declaration says."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fmgnn_fast.backends.reference import lorentz
from fmgnn_fast.graph import Graph
from fmgnn_fast.op_table import Op
from fmgnn_fast.op_table import arguments as kinds
from fmgnn_fast.op_table.axes import SPACE_AXES, Axis


class Examples:
    """Draws float64 arguments of ordinary size for an op. They have no axis `batches`.

    An op that takes a curvature for each row deals out a sequence `k` over its rows in turn.
    """

    def __init__(
        self,
        op: Op,
        *,
        rows: int,
        width: int,
        columns: int,
        k: float | Sequence[float] | None,
        seed: int = 0,
    ) -> None:
        self._op, self._is_euclidean = op, k is None
        self._generator = torch.Generator().manual_seed(seed)
        self._k = torch.tensor(0.0 if k is None else k, dtype=torch.float64)
        if getattr(op.operands.get("k"), "hyperbolic", False):
            self._k = -self._k.abs()
        self._by_row = op.has_k_by_row and self._k.dim() > 0
        if self._by_row:
            self._k = self._k[torch.arange(rows) % len(self._k), None]
        self._radius_square = 1 / self._k.abs().clamp_min(0.25)
        spaces = self._k.numel()
        self._sizes = {"rows": rows, "width": width, "columns": columns, "manifolds": spaces}
        self._drawn: dict[str, Any] = {}
        self.declared = (op.function and op.function.arguments) or op.arguments

    def arguments(self) -> dict[str, Any]:
        """Draws the arguments of the op's function, or else of the op.

        One that keeps its default is left out.
        """
        for name, declared in self.declared.items():
            if not isinstance(declared, kinds.Result | kinds.Choice | kinds.Flag):
                self._drawn[name] = self.draw(declared)
            elif isinstance(declared, kinds.Flag) and declared.tested_on:
                self._drawn[name] = True
        return self._drawn

    def size(self, axis: str) -> int:
        declared = self._op.test_size(axis)
        if isinstance(declared, int):
            return declared
        size = declared.times * self._sizes[declared.size]
        return size and max(size, declared.least)

    def shape(self, axes: Sequence[Axis]) -> list[int]:
        """Returns the sizes of these axes.

        With one curvature in place of several, points have no axis for their spaces.
        """
        absent = ("batches", *(() if self._k.dim() else SPACE_AXES))
        kept = [axis for axis in axes if axis.name not in absent]
        return [(self.size(axis.name) if axis.name else 0) + axis.extra for axis in kept]

    def draw(self, declared: object) -> Any:
        shape = self.shape(declared.axes) if isinstance(declared, kinds.Operand) else []
        match declared:
            case kinds.Vectors():
                return self._vectors(declared, shape)
            case kinds.Products():
                x = self._drawn[declared.of]
                return x @ self._directions([shape[-1], x.shape[-1]]).T
            case kinds.Bounded(within=(least, most)):
                unit = self._radius_square.min().sqrt() if declared.in_radii else 1
                return unit * (least + (most - least) * self._uniform(shape))
            case kinds.Lengths():
                # A finite difference at a length of 0 would cross into the pairs that count.
                lengths = self._indices(12, shape).double() / 4
                return lengths.where(lengths > 0, -1)
            case kinds.Floats():
                return 2 * self._uniform(shape) - 1
            case kinds.Curvatures() if self._is_euclidean:
                return None
            case kinds.Curvatures():
                return self._radius_square if declared.squared_radius else self._k
            case kinds.Scalar():
                return self._k.new_tensor(declared.example)
            case kinds.Number():
                return declared.example
            case kinds.Seed():
                return self._indices(2**32, shape)
            case kinds.Indices() if not isinstance(declared, kinds.Offsets):
                return self._indices(self.size(declared.into), shape)
            case kinds.Pairs():
                count = [self.size(declared.count)]
                return torch.stack(
                    [self._indices(self.size(n), count) for n in ("rows", "columns")]
                )
            case kinds.Edges():
                nodes, count = self.size("rows"), [self.size("edges")]
                edges = self._indices(nodes, [2, *count])
                weights = (2 * self._uniform(count) - 1).float() if declared.weighted else None
                return Graph.from_edge_index(edges, nodes, weights)
        raise TypeError(f"{self._op.name} needs a `Function` that takes no {declared}")

    def _vectors(self, declared: kinds.Vectors, shape: list[int]) -> Tensor:
        """Draws vectors in all directions, with norms spread evenly up to the declared extent."""
        extent = self._radius_square.sqrt() * torch.where(self._k < 0, *declared.extent)
        has_spaces = any(axis.name in SPACE_AXES for axis in declared.axes)
        # A vector that all spaces or all rows share is sized for the smallest.
        by_row = self._by_row and len(shape) > 1
        scale = extent if by_row else extent[..., None] if has_spaces else extent.min()
        x = self._directions(shape) * self._uniform([*shape[:-1], 1]) * scale
        return lorentz.project(3 * x, self._radius_square) if declared.on_hyperboloid else x

    def _directions(self, shape: list[int]) -> Tensor:
        return normalize(torch.randn(shape, generator=self._generator, dtype=torch.float64), dim=-1)

    def _uniform(self, shape: list[int]) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float64)

    def _indices(self, size: int, shape: list[int]) -> Tensor:
        return torch.randint(max(size, 1), shape, generator=self._generator)
