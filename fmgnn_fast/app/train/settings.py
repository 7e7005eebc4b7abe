"""The settings of a run, and their presets. They are saved with a model, so no name may change."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, get_args

from fmgnn_fast.limits import as_count, as_curvatures, as_fraction, as_size, check_landmarks

PLAIN = "fmgnn-plain"  # FMGNN as its paper has it
HYBRID = "hybrid-gcn"  # one more layer, on the joined embeddings of three trained parts
HYBRID_PARTS = ("gcn", "hgcn", "sgcn")
RIVALS = (
    *("mlp", "hnn", "gcn", "gat", "sage", "sgc"),
    *("hgcn", "hgnn", "h2h-gcn", "sgcn", "gil", HYBRID),
)
MODELS = ("fmgnn", PLAIN, *RIVALS)

# The preset for a graph that nothing has been tuned on, from which `defaults` departs. Runs of
# format version 1 began on exactly this one.
OWN_GRAPH: dict[str, Any] = {
    "hidden": 32,
    "coreset_size": 64,
    "self_weight": 0.2,
    "dropout": 0.2,
    "weight_decay": None,
    "epochs": 200,
    "patience": 30,
    "break_ties": True,
    "scaling": "balanced",
    "negatives": "linked",
}
# How a model departs from the preset of any graph.
_MODEL_PRESETS: dict[str, dict[str, Any]] = {
    PLAIN: {"layers": 2, "hops": 1, "self_weight": 0.0, "attention": "paper"},
    "sgc": {"layers": 1, "hops": 2},
    "hgcn": {"learn_curvature": True},
    HYBRID: {"layers": 1, "scaling": "none", "degree_features": False},
}
# The settings that only these rivals have. FMGNN has them all.
_READ_BY: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("curvatures", "attention", "self_weight", "fusion", "edge_attention"), ()),
    **dict.fromkeys(("even_coreset", "root_weight", "residual", "norm", "merge_manifolds"), ()),
    **dict.fromkeys(("input_dropout", "axis_readout", "sizes", "input_hops"), ()),
    "mean_aggregation": ("gcn", "sgc", "hgcn", "hgnn", "h2h-gcn", "sgcn", HYBRID),
    "hops": ("sgc",),
    "coreset_size": ("hgnn", "h2h-gcn"),
    "learn_curvature": ("hnn", "hgcn", "sgcn", HYBRID),
}

_CHOICES = {
    "model": MODELS,
    "attention": ("centered", "paper", "mean"),
    "norm": ("none", "batch", "layer"),
    "sizes": ("none", "added", "alone"),
    "scaling": (
        "none",
        "balanced",
        "standard",
        "codes",
        "rank",
        "unit",
        "binary",
        "words",
        "idf",
        "lsa",
    ),
    "link_embeddings": ("plain", "unit", "centered"),
    "negatives": ("all", "linked"),
}
# Which entry of the layers' limits holds for a setting.
_LIMITS = {"hidden": "width", "layers": "layers", "coreset_size": "landmarks"}
_LIMITS |= dict.fromkeys(("hops", "input_hops"), "hops")
_MOST_HOPS_IN_ALL = 20_000
_LARGEST_COUNT = 2**62
_MAY_BE_ZERO = ("hops", "input_hops", "links_per_step", "folds", "seed")
_FRACTIONS = ("self_weight", "dropout", "input_dropout", "mask_links")
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number"}


@dataclass(frozen=True)
class Settings:
    """All that decides how one network is built and trained. docs/training.md explains each one."""

    # The network
    hidden: int = 64
    layers: int = 2
    model: str = "fmgnn"
    curvatures: Sequence[float] = (0.0, -1.0, 1.0)
    coreset_size: int = 100
    attention: str = "centered"
    hops: int = 1
    self_weight: float = 0.0
    root_weight: bool = False  # a node's own state has weights apart from its neighbours'
    residual: bool = False
    norm: str = "none"
    merge_manifolds: bool = False  # between the layers, a node holds their mean
    fusion: bool = True  # without it, λ is held at 0
    learn_curvature: bool = False
    edge_attention: bool = False
    even_coreset: bool = False  # landmarks of one length, that favour no direction
    axis_readout: bool = False  # two landmarks on each axis, and a fixed head that reads it
    orthogonal: bool = False  # the layers' weights start so, and keep the angles between nodes
    mean_aggregation: bool = False  # in place of gcn_norm
    # Its inputs
    scaling: str = "none"
    degree_features: bool = False
    sizes: str = "none"  # the logarithms of the degree and of the number of features that are not 0
    input_hops: int = 0  # nodes: ÂX, Â²X, … up to this power join the features, made with all edges
    weight_unit: float = 1.0  # an edge of this weight counts as much as a node's loop
    # The loss
    temperature: float = 1.0  # divides the logits: Fermi-Dirac's t
    consistency: float = 0.0  # nodes: the weight of a loss that needs no labels
    class_weights: bool = False  # nodes: each class counts the same, however few labels it has
    by_auc: bool = False  # two classes: ROC AUC is the score, in the place of accuracy
    radius: float = 2.0  # links: Fermi-Dirac's r
    link_embeddings: str = "plain"  # or of length 1: "unit", or "centered" on their mean first
    negatives: str = "all"  # links: pairs are drawn among all nodes, or those that are "linked"
    mask_links: float = 0.0  # links: the share that an epoch hides from the model, and asks for
    links_per_step: int = 0  # links: the most that a step's loss asks for, or 0 for all
    rerank: bool = False  # links: short paths between a pair add to its score
    # The loop
    folds: int = 0  # nodes: score by cross-validation in so many folds, then fit on all labels
    dropout: float = 0.0
    input_dropout: float | None = None  # with None, the features are dropped at the rate above
    lr: float = 0.01
    anneal: bool = False  # the rate falls to 0 along a cosine, over `epochs`
    weight_decay: float | None = 0.0  # with None, it falls with the number of examples
    epochs: int = 500
    patience: int = 100  # epochs without a better validation score, after which a run stops
    score_every: int = 1  # epochs from one validation score to the next
    break_ties: bool = False  # of two epochs with one validation score, the lower loss wins
    seed: int = 0
    batch_size: int | None = None  # over all processes; None trains on the whole graph at once
    neighbors: int = 10  # sampled for each node at each hop
    max_batches: int | None = None  # in an epoch

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or type(None) not in get_args(field.type):
                object.__setattr__(self, field.name, _checked(field.name, value))
        if self.model not in RIVALS:
            check_landmarks(self.coreset_size, self.hidden)
        if self.layers * self.hops > _MOST_HOPS_IN_ALL:
            raise ValueError(f"layers times hops must be at most {_MOST_HOPS_IN_ALL:,}")
        if self.axis_readout and self.norm != "none":
            raise ValueError("axis_readout reads the states as they are, so it takes no norm")
        if self.input_hops and self.sizes == "alone":
            raise ValueError("sizes=alone leaves no features for input_hops")
        if self.mask_links == 1:
            raise ValueError("mask_links must be below 1, or no link carries a message")
        if self.folds == 1:
            raise ValueError("folds must be 2 or more, or 0 for one split")
        for name in ("temperature", "weight_unit"):
            if not getattr(self, name):
                raise ValueError(f"{name} must be above 0")
        if self.max_batches and not self.batch_size:
            raise ValueError("max_batches needs a batch_size")

    @classmethod
    def preset(cls, model: str, graph: Mapping[str, Any] = OWN_GRAPH) -> "Settings":
        """Returns a model's defaults: the preset of a graph, with the model's own departures."""
        return cls(**{**graph, **_MODEL_PRESETS.get(model, {}), "model": model})

    @property
    def is_plain_stack(self) -> bool:
        """Whether the layers follow one another as in the paper, with nothing beside or between."""
        return self.norm == "none" and not (
            self.root_weight or self.residual or self.merge_manifolds
        )

    def changes_from(self, other: "Settings") -> dict[str, Any]:
        return {name: new for name, new in asdict(self).items() if new != getattr(other, name)}


KINDS: dict[str, Any] = {f.name: (*get_args(f.type), f.type)[0] for f in fields(Settings)}


def recipe(
    overrides: Mapping[str, Any], preset: Callable[[str], Settings] = Settings.preset
) -> list[Settings]:
    """The settings of each network that a run trains, in turn. Only a hybrid has more than one.

    An override that the model would ignore is an error.
    """
    overrides = dict(overrides)
    model = _checked("model", overrides.pop("model", "fmgnn"))
    for name in overrides:
        if name not in KINDS:
            raise TypeError(f"unknown setting {name!r}: choose from {', '.join(KINDS)}")
        if model in RIVALS and model not in _READ_BY.get(name, RIVALS):
            raise ValueError(f"{model} has no setting {name}")
    if overrides.get("axis_readout") and overrides.keys() & {"hidden", "coreset_size"}:
        raise ValueError("with axis_readout, the labels decide hidden and coreset_size")
    names = (*HYBRID_PARTS, model) if model == HYBRID else (model,)
    return [replace(preset(name), **overrides) for name in names]


def parse(text: str) -> dict[str, Any]:
    """Reads overrides from a text such as `scaling=idf,edge_attention=true`."""
    overrides, known = {}, [name for name in KINDS if name != "curvatures"]
    for item in filter(str.strip, text.split(",")):
        name, _, value = (part.strip() for part in item.partition("="))
        if name not in known:
            raise ValueError(f"unknown setting {name!r}: choose from {', '.join(known)}")
        kind = KINDS[name]
        try:
            overrides[name] = {"true": True, "false": False}[value] if kind is bool else kind(value)
        except (KeyError, ValueError):
            raise ValueError(f"{name} must be {_KIND_NAMES[kind]}, got {value!r}") from None
    return overrides


def _checked(name: str, value: Any) -> Any:
    """Checks a setting, and returns it in one of Python's own types, as JSON needs it."""
    kind, least = KINDS[name], int(name not in _MAY_BE_ZERO)
    if name == "curvatures":
        return as_curvatures(value)
    if kind is str:
        if value not in _CHOICES[name]:
            raise ValueError(f"unknown {name} {value!r}: choose one of {', '.join(_CHOICES[name])}")
        return str(value)
    if not hasattr(type(value), "__float__") or (kind is bool and value not in (True, False)):
        raise TypeError(f"{name} must be {_KIND_NAMES[kind]}, got {value!r}")
    if name in _LIMITS:
        return as_size(name, value, _LIMITS[name], least)
    if name in _FRACTIONS:
        return as_fraction(name, value)
    if kind is int and as_count(name, value, least) > _LARGEST_COUNT:
        raise ValueError(f"{name} must be at most {_LARGEST_COUNT:,}, got {value:,}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {value}")
    return kind(value)
