"""When a module's work may be fused with that of others, since nothing watches its calls."""

import torch
from torch_geometric.nn import Linear

from fmgnn_fast._torch_internals import has_hooks


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Whether a call would do no more than `F.linear`, so that the call may be skipped."""
    return is_plain(module, Linear, torch.nn.Linear)


def is_plain(module: torch.nn.Module, *classes: type) -> bool:
    """Whether a call would run the `forward` of one of these very classes, and nothing else.

    `prune` and `spectral_norm` work through hooks. A parametrization or an adapter changes the
    module's class, and some tools replace its `forward`.
    """
    return type(module) in classes and not ("forward" in module.__dict__ or has_hooks(module))
