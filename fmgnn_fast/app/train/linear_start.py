"""The first weights of the linear form: found by a quasi-Newton method, and kept from noise."""

from copy import deepcopy
from typing import Self, cast

import torch

from fmgnn_fast.app.data.features import usual_scaling
from fmgnn_fast.app.train import baselines
from fmgnn_fast.app.train.best_epoch import clearly_leads
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.probes import Mix
from fmgnn_fast.app.train.tasks import NodeTask
from fmgnn_fast.nn import FMGNN, FMGNNConv


def solve(network: Network, task: NodeTask) -> None:
    """Gives a network with `axis_readout` its regression's weights, if it amounts to one."""
    settings, data = network.settings, task.data
    if data.x is None or data.start or settings.weight_decay is None or settings.input_hops:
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


class LinearStart:
    """The first weights of a linear form that trains on sampled neighbours.

    Noise in a regression's inputs shrinks its slopes, so such steps can spoil the solution. They
    can also improve it, since it may have learned from only some of the labels.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner, self._weights = learner, deepcopy(learner.network.state_dict())

    @classmethod
    def at_risk(cls, learner: Learner) -> Self | None:
        """Returns the start of a learner that has taken no step, if it is of this kind."""
        is_linear = learner.network.settings.axis_readout and not learner.task.data.start
        return cls(learner) if is_linear and not learner.validates_exactly else None

    def restore_unless_beaten(self, has_validation: bool) -> bool:
        """Goes back to the first weights, unless the steps clearly gained. Says whether it did."""
        learner, network = self._learner, self._learner.network
        task = cast(NodeTask, learner.task)
        examples = task.val if has_validation else task.train
        trained, merit = deepcopy(network.state_dict()), learner.exact_merit(examples)
        network.load_state_dict(self._weights)
        if is_beaten := clearly_leads(merit, learner.exact_merit(examples), examples.size):
            network.load_state_dict(trained)
        return not is_beaten
