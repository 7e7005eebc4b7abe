"""The training step that the demo, the profile and the benchmarks time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from fmgnn_fast.app.train.adam import adam
from fmgnn_fast.app.train.network import build_fmgnn
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.diagnostics import baselines
from fmgnn_fast.nn import FMGNN

_FEATURES, _CLASSES = 128, 16


def read_for_timing(path: Path, *how: Any) -> Data:
    """The undirected graph in a file of edges, with random features and labels.

    `how` is the layout and the dialect, as `read_graph` takes them.
    """
    from fmgnn_fast.app.data.reading import read_graph  # loads DuckDB

    graph = read_graph(path, None, *how)
    nodes, random = graph.num_nodes, torch.Generator().manual_seed(0)
    x = torch.randn(nodes, _FEATURES, generator=random)
    y = torch.randint(_CLASSES, (nodes,), generator=random)
    return Data(x, graph.edges().ends.flip(0), y=y, num_nodes=nodes)


def seeded_model(data: Data, settings: Settings) -> FMGNN:
    torch.manual_seed(0)
    model = build_fmgnn(settings, data.x.shape[1], int(data.y.max()) + 1, cached=True)
    return model.to(data.x.device, data.x.dtype)


def classification_step(
    model: torch.nn.Module,
    inputs: tuple[object, ...],
    labels: Tensor,
    settings: Settings,
    autocast: bool = False,
) -> Callable[[], Tensor]:
    """A function that runs forward, backward and Adam once, and returns the loss.

    With `autocast`, the forward pass runs under autocast to bfloat16.
    """
    optimizer = adam(model, settings.lr, settings.weight_decay or 0)
    forward: Callable[..., Tensor] = model
    if autocast:
        forward = torch.autocast(labels.device.type, torch.bfloat16)(model.__call__)

    def step() -> Tensor:
        loss = F.cross_entropy(forward(*inputs).float(), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def fused_step(data: Data, settings: Settings, autocast: bool = False) -> Callable[[], Tensor]:
    model = seeded_model(data, settings)
    return classification_step(model, (data.x, data.edge_index), data.y, settings, autocast)


def plain_step(data: Data, settings: Settings, compiler: str | None = None) -> Callable[[], Tensor]:
    """The same step from the same weights, in plain PyTorch, or under a back end of compile."""
    model = baselines.FMGNN(seeded_model(data, settings))
    if compiler:
        model.compile(fullgraph=True, dynamic=False, backend=compiler)
    return classification_step(model, baselines.inputs(data.x, data.edge_index), data.y, settings)
