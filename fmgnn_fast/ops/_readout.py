"""Nodes as distances to landmarks."""

from torch import Tensor

from fmgnn_fast._checks import check_choice, check_floats
from fmgnn_fast.op_table import ATTENTIONS
from fmgnn_fast.ops._arguments import Curvatures, curvatures
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._sharding import takes_shards


@takes_shards
def coreset_readout(
    v: Tensor, coreset: Tensor, k: Curvatures, attention: str = "centered"
) -> Tensor:
    """Describe each node by its distances to landmarks, as in FMGNN (Deng et al., 2023).

    A node's distances are `D[m, j] = d_m(lift_m(v_m), lift_m(c_j))`, where `lift` is `expmap0`
    with a limit on the length. Its embedding is the mean of the rows of `softmax(D Dᵀ/√K) D`.

    Args:
        v: `[N, M, d]`, each node's tangent vector in each manifold.
        coreset: `[K, d]`, the landmarks c as tangent vectors.
        k: the M curvatures, 1 to 4 of them.
        attention: `"paper"` is the formula above. `"centered"` first subtracts from each row of D
            its mean, which keeps the softmax from saturating. `"mean"` averages the rows of D.

    Returns:
        The embeddings, `[N, K]`.

    Examples:
        From the origin, a landmark lies at `2‖c‖` in every geometry.

        >>> coreset = torch.tensor([[0.1, 0.0], [0.0, 0.4]])
        >>> ops.coreset_readout(torch.zeros(1, 3, 2), coreset, [0.0, -1.0, 1.0], "mean")
        tensor([[0.2000, 0.8000]])
    """
    check_floats(v=v, coreset=coreset)
    check_attention(attention)
    return RUN["coreset_readout"](v, coreset, curvatures(k, v), attention)


def coreset_logits(
    v: Tensor, coreset: Tensor, k: Curvatures, attention: str, weight: Tensor, bias: Tensor
) -> Tensor:
    """`F.linear(coreset_readout(v, ...), weight, bias)` without the embeddings. Not public."""
    check_floats(v=v, coreset=coreset)
    check_attention(attention)
    return RUN["coreset_logits"](v, coreset, curvatures(k, v), weight, bias, attention)


def check_attention(attention: str) -> None:
    check_choice("attention", attention, ATTENTIONS)
