"""The settings of a run, and their defaults for each data set, task and model."""

import math
import tomllib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fmgnn_fast.data.features import SCALINGS
from fmgnn_fast.nn import FMGNN, ManifoldFusion
from fmgnn_fast.nn._settings import DEFAULT_CURVATURES, as_count, as_fraction

TUNED = Path(__file__).parent / "tuned"
SHARED = "all"  # the entry of a task that holds for every model
SEARCH = "search"  # the entry with the budgets, and with the starts that are not the shared one
# Where a model departs from the shared entry on every graph.
_PRESETS: dict[str, dict[str, Any]] = {
    "fmgnn-plain": {"layers": 2, "hops": 1, "self_weight": 0.0, "attention": "paper"},
    "fmgnn-equal": {"hops": 2, "self_weight": 0.2},
    "sgc": {"layers": 1, "hops": 2},
    "hgcn": {"learn_curvature": True},
    "hybrid-gcn": {"layers": 1, "scaling": "none", "degree_features": False},
}
_CHOICES = {"scaling": ("none", *SCALINGS), "link_embeddings": ("plain", "unit", "centered")}
_TRUTHS = {"true": True, "false": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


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
    score_every: int = 1  # epochs from one validation score to the next
    fusion: bool = True  # without it, λ is held at 0
    learn_curvature: bool = False
    edge_attention: bool = False
    even_coreset: bool = False  # landmarks of one length, that favour no direction
    orthogonal: bool = False  # the layers' weights start so, and keep the angles between nodes
    mean_aggregation: bool = False  # in place of gcn_norm
    scaling: str = "none"  # of the features
    degree_features: bool = False
    temperature: float = 1.0  # divides the logits: Fermi-Dirac's t
    consistency: float = 0.0  # nodes: the weight of a loss on all nodes, which needs no labels
    radius: float = 2.0  # links: Fermi-Dirac's r
    link_embeddings: str = "plain"  # or of length 1: "unit", or "centered" on their mean first
    mask_links: float = 0.0  # links: the share that a step hides from the model, and asks for
    links_per_step: int = 0  # links: the most that a step's loss asks for, or 0 for all

    def __post_init__(self) -> None:
        for name in ("hidden", "layers", "coreset_size", "epochs", "patience", "score_every"):
            as_count(name, getattr(self, name))
        for name in ("hops", "links_per_step"):
            as_count(name, getattr(self, name), least=0)
        for name in ("self_weight", "dropout", "mask_links"):
            as_fraction(name, getattr(self, name))
        for name in ("lr", "weight_decay", "consistency", "radius"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, got {getattr(self, name)}")
        if self.mask_links == 1:
            raise ValueError("mask_links must be below 1, or no link carries a message")
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, got {self.temperature}")
        for name, known in _CHOICES.items():
            if (value := getattr(self, name)) not in known:
                raise ValueError(f"{name} must be one of {', '.join(known)}, got {value!r}")
        object.__setattr__(self, "curvatures", tuple(map(float, self.curvatures)))

    @classmethod
    def tuned(cls, dataset: str, task: str, model: str = "fmgnn", **overrides: Any) -> "Settings":
        """The settings that ship for this model, except for the overrides that are not None."""
        settings = cls.from_entries(read_entries(TUNED / f"{dataset}.toml")[task], model)
        given = {name: value for name, value in overrides.items() if value is not None}
        return replace(settings, **given)

    @classmethod
    def from_entries(cls, entries: dict[str, dict[str, Any]], model: str) -> "Settings":
        own = entries.get(model, entries.get(SEARCH, {}).get(model, {}))
        chosen = entries[SHARED] | _PRESETS.get(model, {}) | own
        if unknown := chosen.keys() - asdict(cls()).keys():
            raise ValueError(f"unknown settings for {model}: {', '.join(sorted(unknown))}")
        for name, value in chosen.items():
            kind = type(getattr(cls, name))
            if kind in _KINDS and type(value) not in (kind, int if kind is float else kind):
                raise ValueError(f"{name} must be {_KINDS[kind]}, got {value!r}")
        return cls(**chosen)

    @classmethod
    def parse(cls, text: str) -> dict[str, Any]:
        """Overrides from a text such as `scaling=idf,edge_attention=true`."""
        kinds = {name: type(value) for name, value in asdict(cls()).items() if name != "curvatures"}
        overrides = {}
        for item in filter(str.strip, text.split(",")):
            name, _, value = (part.strip() for part in item.partition("="))
            if name not in kinds:
                raise ValueError(f"unknown setting {name!r}: choose from {', '.join(kinds)}")
            try:
                overrides[name] = _TRUTHS[value] if kinds[name] is bool else kinds[name](value)
            except (KeyError, ValueError):
                raise ValueError(f"{name} must be {_KINDS[kinds[name]]}, got {value!r}") from None
        return overrides

    def changes_from(self, other: "Settings") -> dict[str, Any]:
        return {name: new for name, new in asdict(self).items() if new != getattr(other, name)}

    @property
    def fixed_graph(self) -> bool:
        return not self.mask_links

    def model(self, in_channels: int, out_channels: int | None, kind: type[FMGNN] = FMGNN) -> FMGNN:
        model = kind(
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
            learn_curvature=self.learn_curvature,
            edge_attention=self.edge_attention,
            cached=self.fixed_graph,
        )
        if not self.fusion:
            for module in model.modules():
                if isinstance(module, ManifoldFusion):
                    module.lam.requires_grad_(False).zero_()
        return model


def read_entries(path: Path) -> dict[str, dict[str, dict[str, Any]]]:
    """A data set's file, as task → model → the settings that differ from the shared ones."""
    try:
        entries = tomllib.loads(path.read_text("utf-8"))
        if not all(SHARED in entries.get(task, ()) for task in ("node", "link")):
            raise ValueError(f"it must have the tables node.{SHARED} and link.{SHARED}")
        return entries
    except ValueError as error:
        raise ValueError(f"cannot read the settings in {path}: {error}") from error
