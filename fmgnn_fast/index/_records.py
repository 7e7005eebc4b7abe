"""Points in the form that the compiled kernels read. csrc/cpu/index.h has the layout."""

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import backends
from fmgnn_fast.index._space import Space

# The metric has six digits. A search takes so many more rows, and exact distances settle near ties.
SPARE = 5

# By the true distance, the children of a node are all nearer to it than to each other. Each would
# then link to it alone, it has room for few links back, and no search could reach the others.
# So links are chosen with this power of a ball's stretch, which draws them less toward the origin.
_POWER_TO_LINK = 0.15
# Past this stretch, float32 coordinates in the ball would blur the points of a hyperboloid.
_MOST_STRETCH_IN_FLOAT32 = 1e4


def needs_float64(space: Space, points: Tensor) -> bool:
    if points.dtype == torch.float64:
        return True
    is_lorentz = space.manifold == "lorentz"
    return is_lorentz and bool((space.stretch(points.numpy()) > _MOST_STRETCH_IN_FLOAT32).any())


class Records:
    """Writes the records of one space and precision, and has the kernels that read them."""

    def __init__(self, space: Space, in_float64: bool) -> None:
        if reason := backends.unavailable_reason("cpu", torch.device("cpu")):
            raise ImportError(f"an index needs the back end 'cpu', which cannot run: {reason}")
        from fmgnn_fast.backends import cpu

        self.space, self.in_float64, factors = space, in_float64, len(space.widths)
        self.kernels = cpu.index_kernels(factors > 1, in_float64)
        self._layout = np.dtype(
            [
                ("row", np.int32),
                ("factors", np.int32),
                ("scales", np.float32, (factors, 2)),
                ("curvatures", np.float64, (factors if factors > 1 else 0,)),
                ("coordinates", np.float64 if in_float64 else np.float32, space.shape),
            ]
        )
        self.words = self._layout.itemsize // 4

    def of(self, points: Tensor, chosen: Tensor, rows: Tensor | None = None) -> np.ndarray:
        """The records of `points[chosen]`, as the `[n, words]` of float32 that usearch sees.

        Those without `rows` are queries. This runs in NumPy, since torch's threads would go on
        spinning, and take the cores from usearch's.
        """
        space, x = self.space, points.numpy()[chosen.numpy()]
        found, stretch = np.empty(len(x), self._layout), space.stretch(x)
        found["row"] = -1 if rows is None else rows.numpy()[chosen.numpy()]
        found["factors"] = len(space.widths)
        to_link = np.minimum(stretch, stretch**_POWER_TO_LINK)  # a sphere keeps its true distance
        found["scales"] = np.sqrt(np.stack([stretch, to_link], -1))
        if len(space.widths) > 1:
            found["curvatures"] = space.curvatures
        found["coordinates"] = x / (2 * stretch[..., None]) if space.manifold == "lorentz" else x
        return found.view(np.float32).reshape(len(x), self.words)
