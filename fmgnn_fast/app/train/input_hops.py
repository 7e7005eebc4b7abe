"""The setting `input_hops`: ÂX, Â²X, … beside the features, as in SIGN (Frasca et al. 2020).

A sampled hop adds noise, and multiplies a batch's nodes. These hops have no weights, so they are
taken once, with every edge, and a batch only reads their rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.data.hops import hop_slices, summed
from fmgnn_fast.app.data.topology import Norm
from fmgnn_fast.app.files import spill

_LARGEST_FACTOR = 100.0  # a column that the hops flatten further holds little but rounding errors


def with_hops(data: Dataset, scaling: Scaling, norm: Norm, hops: int) -> Tensor:
    """Returns this process's rows of `[X, ÂX, …, Â^hops X]`, for the scaled features X."""
    assert data.num_features is not None
    topology, division = data.topology, data.division
    own, width = topology.own_nodes(), scaling.width(data.num_features)
    rows = spill.rows_per_slice(width * (hops + 1) * shares.thinning(division))

    def collect(slices: Iterable[Tensor]) -> Tensor:
        return spill.collect(part.numpy() for part in slices)

    def hop(x: Tensor) -> Iterator[Tensor]:
        for part in hop_slices(topology, own, width):
            yield summed(topology.incoming(part, norm), x, division)

    parts = shares.even_slices(division, own, width * (hops + 1))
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
        as_features = replace(data, x=table, x_origin=None, cache={})
        learned = Scaling.fitted("standard", as_features).learned
        means, factors = (learned[name].view(hops + 1, -1) for name in ("mean", "factor"))
        ratios = (factors[1:] / factors[0]).where(factors[0] > 0, 1).clamp_max(_LARGEST_FACTOR)
        of_hops = slice(means.shape[1], means.numel())
        self.mean[of_hops], self.factor[of_hops] = means[1:].flatten(), ratios.flatten()

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).mul_(self.factor)
