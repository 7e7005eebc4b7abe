"""The paper's Hybrid-GCN: a GCN, an HGCN and an SGCN, trained apart and then joined."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch_geometric.data import Data

from fmgnn_fast.training import models
from fmgnn_fast.training.loop import Run


def embedding(run: Run) -> Tensor:
    return models.embed(run.model, *run.inputs)


def joined(data: Data, parts: Iterable[Tensor]) -> Data:
    """The graph with the parts' embeddings side by side as its features, for one more layer.

    The parts must have been trained on the split that this model will get.
    """
    return data.clone().update({"x": torch.cat(list(parts), 1)})
