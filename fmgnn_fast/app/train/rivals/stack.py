"""The rivals that are a stack of one kind of layer, with ReLU between them."""

import itertools

import torch
from torch_geometric.nn.inits import glorot

from fmgnn_fast.app.train.randomness import Dropout
from fmgnn_fast.app.train.rivals.layers import CURVATURES, GAT, SAGE, CentroidHead, FlatConv
from fmgnn_fast.app.train.settings import HYBRID, Settings
from fmgnn_fast.nn import HGCNConv


class Stack(torch.nn.Module):
    """A stack of one kind of layer. The last gives the classes, except that HGNN adds a head."""

    def __init__(self, settings: Settings, width: int, classes: int | None, drop: Dropout) -> None:
        super().__init__()
        name, widths = settings.model, [width] + [settings.hidden] * settings.layers
        if name == HYBRID:
            name = "gcn" if classes else "mlp"
        if classes and name != "hgnn":
            widths[-1] = classes
        pairs = itertools.pairwise(widths)
        self.convs = torch.nn.ModuleList(_layer(name, *pair, settings, drop) for pair in pairs)
        self.head = CentroidHead(settings, classes) if classes and name == "hgnn" else None


def _layer(
    name: str, inputs: int, outputs: int, settings: Settings, drop: Dropout
) -> FlatConv | HGCNConv:
    if name in ("hnn", "hgcn", "sgcn"):
        # Chami et al. 2019, aggregating at the origin. With no hop it is Ganea et al. 2018.
        k, learn = CURVATURES[name], settings.learn_curvature
        curved = HGCNConv(inputs, outputs, curvature=k, learn_curvature=learn)
        curved.hops = int(name != "hnn")
        return curved
    conv: FlatConv
    if name in ("sage", "gat"):
        conv = SAGE(inputs, outputs) if name == "sage" else GAT(inputs, outputs, drop)
    else:
        # HGNN (Liu et al. 2019) is `exp(Â W log x)`, and between its layers `log` undoes `exp`.
        hops = {"mlp": 0, "sgc": settings.hops}.get(name, 1)
        conv = FlatConv(inputs, outputs, hops, bias=name in ("mlp", "gcn"))
    # The scores in docs/results.md come from a random stream in which PyG's constructors had made
    # these further draws.
    for _ in range({"gcn": 2, "hgnn": 2, "gat": 1}.get(name, 0)):
        glorot(conv.lin.weight)
    torch.empty({"sage": 6, "sgc": 4}.get(name, 0)).uniform_()
    return conv
