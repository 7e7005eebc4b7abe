"""A GCN's link prediction on a file of edges, to set beside FMGNN's. See docs/files.md.

python bench/gcn_links.py FILE [--epochs N]

The GCN (Kipf and Welling 2017) takes the place of the layers and the readout, and of nothing else:
the split, the learned inputs, the decoder, the settings and the loop are those of `train --edges`.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F

from fmgnn_fast import ops
from fmgnn_fast.io.reading import read_graph
from fmgnn_fast.pipeline.fitting import prepare
from fmgnn_fast.pipeline.learner import Learner
from fmgnn_fast.pipeline.loop import Loop
from fmgnn_fast.pipeline.network import Network
from fmgnn_fast.pipeline.settings import Settings


class GCN(Network):
    device = torch.device("cpu")

    def __init__(self, settings: Settings, nodes: int) -> None:
        super().__init__(settings, None, nodes, None)
        widths = [settings.hidden] * settings.layers + [settings.coreset_size]
        self.gnn = torch.nn.ModuleList(map(torch.nn.Linear, widths, widths[1:]))

    def forward(self, nodes, blocks):
        x = self.embedding(nodes)
        for depth, (layer, graph) in enumerate(zip(self.gnn, blocks, strict=True)):
            x = F.dropout(x.relu() if depth else x, self.settings.dropout, self.training)
            x = layer(ops.aggregate(x, graph))
        return x


def gcn_scores(data, **settings):
    chosen = Settings(**settings)
    task = prepare(data, "link", chosen, GCN.device).task
    learner = Learner(GCN(chosen, data.num_nodes), task)
    loop = Loop(learner)
    for _ in loop.run():
        pass
    return loop.progress.best_epoch, loop.progress.best_val, learner.exact_score(task.test).value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--epochs", type=int, default=Settings.epochs)
    options = parser.parse_args()
    graph = read_graph(options.file)
    print(f"{options.file}: {graph.describe()}")
    epoch, val, test = gcn_scores(graph, epochs=options.epochs)
    print(f"GCN: test auc {test:.4f}, validation {val:.4f}, epoch {epoch}")
