"""Adam for a network's weights and for a table of embeddings. Neither waits for a GPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Weight decay would pull curvatures and λ to 0, and so leave flat spaces that do not interact.
_NEVER_DECAYED = ("k", "lam")


def adam(module: torch.nn.Module, lr: float, weight_decay: float) -> torch.optim.Adam:
    groups: dict[float, list[Tensor]] = {}
    for name, parameter in module.named_parameters():
        decay = 0.0 if name.rpartition(".")[2] in _NEVER_DECAYED else weight_decay
        groups.setdefault(decay, []).append(parameter)
    listed = [{"params": group, "weight_decay": decay} for decay, group in groups.items()]
    optimizer = torch.optim.Adam(listed, lr, fused=True)
    if next(module.parameters()).is_cuda:
        optimizer.register_step_pre_hook(_allow_capture)
    return optimizer


def _allow_capture(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Sets `capturable` only during a capture. It changes no step, and torch warns otherwise."""
    for group in optimizer.param_groups:
        group["capturable"] = torch.cuda.is_current_stream_capturing()


class RowAdam(torch.optim.Optimizer):
    """`torch.optim.SparseAdam` for a table from which each step looks up distinct rows.

    Torch's merges repeated rows first, and on a GPU it waits for their number. There, this one
    merges them only if the table `is_divided`, since several processes may look up one row.
    """

    def __init__(self, table: Tensor, lr: float, is_divided: bool = False) -> None:
        self._is_divided = is_divided
        super().__init__([table], {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        (group,) = self.param_groups
        (table,), (beta1, beta2) = group["params"], group["betas"]
        if table.is_cpu or self._is_divided:
            table.grad = table.grad.coalesce()  # which frees the rows that are not merged
        (rows,), values = table.grad._indices(), table.grad._values()
        if not (state := self.state[table]):
            state.update(
                step=0, exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table)
            )
        state["step"] += 1
        mean = state["exp_avg"].index_select(0, rows).lerp_(values, 1 - beta1)
        square = state["exp_avg_sq"].index_select(0, rows).lerp_(values.square(), 1 - beta2)
        state["exp_avg"].index_copy_(0, rows, mean)
        state["exp_avg_sq"].index_copy_(0, rows, square)
        size = group["lr"] * math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
        table.index_add_(0, rows, mean.div_(square.sqrt_().add_(group["eps"])), alpha=-size)
