"""FMGNN and its rivals by name. Each maps `(x, edge_index)` to logits or to embeddings."""

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric import nn as pyg

from fmgnn_fast.training.models import curved, flat, fused
from fmgnn_fast.training.models.stack import Stack
from fmgnn_fast.training.settings import Settings

HYBRID = "hybrid-gcn"
HYBRID_PARTS = ("gcn", "hgcn", "sgcn")

_LAYERS: dict[str, Callable[[int, int, Settings], Module]] = {
    "mlp": flat.mlp,
    "hnn": curved.HNN,
    "gcn": flat.gcn,
    "gat": flat.gat,
    "sage": flat.SAGE,
    "sgc": flat.SGC,
    "hgcn": curved.hgcn,
    "hgnn": curved.hgnn,
    "sgcn": curved.sgcn,
    HYBRID: flat.gcn,  # only what follows its parts: see training/hybrid.py
}
BASELINES = tuple(_LAYERS)
PLAIN = "fmgnn-plain"  # FMGNN as the paper has it
NAMES = ("fmgnn", PLAIN, *BASELINES)

# Of the space in which a model embeds, if that is not flat.
CURVATURES = dict.fromkeys(("hnn", "hgcn", "hgnn"), curved.BALL) | {"sgcn": curved.SPHERE}

# The settings that only some baselines have. FMGNN has them all.
_READ_BY: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("curvatures", "attention", "self_weight", "fusion", "edge_attention"), ()),
    "even_coreset": (),
    "mean_aggregation": ("gcn", "sgc", "hgcn", "hgnn", "sgcn", HYBRID),
    "hops": ("sgc",),
    "coreset_size": ("hgnn",),
    "learn_curvature": ("hnn", "hgcn", "sgcn", HYBRID),
}


def check_overrides(name: str, settings: Iterable[str]) -> None:
    """A setting that the model would ignore is an error."""
    _check_name(name)
    for setting in settings if name in BASELINES else ():
        if name not in _READ_BY.get(setting, BASELINES):
            raise ValueError(f"{name} has no setting {setting}")


def _check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"unknown model {name!r}: choose one of {', '.join(NAMES)}")


def build(name: str, settings: Settings, in_channels: int, out_channels: int | None) -> Module:
    """Without `out_channels` there is no head, and the result is the embedding."""
    _check_name(name)
    if name in BASELINES:
        model: Module = _baseline(name, settings, in_channels, out_channels)
    else:
        model = fused.fmgnn(in_channels, out_channels, settings)
    for module in model.modules() if settings.orthogonal else ():
        if isinstance(module, pyg.Linear):
            torch.nn.init.orthogonal_(module.weight)
    return model


def _baseline(name: str, settings: Settings, in_channels: int, out_channels: int | None) -> Stack:
    layer = flat.mlp if name == HYBRID and out_channels is None else _LAYERS[name]
    widths = [in_channels] + [settings.hidden] * settings.layers
    # As in their papers, the last layer itself gives the classes. HGNN alone adds a head.
    if out_channels is not None and name != "hgnn":
        widths[-1] = out_channels
    layers = [layer(*pair, settings) for pair in itertools.pairwise(widths)]
    if out_channels is not None and name == "hgnn":
        layers.append(curved.CentroidHead(settings, out_channels))
    head = layers.pop() if out_channels is not None and len(layers) > 1 else None
    return Stack(layers, head, settings.dropout)


@torch.no_grad()
def embed(model: Module, x: Tensor, edge_index: Tensor) -> Tensor:
    """What the model's head is given, or else its output."""
    head, model.head = model.head, None  # type: ignore[assignment]
    try:
        return model(x, edge_index)
    finally:
        model.head = head
