"""The training step that the demo, the profile and the benchmarks time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from fmgnn_fast.diagnostics import baselines
from fmgnn_fast.nn import FMGNN
from fmgnn_fast.training.loop import make_step
from fmgnn_fast.training.settings import Settings


def seeded_model(data: Data, settings: Settings) -> FMGNN:
    torch.manual_seed(0)
    return settings.model(data.x.shape[1], int(data.y.max()) + 1).to(data.x.device, data.x.dtype)


def classification_step(
    model: torch.nn.Module, inputs: tuple[object, ...], labels: Tensor, settings: Settings
) -> Callable[[], Tensor]:
    return make_step(model, inputs, lambda out: F.cross_entropy(out.float(), labels), settings)


def fused_step(data: Data, settings: Settings) -> Callable[[], Tensor]:
    model = seeded_model(data, settings)
    return classification_step(model, (data.x, data.edge_index), data.y, settings)


def plain_step(data: Data, settings: Settings, compiler: str | None = None) -> Callable[[], Tensor]:
    """The same step from the same weights, in plain PyTorch, or under a back end of compile."""
    model = baselines.FMGNN(seeded_model(data, settings))
    if compiler:
        model.compile(fullgraph=True, dynamic=False, backend=compiler)
    return classification_step(model, baselines.inputs(data.x, data.edge_index), data.y, settings)
