"""Nodes as distances to landmarks."""

from torch import Tensor

from fmgnn_fast._checks import check_choice, check_floats
from fmgnn_fast.op_table import ATTENTIONS
from fmgnn_fast.ops._arguments import Curvatures, curvatures
from fmgnn_fast.ops._registry import RUN


def coreset_readout(
    v: Tensor, coreset: Tensor, k: Curvatures, attention: str = "centered"
) -> Tensor:
    """Embeddings `[N, K]` from tangent states `[N, M, d]` and tangent landmarks `[K, d]`.

    A node's `D[m, j] = d_m(lift_m(v_m), lift_m(c_j))` gives the mean over the rows of
    `softmax(D Dᵀ/√K) D`. That is `attention="paper"`. `"centered"` first subtracts from each row
    of D its mean, which keeps the softmax from saturating; `"mean"` averages the rows of D.
    """
    check_floats(v=v, coreset=coreset)
    check_attention(attention)
    return RUN["coreset_readout"](v, coreset, curvatures(k, v), attention)


def check_attention(attention: str) -> None:
    check_choice("attention", attention, ATTENTIONS)
