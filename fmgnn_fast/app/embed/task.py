"""What the optimiser asks of the thing that an embedding is to preserve."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.embed.coordinates import Coordinates
from fmgnn_fast.app.embed.draws import Draws
from fmgnn_fast.app.embed.space import Space

Scores = dict[str, float]
Factors = list[tuple[Tensor, float]]  # each one's points `[N, d]` and curvature


class Task(Protocol):
    steps_per_epoch: int
    default_epochs: int
    no_error: float  # flat space that errs less than this is not worth improving on
    pieces: int  # that are trained side by side, and then moved into place

    def facts(self) -> dict[str, int]:
        """What the report says of the graph."""

    def candidates(self, dim: int) -> list[Space]:
        """The curved spaces that `auto` tries."""

    def start(self, space: Space, random: np.random.Generator, device: torch.device) -> Coordinates:
        """The points before the first step, with the rates that suit them."""

    def phase(self, progress: float) -> Any:
        """After this share of the steps. The steps of one phase run the same ops."""

    def find_gradients(self, points: Any, draws: Draws, phase: Any) -> Tensor:
        """Those of one batch, for what `start` returned. It returns the loss."""

    def score(self, x: Tensor, k: Tensor) -> Scores:
        """How well the points do."""

    def error(self, scores: Scores) -> float:
        """The number by which spaces are compared. Lower is better."""

    def finish(self, factors: Factors) -> Factors:
        """The factors in the graph's own order of nodes and unit of length."""
