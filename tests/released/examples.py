"""Programs written against the first release, whose saved files later ones have to open."""

import torch
from torch_geometric.data import Data

import fmgnn_fast
from fmgnn_fast import nn

NODES = 60
_SMALL = {"hidden": 4, "coreset_size": 5, "epochs": 6}
# Dropout's random stream, and which parameters decay, may change from one release to the next.
_REPEATABLE = {"dropout": 0.0, "weight_decay": 0.0}

# The task, whether the nodes have features, and the settings.
FITS = {
    "defaults": ("node", True, _SMALL),
    "classes": ("node", True, _SMALL | _REPEATABLE | {"hops": 2}),
    "links": ("link", False, _SMALL | _REPEATABLE | {"batch_size": 64, "neighbors": 3}),
}
TRAIN_ON_FILES = (
    "train --edges edges.csv --nodes nodes.csv --label topic --weight count --directed "
    "--hidden 4 --coreset-size 5 --epochs 6 --dropout 0 --weight-decay 0 --device cpu"
)


def graph_data(features):
    """Made by exact arithmetic, since a checkpoint holds a digest of its data."""
    node = torch.arange(NODES)
    edge_index = torch.cat([torch.stack([node, (node + s) % NODES]) for s in (3, 6, 9, 13)], 1)
    x = torch.stack([node % 3 + node % 7 / 8, node % 5 / 4, node % 2], 1) if features else None
    return Data(x=x, edge_index=edge_index, y=node % 3, num_nodes=NODES)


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
    }
    return {name: (layer.eval(), inputs) for name, (layer, inputs) in layers.items()}
