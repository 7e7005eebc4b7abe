"""The steps of a batch norm on points `[N, d]`: two rounds of sums, and a map of each point.

The sums of a batch's parts add up to those of the whole, so processes can share a batch. The sums
are float64, since a mean cancels as it is scaled back onto its manifold.

Means and centers are kept in `working_dtype`, since a half would round them by more than the spread
of far points.
"""

from torch import Tensor

from fmgnn_fast._peers import Peers
from fmgnn_fast.backends.reference.precision import working_dtype
from fmgnn_fast.ops._arguments import Curvature, curvature
from fmgnn_fast.ops._frechet import frechet_mean
from fmgnn_fast.ops._precision import widest
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._rows import row_op
from fmgnn_fast.ops._shared_frechet import shared_frechet_mean

MEANS = ("midpoint", "frechet")


def point_sums(sets: Tensor, k: Curvature, manifold: str) -> Tensor:
    """The sums `[S, 2 + d]` of `(1, time, space)` on the hyperboloid, for points `[S, N, d]`."""
    return RUN["point_sums"](sets, curvature(k, sets), manifold)


def mean_deviation(op: str, x: Tensor, mean: Tensor, k: Curvature, peers: Peers) -> Tensor:
    """The average of what the row op `op` gives for each point and the mean."""
    return peers.total(row_op(op, x, mean, k=k).sum(dtype=widest(x))) / peers.all_rows


def midpoints(sets: Tensor, k: Curvature) -> Tensor:
    """The midpoints `[S, d]` of points `[S, N, d]` of a ball, in float64."""
    return _midpoints_from(point_sums(sets, k, "stereographic"), k)


def _midpoints_from(sums: Tensor, k: Curvature) -> Tensor:
    return row_op("midpoint_from_sum", sums[:, 1:], k=k, project=False)[:, 1:]


def poincare_statistics(x: Tensor, k: Tensor, mean: str, peers: Peers) -> tuple[Tensor, Tensor]:
    """The mean of this kind, and the mean squared distance from it."""
    # A trained k may pass 0, and a sphere has no unique Fréchet mean.
    middle = _midpoint(x, k, peers) if mean == "midpoint" else _frechet(x, k.clamp_max(0), peers)
    return middle, mean_deviation("poincare_deviation", x, middle, k, peers)


def _midpoint(x: Tensor, k: Tensor, peers: Peers) -> Tensor:
    sums = peers.total(point_sums(x[None], k, "stereographic"))
    return _midpoints_from(sums, k).squeeze(0).to(working_dtype(x))


def _frechet(x: Tensor, k: Tensor, peers: Peers) -> Tensor:
    if peers.group is None:
        return frechet_mean(x, None, k).to(working_dtype(x))
    return shared_frechet_mean(x, _midpoint(x, k, peers), k, peers)


def poincare_recenter(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor, k: Curvature) -> Tensor:
    """`expmap(c, scale · transp(mean, c, logmap(mean, x)))`, for the center `c = expmap0(bias)`."""
    center = row_op("expmap0", bias.to(working_dtype(x)), k=k)
    return row_op("poincare_recenter", x, mean, center, k=k, scale=scale)


def poincare_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    k: Curvature,
    peers: Peers,
    *,
    mean: str,
    eps: float = 1e-6,
) -> Tensor:
    """HypLL's batch norm, which keeps no running averages, and whose `weight` is a variance."""
    k = curvature(k, x)
    middle, variance = poincare_statistics(x, k, mean, peers)
    return poincare_recenter(x, middle, (weight / (variance + eps)).sqrt(), bias, k)
