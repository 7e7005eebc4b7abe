"""Full-batch training with early stopping."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from fmgnn_fast.training.settings import Settings
from fmgnn_fast.training.tasks import TASKS


class Epoch(NamedTuple):
    number: int  # from 1
    loss: float
    val: float


class Run(NamedTuple):
    """The model as it was after its best epoch on validation, and its scores there."""

    model: torch.nn.Module
    best: Epoch
    test: float
    history: list[Epoch]


def make_step(
    model: torch.nn.Module,
    inputs: Sequence[Any],
    loss_of: Callable[[Tensor], Tensor],
    settings: Settings,
) -> Callable[[], Tensor]:
    """A function that runs forward, backward and Adam once, and returns the loss."""
    optimizer = torch.optim.Adam(
        model.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True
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
) -> Run:
    """Train on the device of `data`. The test split is scored once, after the choice of epoch."""
    torch.manual_seed(seed)
    task = TASKS[task_name](data)
    model = settings.model(data.x.shape[1], task.out_channels).to(data.x.device, data.x.dtype)
    inputs = data.x, task.edge_index
    step = make_step(model, inputs, task.loss, settings)

    @torch.no_grad()
    def predict() -> Tensor:
        out = model.eval()(*inputs)
        if not out.isfinite().all():
            raise FloatingPointError("training diverged: try a lower learning rate")
        return out

    history: list[Epoch] = []
    best, best_state = Epoch(0, 0.0, -1.0), {}
    for number in range(1, settings.epochs + 1):
        model.train()
        epoch = Epoch(number, float(step()), task.score(predict(), "val"))
        history.append(epoch)
        on_epoch(epoch)
        if epoch.val > best.val:
            best, best_state = epoch, copy.deepcopy(model.state_dict())
        elif number - best.number >= settings.patience:
            break
    model.load_state_dict(best_state)
    return Run(model, best, task.score(predict(), "test"), history)
