"""The coreset of landmarks, and the embedding of nodes as their distances to it."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast._shards import placed_like
from fmgnn_fast.limits import DEFAULT_CURVATURES, as_curvatures, as_size, check_landmarks
from fmgnn_fast.nn._curvature import Curved
from fmgnn_fast.ops._readout import check_attention

_MEAN_NORM = 0.5
_POINTS_PER_CENTER = 20
_LEAST_POINTS = 2000


class CoresetReadout(Curved):
    """FMGNN's readout (Deng et al., 2023): `ops.coreset_readout`, with landmarks of its own.

    The buffer `coreset` holds k-means centres of seeded Gaussian points, at mean norm 0.5. It
    depends on its shape alone, is not trained, and is saved in the state dict.
    `reset_parameters` puts those centres back.

    Args:
        channels: the width of a state in each manifold.
        coreset_size: the number of landmarks, which is the width of the result.
        curvatures: one for each of the M manifolds, 1 to 4 of them.
        learn_curvature: train them, as the parameter `k`.
        attention: `"centered"`, `"paper"` or `"mean"`, as in `ops.coreset_readout`.

    Examples:
        >>> readout = nn.CoresetReadout(8, coreset_size=10, attention="mean")
        >>> at_landmark_4 = readout.coreset[4].expand(1, 3, 8)
        >>> readout(at_landmark_4).argmin(1)
        tensor([4])
    """

    coreset: Tensor

    def __init__(
        self,
        channels: int,
        coreset_size: int = 100,
        *,
        curvatures: Sequence[float] | Tensor = DEFAULT_CURVATURES,
        learn_curvature: bool = False,
        attention: str = "centered",
    ) -> None:
        super().__init__()
        check_attention(attention)
        self.channels = as_size("channels", channels, "width")
        self.coreset_size = as_size("coreset_size", coreset_size, "landmarks")
        check_landmarks(coreset_size, channels)
        self.curvatures = as_curvatures(curvatures)
        self._hold_curvature(curvatures, self.curvatures, learn_curvature)
        self.attention = attention
        self.register_buffer("coreset", torch.empty(self.coreset_size, self.channels))
        self._place_landmarks()

    def reset_parameters(self) -> None:
        self._reset_curvature(self.curvatures)
        self._place_landmarks()

    @torch.no_grad()
    def _place_landmarks(self) -> None:
        if self.coreset.is_meta:
            return
        centers = _gaussian_centers(*self.coreset.shape)
        # Through the default dtype, so that a reset after `double()` changes no bit.
        start = torch.tensor(centers, dtype=torch.get_default_dtype(), device="cpu")
        self.coreset.copy_(placed_like(start, self.coreset))

    def forward(self, v: Tensor) -> Tensor:
        """The embeddings `[N, coreset_size]` of tangent states `v [N, M, channels]`."""
        return ops.coreset_readout(v, self.coreset, self.k, self.attention)

    def pool(
        self, v: Tensor, batch: Tensor, size: int | None = None, reduce: str = "mean"
    ) -> Tensor:
        """The embeddings `[G, coreset_size]` of whole graphs, by `ops.coreset_pool`.

        Args:
            v: the nodes' tangent states, `[N, M, channels]`.
            batch: `[N]`, the number of each node's graph.
            size: the number of graphs. Without it, it is read from `batch`.
            reduce: `"mean"` or `"sum"`.

        Examples:
            >>> readout = nn.CoresetReadout(8, coreset_size=10)
            >>> readout.pool(torch.randn(5, 3, 8), torch.tensor([0, 0, 0, 1, 1])).shape
            torch.Size([2, 10])
        """
        k, attention = self.k, self.attention
        return ops.coreset_pool(v, self.coreset, k, batch, size, reduce=reduce, attention=attention)

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.coreset_size}, attention={self.attention!r}"


@functools.lru_cache(maxsize=8)
def _gaussian_centers(count: int, width: int) -> np.ndarray:
    # scikit-learn takes a second to load, which users of the other layers need not wait for.
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    # NumPy promises that RandomState's stream never changes; it does not for its newer generators.
    points = np.random.RandomState(0).randn(max(_POINTS_PER_CENTER * count, _LEAST_POINTS), width)
    kmeans = KMeans(count, init=points[:count], n_init=1, max_iter=20, random_state=0)
    # Threads would add their partial sums in any order.
    with threadpool_limits(1):
        centers = kmeans.fit(points).cluster_centers_
    return centers * (_MEAN_NORM / np.linalg.norm(centers, axis=1).mean())
