"""How a module holds its curvatures: as Python floats if they are fixed, or as a parameter."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast._shards import placed_like

Floats = float | tuple[float, ...]

_METADATA_KEY = "fixed_curvatures"


class Curved(torch.nn.Module):
    """A module with curvatures `k`. It notices a state dict that was saved with other fixed ones.

    They travel in the state dict's `_metadata`, as torch's version numbers do. So the keys stay
    those of the tensors, and a state dict without that metadata loads unchecked.
    """

    k: Any  # Floats, or a Tensor if they are trained

    def _hold_curvature(self, given: object, values: Floats, learn: bool) -> None:
        """Sets `k`. A given `Parameter` is kept itself, so that layers can share one."""
        if isinstance(given, torch.nn.Parameter):
            self.k = given
            return
        parts = given if isinstance(given, Sequence) else [given]
        if any(isinstance(part, Tensor) and part.requires_grad for part in parts):
            raise TypeError(
                "to train curvature, pass learn_curvature=True or one Parameter: "
                "a gradient would not reach this tensor"
            )
        self.k = torch.nn.Parameter(torch.tensor(values)) if learn else values

    @torch.no_grad()
    def _reset_curvature(self, values: Floats) -> None:
        if isinstance(self.k, Tensor):
            start = torch.tensor(values, dtype=self.k.dtype, device=self.k.device)
            self.k.copy_(placed_like(start.expand(self.k.shape), self.k))

    def _fixed_curvatures(self) -> tuple[float, ...] | None:
        k = vars(self).get("k")  # a parametrized `k` is a property, which must not run here
        if k is None or isinstance(k, Tensor):
            return None
        return tuple(map(float, k if isinstance(k, Sequence) else [k]))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        fixed = self._fixed_curvatures()
        if fixed is not None and hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]][_METADATA_KEY] = fixed

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        saved, own = local_metadata.get(_METADATA_KEY), self._fixed_curvatures()
        if saved is None or own is None or _agree(saved, own):
            return
        # An unexpected key is an error only under strict=True, which this method is not told.
        unexpected_keys.append(f"{prefix}k (fixed curvatures {saved}, where this module has {own})")
        warnings.warn(
            "the state dict was saved with other fixed curvatures than this model has, so its "
            "weights give other results here. Build the model with the saved curvatures or, to "
            "start from these weights on purpose, load them with strict=False",
            stacklevel=1,
        )


def _agree(saved: Sequence[float], own: Sequence[float]) -> bool:
    """Whether the curvatures are equal up to float32's rounding, as a tensor may have made it."""
    return len(saved) == len(own) and all(
        math.isclose(a, b, rel_tol=2**-23) for a, b in zip(saved, own, strict=True)
    )
