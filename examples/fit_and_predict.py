"""Fit a model with no loop of your own, save it, and use it: first for classes, then for links."""

import tempfile

import torch
from torch_geometric.data import Data
from torch_geometric.utils import stochastic_blockmodel_graph

import fmgnn_fast

# Three communities, with noisy features. Half of the nodes have a label, and -1 marks the rest.
torch.manual_seed(0)
truth = torch.arange(3).repeat_interleave(100)
data = Data(
    x=torch.eye(3)[truth] + 0.7 * torch.randn(300, 3),
    edge_index=stochastic_blockmodel_graph([100] * 3, 0.003 + 0.08 * torch.eye(3)),
    y=truth.where(torch.rand(300) < 0.5, -1),
)

with tempfile.TemporaryDirectory() as folder:
    fmgnn_fast.fit(data, "node", epochs=30, folds=0, out=folder)
    classes, confidence = fmgnn_fast.load(folder).predict(data)

pairs, scores = fmgnn_fast.fit(data, "link", epochs=20).new_links(data, 3, torch.tensor([0]))
print(f"The likeliest new links of node 0 lead to {pairs[1].tolist()}.")
print(f"Accuracy on the unlabelled nodes: {(classes == truth)[data.y < 0].float().mean():.3f}")
