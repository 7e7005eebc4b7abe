"""The setting `input_hops`: ÂX, Â²X, … beside the features, as in SIGN (Frasca et al. 2020).

A sampled hop adds noise, and multiplies a batch's nodes. These hops have no weights, so they are
taken once, with every edge, and a batch only reads their rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.data.topology import Norm
from fmgnn_fast.app.files import spill

_ELEMENTS_PER_EDGE = 4
_LARGEST_FACTOR = 100.0  # a column that the hops flatten further holds little but rounding errors


def with_hops(data: Dataset, scaling: Scaling, norm: Norm, hops: int) -> Tensor:
    """Returns `[X, ÂX, …, Â^hops X]` on the host, for the scaled features X."""
    assert data.num_features is not None
    everyone, width = np.arange(data.num_nodes), scaling.width(data.num_features)
    rows = spill.rows_per_slice(width * (hops + 1))
    work = width + _ELEMENTS_PER_EDGE * data.topology.degrees.astype(np.int64)

    def collect(slices: Iterable[Tensor]) -> Tensor:
        return spill.collect(part.numpy() for part in slices)

    def hop(x: Tensor) -> Iterator[Tensor]:
        for part in spill.split_by_work(everyone, work):
            offsets, sources, weights = map(torch.from_numpy, data.topology.incoming(part, norm))
            yield F.embedding_bag(sources, x, offsets[:-1], mode="sum", per_sample_weights=weights)

    parts = np.split(everyone, range(rows, len(everyone), rows))
    tables = [collect(scaling.apply(data, part).to_dense() for part in parts)]
    for _ in range(hops):
        tables.append(collect(hop(tables[-1])))
    slices = zip(*(table.split(rows) for table in tables), strict=True)
    return collect(torch.cat(row, 1) for row in slices)


class HopScales(torch.nn.Module):
    """Centres each column of the hops, and gives it the spread of the feature that it came from.

    A mean of many neighbours varies little, and a layer would take many steps to magnify it. The
    inputs are `width` wide, and begin with the columns of `with_hops`.
    """

    mean: Tensor
    factor: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("factor", torch.ones(width))

    def fit(self, data: Dataset, table: Tensor, hops: int) -> None:
        """Learns from the `table` that `with_hops` made of this data."""
        learned = Scaling.fitted(
            "standard", replace(data, x=table, x_origin=None, cache={})
        ).learned
        means, factors = (learned[name].view(hops + 1, -1) for name in ("mean", "factor"))
        ratios = (factors[1:] / factors[0]).where(factors[0] > 0, 1).clamp_max(_LARGEST_FACTOR)
        of_hops = slice(means.shape[1], means.numel())
        self.mean[of_hops], self.factor[of_hops] = means[1:].flatten(), ratios.flatten()

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).mul_(self.factor)
