"""Nodes as distances to landmarks."""

from torch import Tensor

from fmgnn_fast._checks import check_floats, check_shape
from fmgnn_fast.ops._arguments import Curvatures, check_states, curvatures
from fmgnn_fast.ops._registry import define_op

ATTENTIONS = ("centered", "paper", "mean")

# v: [N, M, d]; coreset: [K, d] with K >= 1; k: [M]
_coreset_readout = define_op(
    "coreset_readout",
    "Tensor v, Tensor coreset, Tensor k, str attention",
    lambda v, coreset, *_: (v.shape[0], coreset.shape[0]),
)


def coreset_readout(
    v: Tensor, coreset: Tensor, k: Curvatures, attention: str = "centered"
) -> Tensor:
    """Embeddings `[N, K]` from tangent states `[N, M, d]` and tangent landmarks `[K, d]`.

    A node's `D[m, j] = d_m(lift_m(v_m), lift_m(c_j))` gives the mean over the rows of
    `softmax(D Dᵀ/√K) D`. That is `attention="paper"`. `"centered"` first subtracts from each row
    of D its mean, which keeps the softmax from saturating; `"mean"` averages the rows of D.
    """
    check_floats(v=v, coreset=coreset)
    k = curvatures(k, v)
    check_states("v", v, len(k))
    width = v.shape[2]
    fits = coreset.shape[1:] == (width,) and coreset.shape[0] >= 1
    check_shape("coreset", coreset, fits, "[K, d] = [K, {}] with K >= 1", width)
    check_attention(attention)
    return _coreset_readout(v, coreset, k, attention)


def check_attention(attention: str) -> None:
    if attention not in ATTENTIONS:
        raise ValueError(f"attention must be one of {', '.join(ATTENTIONS)}, got {attention!r}")
