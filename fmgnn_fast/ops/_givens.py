"""Givens rotations and reflections, and the queries of knowledge-graph models that use them."""

from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import Curvature
from fmgnn_fast.ops._rows import row_op
from fmgnn_fast.ops._sharding import takes_shards


def givens(x: Tensor, pairs: Tensor, *, reflect: bool = False) -> Tensor:
    """Rotate or reflect each pair of adjacent coordinates, as in KGEmb (Chami et al., 2020).

    With `(a, b)` the matching pair of `pairs`, scaled to length 1, a rotation takes `(x, y)` to
    `(ax - by, bx + ay)`, and a reflection to `(ax + by, bx - ay)`. A zero pair counts as `(1, 0)`
    and has no gradient. Both keep lengths, so they are isometries at every curvature.

    Args:
        x: points or tangent vectors `[..., d]`, with an even d.
        pairs: `[..., d]`, whose leading dimensions broadcast with those of `x`.
        reflect: reflect in place of rotating.

    Returns:
        The turned vectors, `[..., d]`.

    Examples:
        >>> x, quarter_turn = torch.tensor([0.1, 0.2]), torch.tensor([0.0, 5.0])
        >>> ops.givens(x, quarter_turn), ops.givens(x, quarter_turn, reflect=True)
        (tensor([-0.2000,  0.1000]), tensor([0.2000, 0.1000]))
    """
    return row_op("givens", x, pairs, k=None, reflect=reflect)


@takes_shards
def rotate_and_translate(
    v: Tensor,
    pairs: Tensor | None,
    before: Tensor | None,
    after: Tensor,
    k: Curvature,
    *,
    reflect: bool = False,
) -> Tensor:
    """The query of RotH (Chami et al., 2020) in one pass, with `G(x) = givens(x, pairs)`:

        G(expmap0(v) ⊕ expmap0(before)) ⊕ expmap0(after)

    With `reflect` and no `before` it is the query of RefH. At `k = 0` it is
    `G(v + before) + after`.

    The result is that of the separate ops in float64, rounded once. So in a ball a float32 query
    reaches `1 - 1e-5` of the radius, which is `12.2/√-k` from the origin, where `expmap0` and
    `mobius_add` would stop it at `6.2/√-k`. Only a half dtype keeps their margin of 4e-3.

    Args:
        v: the heads, as tangent vectors at the origin, `[..., d]` with an even d.
        pairs: `[..., d]`, as in `givens`. None stands for zeros, which rotate nothing.
        before: tangent vectors `[..., d]`. None stands for zeros.
        after: tangent vectors `[..., d]`. The leading dimensions of all arguments broadcast.
        k: the curvature: one number, or `[..., 1]` for each row's own.
        reflect: reflect in place of rotating.

    Returns:
        Points `[..., d]`.

    Examples:
        >>> v, quarter_turn = torch.tensor([2.0, 0.0]), torch.tensor([0.0, 1.0])
        >>> query = ops.rotate_and_translate(v, quarter_turn, v, torch.tensor([0.0, 1.0]), -1.0)
        >>> ops.logmap0(query, -1.0).round(decimals=2)  # 2 + 2 + 1 along the second axis
        tensor([0., 5.])
    """
    if pairs is None or before is None:
        _checks.check_dense("v", v)
        zeros = v.new_zeros(v.shape[-1:])
        pairs, before = zeros if pairs is None else pairs, zeros if before is None else before
    return row_op("rotate_and_translate", v, pairs, before, after, k=k, reflect=reflect)


def attend_and_translate(
    v: Tensor, rotation: Tensor, reflection: Tensor, context: Tensor, after: Tensor, k: Curvature
) -> Tensor:
    """The query of AttH (Chami et al., 2020) in one pass: it weighs a rotation and a reflection.

        u = givens(v, rotation), givens(v, reflection, reflect=True)
        α = softmax(⟨context, u⟩/√d)
        query = expmap0(α₁u₁ + α₂u₂) ⊕ expmap0(after)

    It has the precision of `rotate_and_translate`, and reaches as far in a ball.

    Args:
        v: the heads, as tangent vectors at the origin, `[..., d]` with an even d.
        rotation: `[..., d]`, as the pairs of `givens`.
        reflection: `[..., d]`, the same.
        context: `[..., d]`.
        after: tangent vectors `[..., d]`. The leading dimensions of all arguments broadcast.
        k: the curvature: one number, or `[..., 1]` for each row's own.

    Returns:
        Points `[..., d]`.

    Examples:
        >>> v, pairs, after = torch.tensor([[0.5, 0.3], [1.0, 0.0], [0.0, 0.2]])
        >>> ops.attend_and_translate(v, pairs, pairs, torch.zeros(2), after, -1.0)
        tensor([0.4762, 0.1539])
        >>> mean = torch.tensor([0.5, 0.0])  # of v and its mirror image, as the context is zero
        >>> ops.mobius_add(ops.expmap0(mean, -1.0), ops.expmap0(after, -1.0), -1.0)
        tensor([0.4762, 0.1539])
    """
    return row_op("attend_and_translate", v, rotation, reflection, context, after, k=k)
