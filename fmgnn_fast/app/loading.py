"""`load`, for either kind of model folder. An embedding's does not wait for PyG."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch

from fmgnn_fast.app.files.folder import EMBEDDING, Slot

if TYPE_CHECKING:
    from fmgnn_fast.app.embed.result import Embedding
    from fmgnn_fast.app.train.model import Model


def load(folder: str | os.PathLike[str], device: str | torch.device = "auto") -> Model | Embedding:
    """The `Model` that `fit` or `train` saved in a folder, or the `Embedding` that `embed` did."""
    if Slot(folder, "model").kind() == EMBEDDING:
        from fmgnn_fast.app.embed import result

        return result.load(folder, device)
    from fmgnn_fast.app.train import model

    return model.load(folder, device)
