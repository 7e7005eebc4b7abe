"""The settings of a fit. They are saved with the model, so their names never change."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fmgnn_fast.nn._settings import DEFAULT_CURVATURES, as_count, as_curvatures, as_fraction
from fmgnn_fast.ops._readout import check_attention

_COUNTS = ("hidden", "layers", "coreset_size", "hops", "epochs", "patience", "neighbors")


@dataclass(frozen=True)
class Settings:
    hidden: int = 32
    layers: int = 2
    curvatures: Sequence[float] = DEFAULT_CURVATURES
    coreset_size: int = 64
    attention: str = "centered"
    hops: int = 1
    self_weight: float = 0.2
    dropout: float = 0.2
    lr: float = 0.01
    weight_decay: float | None = None  # by default it falls with the number of examples
    epochs: int = 200
    patience: int = 30
    seed: int = 0
    batch_size: int | None = None  # over all processes; None trains on the whole graph at once
    neighbors: int = 10  # sampled for each node at each hop
    max_batches: int | None = None  # in an epoch

    def __post_init__(self) -> None:
        limits = [name for name in ("batch_size", "max_batches") if getattr(self, name) is not None]
        plain = {name: as_count(name, getattr(self, name)) for name in (*_COUNTS, *limits)} | {
            "seed": as_count("seed", self.seed, least=0),
            "curvatures": as_curvatures(self.curvatures),
            "self_weight": as_fraction("self_weight", self.self_weight),
            "dropout": as_fraction("dropout", self.dropout),
            "lr": float(self.lr),
            "weight_decay": None if self.weight_decay is None else float(self.weight_decay),
        }
        for name, value in plain.items():  # NumPy's numbers have no place in JSON
            object.__setattr__(self, name, value)
        check_attention(self.attention)
        if not 0 < self.lr < math.inf:
            raise ValueError(f"lr must be positive and finite, got {self.lr}")
        if not 0 <= (self.weight_decay or 0) < math.inf:
            raise ValueError(f"weight_decay must be finite and at least 0, got {self.weight_decay}")
        if self.max_batches and not self.batch_size:
            raise ValueError("max_batches needs a batch_size")

    @property
    def depth(self) -> int:
        """How many edges away a node's result can see."""
        return self.layers * self.hops
