"""Full-batch training with early stopping."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from fmgnn_fast.data import features
from fmgnn_fast.training import models
from fmgnn_fast.training.settings import Settings
from fmgnn_fast.training.tasks import TASKS

# Weight decay would pull curvatures and λ to 0, and so leave flat spaces that do not interact.
_GEOMETRY = ("k", "lam")


class Epoch(NamedTuple):
    number: int  # from 1
    loss: float
    val: float


class Run(NamedTuple):
    """The model as it was after its best epoch on validation, and its scores there."""

    model: torch.nn.Module
    best: Epoch
    test: float
    history: list[Epoch]  # the epochs that were scored
    metric: str
    inputs: tuple[Tensor, Tensor]  # the features and the edges, as the model takes them


def make_step(
    model: torch.nn.Module,
    inputs: Sequence[Any],
    loss_of: Callable[[Tensor], Tensor],
    settings: Settings,
) -> Callable[[], Tensor]:
    """A function that runs forward, backward and Adam once, and returns the loss."""
    groups: dict[float, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        decay = 0.0 if name.rpartition(".")[2] in _GEOMETRY else settings.weight_decay
        groups.setdefault(decay, []).append(parameter)
    optimizer = torch.optim.Adam(
        [{"params": group, "weight_decay": decay} for decay, group in groups.items()],
        settings.lr,
        fused=True,
    )

    def step() -> Tensor:
        loss = loss_of(model(*inputs))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def fit(
    data: Data,
    task_name: str,
    settings: Settings,
    seed: int = 0,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
    *,
    model_name: str = "fmgnn",
    split_seed: int | None = None,
) -> Run:
    """Train on the device of `data`. The test split is scored once, after the choice of epoch.

    The split depends on `split_seed` alone, which is `seed` unless given.
    """
    torch.manual_seed(seed if split_seed is None else split_seed)
    task = TASKS[task_name](data, settings, models.CURVATURES.get(model_name))
    scaled = features.scaled(data.x, settings.scaling)

    def inputs_on(edges: Tensor) -> list[Tensor]:
        return [features.with_degrees(scaled, edges) if settings.degree_features else scaled, edges]

    x, _ = inputs = inputs_on(task.edge_index)
    torch.manual_seed(seed)
    model = models.build(model_name, settings, x.shape[1], task.out_channels).to(x.device, x.dtype)
    step = make_step(model, inputs, task.loss, settings)

    @torch.no_grad()
    def predict() -> Tensor:
        out = model.eval()(x, task.edge_index)
        model.train()
        if not out.isfinite().all():
            raise FloatingPointError("training diverged: try a lower learning rate")
        return out

    history: list[Epoch] = []
    best, best_state = Epoch(0, 0.0, -1.0), {}
    for number in range(1, settings.epochs + 1):
        if not settings.fixed_graph:  # degrees too: they would give the masked links away
            inputs[:] = inputs_on(task.draw_edges())
        loss = step()
        if number % settings.score_every and number < settings.epochs:
            continue
        epoch = Epoch(number, float(loss), task.score(predict(), "val"))
        history.append(epoch)
        on_epoch(epoch)
        if epoch.val > best.val:
            best, best_state = epoch, copy.deepcopy(model.state_dict())
        elif number - best.number >= settings.patience:
            break
    model.load_state_dict(best_state)
    test = task.score(predict(), "test")
    return Run(model.eval(), best, test, history, task.metric, (x, task.edge_index))
