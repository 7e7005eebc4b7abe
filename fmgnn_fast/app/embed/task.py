"""What the optimiser asks of the thing that an embedding is to preserve."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.embed.draws import Draws
from fmgnn_fast.app.embed.space import Space

Scores = dict[str, float]
Factors = list[tuple[Tensor, float]]  # each factor's points `[N, d]` and curvature


class Objective(Protocol):
    """What a `Descent` minimises."""

    def start(self, space: Space, random: np.random.Generator, device: torch.device) -> Any:
        """Returns the points before the first step, with the optimiser's `groups` of them."""

    def phase(self, progress: float) -> Any:
        """Names the phase after this share of the steps. Steps of one phase run the same ops."""

    def find_gradients(self, points: Any, draws: Draws, phase: Any) -> Tensor:
        """Gives the `points` from `start` the gradients of one batch, and returns its loss."""


class Placement(Objective, Protocol):
    """What `Stages` runs and scores."""

    steps_per_epoch: int
    default_epochs: int

    def facts(self) -> dict[str, int]:
        """Returns the report's entries about the graph."""

    def score(self, x: Tensor, k: Tensor) -> Scores:
        """Measures how well the points `[N, F, d]` with the curvatures `[F]` do."""

    def finish(self, factors: Factors) -> Factors:
        """Brings the factors into the graph's own order of nodes and unit of length."""


class Task(Placement, Protocol):
    """An embedding from nothing, in a space that may have to be chosen."""

    no_error: float  # flat space that errs less than this is not worth improving on
    pieces: int  # the parts of the graph that are trained side by side, and then moved into place

    def candidates(self, dim: int) -> list[Space]:
        """Returns the curved spaces that `auto` tries."""

    def error(self, scores: Scores) -> float:
        """Returns the one number by which spaces are compared. Lower is better."""


class Growth(Placement, Protocol):
    """An embedding that has points for all but its new nodes. It scores those as `new.NAME`."""

    def go_on_from(self, factors: Factors, space: Space, moves_all: bool) -> None:
        """Makes the next descent begin at these points, and move the new nodes or all of them."""

    def given(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns those points and their curvatures, as `score` takes them."""
