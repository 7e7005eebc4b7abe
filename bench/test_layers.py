"""One layer, forward and backward, beside plain PyTorch and PyG's `GCNConv`."""

from functools import partial

import pytest
import torch
from harness import graphs, models
from harness.comparison import Comparison, Contender, on_backends
from torch_geometric.nn import GCNConv

from fmgnn_fast.diagnostics import baselines
from fmgnn_fast.nn import FMGNNConv


@pytest.mark.parametrize("layer", ["first", "hidden"])
def test_conv(compare, plan, layer):
    dtype, width = variant = plan.variants[0]
    nodes = 500_000 if plan.on_gpu else 50_000
    data, about = graphs.load(graphs.Shape(nodes, 10 * nodes), plan, dtype)
    torch.manual_seed(0)
    states = data.x.new_empty(data.num_nodes, 3, width).normal_(std=width**-0.5)
    x = data.x if layer == "first" else states.clone().requires_grad_()
    conv = FMGNNConv(x.shape[-1], width, cached=True).to(plan.device, dtype)

    def both_passes(module, x, edges, incoming):
        wrt = [x] if x.requires_grad else []
        wrt += [parameter for _, parameter in sorted(module.named_parameters())]
        return lambda: (out := module(x, edges), *torch.autograd.grad(out, wrt, incoming))

    def eager():
        _, matrix = baselines.inputs(x, data.edge_index)
        return both_passes(baselines.FMGNNConv(conv), x, matrix, states)

    def gcn():
        one = x if layer == "first" else x[:, 0].detach().contiguous().requires_grad_()
        module = GCNConv(x.shape[-1], width, cached=True).to(plan.device, dtype)
        return both_passes(module, one, models.transposed_csr(data), states[:, 0].contiguous())

    contenders = [
        *on_backends(plan.backends(), partial(both_passes, conv, x, data.edge_index, states)),
        Contender("GCNConv on CSR, one geometry", "pyg", gcn, same=False),
        Contender("eager", "eager", eager),
    ]
    about = f"`FMGNNConv` from {list(x.shape)}, forward and backward, {variant}, on {about}"
    compare(
        Comparison(about, models.model_parity(plan, variant, sparse=False), contenders, [x, states])
    )
