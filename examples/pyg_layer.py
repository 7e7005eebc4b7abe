"""Put an FMGNN layer into a PyG model. This one tells random trees from cycles."""

import torch
import torch.nn.functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, Sequential, global_mean_pool
from torch_geometric.utils import to_undirected

from fmgnn_fast.nn import FMGNNConv


def random_graph(is_tree):
    size = int(torch.randint(10, 30, ()))
    nodes = torch.arange(size)
    if is_tree:  # each node hangs from an earlier one
        edges = torch.stack([nodes, (torch.rand(size) * nodes).long()])[:, 1:]
    else:
        edges = torch.stack([nodes, nodes.roll(1)])
    degrees = edges.flatten().bincount().clamp_max(3)
    return Data(x=F.one_hot(degrees, 4).float(), edge_index=to_undirected(edges), y=int(is_tree))


torch.manual_seed(0)
graphs = [random_graph(is_tree) for is_tree in [True, False] * 64]
model = Sequential(
    "x, edge_index, batch",
    [
        # "concat" joins the states of the three manifolds, so that any layer can follow.
        (FMGNNConv(4, 16, output="concat", learn_curvature=True), "x, edge_index -> x"),
        torch.nn.ReLU(),
        (GCNConv(3 * 16, 2), "x, edge_index -> x"),
        (global_mean_pool, "x, batch -> x"),
    ],
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for _ in range(10):
    for batch in DataLoader(graphs[:96], batch_size=16, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(batch.x, batch.edge_index, batch.batch), batch.y).backward()
        optimizer.step()

test = Batch.from_data_list(graphs[96:])
guesses = model(test.x, test.edge_index, test.batch).argmax(1)
print(f"Accuracy on new graphs: {(guesses == test.y).float().mean():.3f}")
