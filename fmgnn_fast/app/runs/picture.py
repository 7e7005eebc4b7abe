"""A picture of nodes in curved spaces: a panel for each space, in two dimensions."""

import math
import os

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor

MOST_POINTS = 5000
_MOST_ACROSS = 4


class Picture:
    """A figure with room for `panels` panels, each about `inches` wide."""

    def __init__(self, title: str, panels: int, inches: float) -> None:
        across = min(panels, _MOST_ACROSS)
        self._grid = math.ceil(panels / across), across
        size = inches * across + 1.5, (inches + 0.6) * self._grid[0]  # with a legend and titles
        self.figure = Figure(size, layout="constrained")
        self.figure.suptitle(title)

    def add_panel(
        self, points: Tensor, colors: np.ndarray, k: float, note: str, radius: float
    ) -> Axes:
        """Draws `points [n, 2]` of a space with the curvature `k`, and adds `note` to its name.

        A curved space gets a circle of this `radius`: the ball's boundary, or the sphere's equator.
        """
        axes = self.figure.add_subplot(*self._grid, len(self.figure.axes) + 1)
        size = min(30, 2 + 6000 / len(points))
        axes.scatter(points[:, 0], points[:, 1], s=size, c=colors, linewidths=0, zorder=2)
        name = "Poincaré disc" if k < 0 else "Sphere, projected" if k > 0 else "Flat space"
        axes.set(title=f"{name} (k = {k:.3g}){note}", aspect="equal")
        if k:
            axes.add_patch(Circle((0, 0), radius, fill=False, color="gray"))
        return axes

    def save(self, path: str | os.PathLike[str]) -> None:
        self.figure.savefig(path, dpi=150)


def in_a_plane(vectors: Tensor, spread: Tensor) -> Tensor:
    """Turns tangent `vectors [n, d]` into the two principal axes of `spread [n, d]`.

    Each keeps its full length. Its distance from the origin, which is what the curvature acts on,
    is thus the true one.
    """
    vectors, spread = F.pad(vectors, (0, 1)), F.pad(spread, (0, 1))  # a width of 1 has one axis
    axes = torch.linalg.eigh(spread.T @ spread).eigenvectors[:, [-1, -2]]
    return F.normalize(vectors @ axes) * vectors.norm(dim=1, keepdim=True)
