"""The settings of a run, and their defaults for each data set and task."""

import math
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from fmgnn_fast.nn import FMGNN
from fmgnn_fast.nn._settings import DEFAULT_CURVATURES, as_count


@dataclass(frozen=True)
class Settings:
    hidden: int = 64
    layers: int = 2
    curvatures: Sequence[float] = DEFAULT_CURVATURES
    coreset_size: int = 100
    attention: str = "centered"
    hops: int = 1
    self_weight: float = 0.0
    dropout: float = 0.0
    lr: float = 0.01
    weight_decay: float = 0.0
    epochs: int = 500
    patience: int = 100  # epochs without a better validation score, after which a run stops

    def __post_init__(self) -> None:
        for name in ("hidden", "layers", "epochs", "patience"):
            as_count(name, getattr(self, name))
        for name in ("lr", "weight_decay"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, got {getattr(self, name)}")

    @classmethod
    def tuned(cls, dataset: str, task: str, **overrides: Any) -> "Settings":
        """The settings in defaults.toml, except for the overrides that are not None."""
        table = tomllib.loads((resources.files(__package__) / "defaults.toml").read_text("utf-8"))
        given = {name: value for name, value in overrides.items() if value is not None}
        return cls(**table[dataset][task] | given)

    def model(self, in_channels: int, out_channels: int | None) -> FMGNN:
        return FMGNN(
            in_channels,
            self.hidden,
            self.layers,
            out_channels,
            curvatures=self.curvatures,
            coreset_size=self.coreset_size,
            attention=self.attention,
            hops=self.hops,
            self_weight=self.self_weight,
            dropout=self.dropout,
            cached=True,
        )
