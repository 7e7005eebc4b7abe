"""Train FMGNN on sampled neighbourhoods, in a loop of your own."""

import torch
import torch.nn.functional as F
from torch_geometric.datasets import KarateClub

from fmgnn_fast import Graph, NeighborLoader
from fmgnn_fast.nn import FMGNN

torch.manual_seed(0)
data = KarateClub()[0]
model = FMGNN(data.num_features, 16, num_layers=2, out_channels=4, coreset_size=16)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
loader = NeighborLoader(data, neighbors=5, depth=2, batch_size=12, shuffle=True)

for _ in range(30):
    for batch in loader:
        # A batch has its loops and normalised weights already, and a `Graph` is used as it is.
        graph = Graph.from_edge_index(batch.edge_index, batch.num_nodes, batch.edge_weight)
        seeds = slice(batch.batch_size)
        optimizer.zero_grad()
        F.cross_entropy(model(batch.x, graph)[seeds], batch.y[seeds]).backward()
        optimizer.step()

is_right = model(data.x, data.edge_index).argmax(1) == data.y
print(f"Training labels that are right on the whole graph: {is_right.float().mean():.3f}")
