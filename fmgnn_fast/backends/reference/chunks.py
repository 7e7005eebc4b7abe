"""Keeps the reference's memory bounded, since it is also the fallback."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fmgnn_fast._checks import is_transformed

# The most elements of a [N, K, d], [P, d] or [E, F] intermediate that exist at once.
CHUNK_ELEMENTS = 2**21


def in_chunks(
    function: Callable[[Tensor], Tensor], whole: Tensor, dim: int, slice_elements: int
) -> Tensor:
    """Applies `function` to chunks along `dim`. Backward recomputes each chunk's intermediates."""
    size = max(1, CHUNK_ELEMENTS // max(1, slice_elements))
    if whole.shape[dim] <= size:
        return function(whole)
    chunks = whole.split(size, dim)
    if is_transformed() or not torch.is_grad_enabled():  # torch.func has no checkpoints
        return torch.cat([function(chunk) for chunk in chunks], dim)
    return torch.cat(
        [checkpoint(function, c, use_reentrant=False, preserve_rng_state=False) for c in chunks],
        dim,
    )
