"""When the weight of a linear module may go straight to a kernel."""

import torch
from torch.nn.modules import module as every_module
from torch_geometric.nn import Linear


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Whether a call would do no more than `F.linear`, so that the call may be skipped.

    `prune` and `spectral_norm` work through hooks. A parametrization or an adapter changes the
    module's class, and some tools replace its `forward`.
    """
    return (type(module) is Linear or type(module) is torch.nn.Linear) and not (
        "forward" in module.__dict__
        or module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    )
