"""Parity inputs for the ops that embed a graph, whose public functions are unlike their schemas."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def arguments_of(
    op: str,
    points: Callable[[int], Tensor],
    k: Tensor,
    rows: int,
    columns: int,
    generator: torch.Generator,
) -> dict[str, Any]:
    """`points(n)` draws n points. Some indices repeat, and some lengths are to be left out."""

    def indices(size: int, *shape: int) -> Tensor:
        return torch.randint(max(size, 1), shape, generator=generator)

    if op == "sampled_loss":
        x = points(3 * rows)  # with two points, every negative would be the positive
        shapes = {"anchors": (), "positives": (3,), "negatives": (columns,)}
        sampled = {name: indices(len(x), 2 * rows, *shape) for name, shape in shapes.items()}
        return {"x": x, **sampled, "k": k, "scale": k.new_tensor(1.5), "margin": k.new_tensor(0.25)}
    x, y = points(rows), points(columns)
    if op == "distortion":
        lengths = indices(12, rows, columns).double() / 4
        lengths[lengths == 0] = -1  # a finite difference at 0 would cross into the pairs that count
        return {"x": x, "y": y, "lengths": lengths, "k": k}
    pairs, exclude = torch.stack([indices(rows, 2, 3 * rows), indices(columns, 2, 3 * rows)], 1)
    return {"x": x, "y": y, "pairs": pairs, "k": k, "exclude": exclude}
