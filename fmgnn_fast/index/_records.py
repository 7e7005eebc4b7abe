"""Points in the form that the compiled metric reads. csrc/cpu/index_metric.h has the layout."""

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.index._space import Space, squared_norms

QUERY = -1  # in place of a row

# By the true distance, the children of a node are all nearer to it than to each other. Each would
# then link to it alone, it has room for few links back, and no search could reach the others.
# So links are chosen with this power of a ball's stretch, which draws them less toward the origin.
_POWER_TO_LINK = 0.15
# Past this stretch, float32 coordinates in the ball would blur the points of a hyperboloid.
_MOST_STRETCH_IN_FLOAT32 = 1e4


def stretch(space: Space, points: Tensor) -> Tensor:
    """`1/(1 + k‖x‖²)` of each point's stereographic coordinates, `[N, F]` in float64."""
    squares = space.k * squared_norms(points)
    return (1 + (1 - squares).sqrt()) / 2 if space.manifold == "lorentz" else 1 / (1 + squares)


def needs_float64(space: Space, points: Tensor) -> bool:
    if points.dtype == torch.float64:
        return True
    return space.manifold == "lorentz" and bool(
        (stretch(space, points) > _MOST_STRETCH_IN_FLOAT32).any()
    )


def records(space: Space, points: Tensor, rows: Tensor | int, in_float64: bool) -> np.ndarray:
    """A record for each point, as the `[N, words]` of float32 that usearch takes them for."""
    count, factors, width = points.shape
    layout = np.dtype(
        [
            ("row", np.int32),
            ("factors", np.int32),
            ("scales", np.float32, (factors, 2)),
            ("curvatures", np.float64, (factors if factors > 1 else 0,)),
            ("coordinates", np.float64 if in_float64 else np.float32, (factors, width)),
        ]
    )
    own = stretch(space, points).numpy()
    found = np.empty(count, layout)
    found["row"], found["factors"] = np.asarray(rows), factors
    found["scales"] = np.sqrt(np.stack([own, np.minimum(own, own**_POWER_TO_LINK)], -1))
    if factors > 1:
        found["curvatures"] = space.curvatures
    x = points.numpy()
    found["coordinates"] = x / (2 * own[..., None]) if space.manifold == "lorentz" else x
    return found.view(np.float32).reshape(count, layout.itemsize // 4)
