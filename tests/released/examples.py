"""Programs written against a release, whose saved files later ones have to open."""

import torch
from torch_geometric.data import Data

import fmgnn_fast
from fmgnn_fast import nn

NODES = 60
_SMALL = {"hidden": 4, "coreset_size": 5, "epochs": 6}
# Dropout's random stream, and which parameters decay, may change from one release to the next.
_REPEATABLE = {"dropout": 0.0, "weight_decay": 0.0}

_PLAIN = _SMALL | _REPEATABLE

# The task, the kind of `graph_data`, and the settings. The first release has the first three.
FITS = {
    "defaults": ("node", "numbers", _SMALL),
    "classes": ("node", "numbers", _PLAIN | {"hops": 2}),
    "links": ("link", "no features", _PLAIN | {"batch_size": 64, "neighbors": 3}),
    "seeds": ("node", "far from 0", _PLAIN | {"seeds": 2, "folds": 2}),
    "words": ("node", "words", _PLAIN | {"folds": 0}),
    "hybrid": ("node", "numbers", _REPEATABLE | {"model": "hybrid-gcn", "hidden": 4, "epochs": 6}),
    "reranked": ("link", "many links", _PLAIN),
}
# A run is stopped after four steps of its first loop, or of the one after so many of six steps.
FINISHED_LOOPS = {"seeds": 4, "hybrid": 5}
EMBEDDINGS = {
    "hierarchy": {"space": "H2", "epochs": 8},
    "distances": {"space": "H2,S2", "epochs": 2},
}
OPTIMIZERS = {
    "adam": ("RiemannianAdam", {"curvature": -1.0, "amsgrad": True}),
    "flat adam": ("RiemannianAdam", {}),
    "sgd": ("RiemannianSGD", {"curvature": 0.5, "momentum": 0.9}),
}
TRAIN_ON_FILES = (
    "train --edges edges.csv --nodes nodes.csv --label topic --weight count --directed "
    "--hidden 4 --coreset-size 5 --epochs 6 --dropout 0 --weight-decay 0 --device cpu"
)


def graph_data(kind):
    """Made by exact arithmetic, since a checkpoint holds a digest of its data."""
    node = torch.arange(NODES)
    shifts = (3, 6, 9, 13, 1, 2, 4, 5)[: 8 if kind == "many links" else 4]
    edge_index = torch.cat([torch.stack([node, (node + s) % NODES]) for s in shifts], 1)
    x = torch.stack([node % 3 + node % 7 / 8, node % 5 / 4, node % 2], 1)
    if kind == "words":
        x = (node[:, None] * torch.arange(1, 65) % 21 == 3).float().to_sparse_csr()
    elif kind == "far from 0":
        x = x.double() + torch.tensor([0, 2.0**30, 0])
    x = None if kind == "no features" else x
    return Data(x=x, edge_index=edge_index, y=node % 3, num_nodes=NODES)


def tree():
    """Pairs of a child and its parent."""
    return [(f"n{child}", f"n{(child - 1) // 3}") for child in range(1, 22)]


def optimizer_example(name, points):
    kind, settings = OPTIMIZERS[name]
    return getattr(fmgnn_fast.optim, kind)([torch.nn.Parameter(points.clone())], 0.01, **settings)


def after_a_step(optimizer):
    (points,) = optimizer.param_groups[0]["params"]
    points.grad = (points.detach() - 0.3).roll(1, 1)
    optimizer.step()
    return points.detach().clone()


def answers(model, data):
    by_task = model.predict(data) if model.task == "node" else [model.score(data, data.edge_index)]
    return [model.embed(data), *by_task]


def layer_examples():
    """Each layer, untrained, and its inputs."""
    x, edges = torch.randn(9, 5), torch.randint(9, (2, 20))
    points, pairs = 0.2 * torch.randn(9, 3, 4), torch.randint(9, (2, 7))
    options = {"learn_curvature": True, "hops": 2, "self_weight": 0.2, "edge_attention": True}
    layers = {
        "model": (nn.FMGNN(5, 4, 2, 3, coreset_size=6, dropout=0.5), (x, edges)),
        "model with options": (
            nn.FMGNN(5, 4, 2, curvatures=(-0.5, 2), coreset_size=6, cached=True, **options),
            (x, edges, torch.rand(20)),
        ),
        "conv": (nn.FMGNNConv(-1, 4, output="mean"), (x.relu().to_sparse_csr(), edges)),
        "hgcn": (
            nn.HGCNConv(5, 4, curvature=-2.0),
            (x, fmgnn_fast.Graph.from_edge_index(edges, 9)),
        ),
        "fusion": (nn.ManifoldFusion((0, -1, 1)), (points,)),
        "readout": (nn.CoresetReadout(4, 6, attention="paper"), (points,)),
        "decoder": (nn.FermiDiracDecoder(1.5, 0.5), (x, pairs)),
        # The first release lacks the rest.
        "hgcn with options": (
            nn.HGCNConv(5, 4, attention=True, local_aggregation=True, learn_curvature=True),
            (x, edges),
        ),
        "mlr": (nn.HyperbolicMLR(4, 3, form="ganea", learn_curvature=True), (points,)),
        "poincare linear": (nn.PoincareLinear(4, 3, curvature=-0.5), (points,)),
        "lorentz linear": (nn.LorentzLinear(5, 3, learn_curvature=True), (x,)),
        "lorentz batch norm": (nn.LorentzBatchNorm(5, curvature=-0.5), (x,)),
    }
    return {name: (layer.eval(), inputs) for name, (layer, inputs) in layers.items()}
