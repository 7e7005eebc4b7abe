"""torch's attention, with every derivative, and in float64 on a GPU in bounded memory.

Its fused kernels have only first derivatives in reverse mode, and on a GPU no float64.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fmgnn_fast import _checks
from fmgnn_fast._torch_internals import unfused_attention
from fmgnn_fast.ops._derivatives import with_all_derivatives
from fmgnn_fast.ops._precision import outside_autocast

_MOST_SCORES = 2**26  # the scores that an unfused call holds at once


def flat_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    """What `scaled_dot_product_attention` gives. All its options are given by keyword."""
    tensors, attend = (query, key, value, mask), _by_torch(options)
    if not _checks.is_transformed():
        if not query.is_cpu and query.dtype == torch.float64:
            return _in_strips(*tensors, **options)
        if options["dropout_p"]:  # no second pass would draw the same, and the CPU does not fuse it
            return attend(*tensors)
    unfused = partial(outside_autocast, partial(_unfused, **options))
    return with_all_derivatives(attend, unfused, *tensors)


def _by_torch(options: dict[str, Any]) -> Callable[..., Tensor]:
    return partial(F.scaled_dot_product_attention, **options)


def _unfused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(()).where(mask, -math.inf)
    return unfused_attention(query, key, value, mask, **options)[0]


def _in_strips(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    """Attends with a strip of queries at a time. Backward forms each strip's scores again."""
    attend = _by_torch(options)
    # A strip would fix the length of a recorded program's sequences.
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return attend(query, key, value, mask)
    length = query.shape[-2]
    height = max(1, _MOST_SCORES // max(1, math.prod(query.shape[:-2]) * key.shape[-2]))
    if length <= height:
        return attend(query, key, value, mask)

    def of_strip(first: int, strip: Tensor) -> Tensor:
        end = first + strip.shape[-2]
        if options["is_causal"]:
            seen = key[..., :end, :], value[..., :end, :]
            allowed = strip.new_ones(strip.shape[-2], seen[0].shape[-2], dtype=torch.bool)
            return attend(strip, *seen, allowed.tril(first), is_causal=False)
        if mask is None or mask.dim() < 2 or mask.shape[-2] == 1:
            return attend(strip, key, value, mask)
        return attend(strip, key, value, mask[..., first:end, :])

    if mask is not None and options["is_causal"]:
        raise ValueError("attn_mask must be None with is_causal=True")
    again = partial(checkpoint, use_reentrant=False, preserve_rng_state=options["dropout_p"] > 0)
    strips = enumerate(query.split(height, -2))
    return torch.cat([again(of_strip, index * height, strip) for index, strip in strips], -2)
