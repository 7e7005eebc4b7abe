"""torch's attention with every derivative. Its fused kernels have only a first backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast._torch_internals import unfused_attention
from fmgnn_fast.ops._derivatives import with_all_derivatives
from fmgnn_fast.ops._precision import outside_autocast


def flat_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    """What `scaled_dot_product_attention` gives, for an additive mask and options by keyword."""
    attend: Callable[..., Tensor] = partial(F.scaled_dot_product_attention, **options)
    # No second pass would draw the same pairs, and the CPU does not fuse dropout.
    if options["dropout_p"] and not _checks.is_transformed():
        return attend(query, key, value, mask)

    def unfused(*tensors: Tensor | None) -> Tensor:
        return unfused_attention(*tensors, **options)[0]

    return with_all_derivatives(attend, partial(outside_autocast, unfused), query, key, value, mask)
