"""The first weights of the linear form, which a quasi-Newton method finds sooner than Adam."""

from typing import cast

import torch

from fmgnn_fast.app.data.features import usual_scaling
from fmgnn_fast.app.train import baselines
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.probes import Mix
from fmgnn_fast.app.train.tasks import NodeTask
from fmgnn_fast.nn import FMGNN, FMGNNConv


def solve(network: Network, task: NodeTask) -> None:
    """Gives a network with `axis_readout` its regression's weights, if it amounts to one."""
    settings, data = network.settings, task.data
    if data.x is None or data.start or settings.weight_decay is None:
        return
    has_usual_inputs = settings.scaling == usual_scaling(data) and settings.sizes == "none"
    has_usual_sums = network.norm == "symmetric" and settings.is_plain_stack and settings.hops <= 2
    if settings.layers > 1 or settings.degree_features or not (has_usual_inputs and has_usual_sums):
        return
    shares, train = Mix(settings.hops, settings.self_weight).shares, task.train
    decay = settings.weight_decay * settings.temperature**2
    found = baselines.regression_on_mix(
        data, shares, task.target, train.rows, train.answers.cpu(), decay
    )
    if found is not None:
        slopes, offsets = (settings.temperature * torch.from_numpy(each) for each in found)
        gnn = cast(FMGNN, network.gnn)
        assert gnn.head is not None
        cast(FMGNNConv, gnn.convs[0]).lin.weight.detach().copy_(slopes.T)
        gnn.head.bias.detach().copy_(offsets)
