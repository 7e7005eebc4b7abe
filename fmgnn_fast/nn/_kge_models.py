"""RotH, AttH and MuRP: how each relation moves a head to its query."""

import torch
from torch import Tensor
from torch.nn import Embedding

from fmgnn_fast import ops
from fmgnn_fast.nn._kge import HyperbolicKGE, Relation
from fmgnn_fast.ops._precision import widest


class _OnCoordinatePairs(HyperbolicKGE):
    def _as_width(self, hidden_channels: int) -> int:
        width = super()._as_width(hidden_channels)
        if width % 2:
            raise ValueError(
                f"hidden_channels must be even, since coordinates rotate in pairs, got {width}"
            )
        return width


class RotH(_OnCoordinatePairs):
    """The knowledge-graph model RotH of Chami et al. (2020), as a `KGEModel` of PyG.

    A relation rotates the head between two translations, in a ball of its own curvature `k`:

        query = Rot(exp0(head) ⊕ exp0(rel_shift)) ⊕ exp0(rel_emb)
        score = head_bias + tail_bias - dist(query, exp0(tail))²

    `Rot` is `ops.givens` with the pairs of `rel_rotation`. The entities in `node_emb` are tangent
    vectors, like all the other parameters, so any optimiser of torch trains them. The model adds
    no inverse relations. To train them, double `num_relations` and add the reversed triples.

    Args:
        num_nodes: the number of entities.
        num_relations: the number of relations.
        hidden_channels: the width of a vector, an even number.
        sparse: give every parameter a sparse gradient.
        curvature: at most 0. At 0 the model is its flat twin, in which `exp0` does nothing, `⊕` is
            a sum, and `dist` is twice the Euclidean distance.
        learn_curvature: train one for each relation, as `-softplus(rel_curvature)`, starting from
            `curvature`. The flat twin stays flat.
        init_std: the standard deviation with which the tangent vectors start.
        num_negatives: how many false triples `loss` draws for each true one.

    Examples:
        Six entities stand in a ring, and the one relation leads to the next.

        >>> model, heads = nn.RotH(6, 1, 4, init_std=0.1), torch.arange(6)
        >>> triples = heads, torch.zeros_like(heads), (heads + 1) % 6
        >>> optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        >>> for _ in range(60):
        ...     optimizer.zero_grad()
        ...     model.softmax_loss(*triples).backward()
        ...     optimizer.step()
        >>> model.score_tails(*triples[:2]).argmax(1)
        tensor([1, 2, 3, 4, 5, 0])
    """

    _relation_tables = ("rel_shift", "rel_rotation")
    rel_shift: Embedding
    rel_rotation: Embedding

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.normal_(self.rel_shift.weight, std=self.init_std)
        torch.nn.init.uniform_(self.rel_rotation.weight, -1, 1)

    def _query_points(self, heads: Tensor, relation: Relation, k: Tensor | float) -> Tensor:
        return ops.rotate_and_translate(
            heads, relation["rel_rotation"], relation["rel_shift"], relation["rel_emb"], k
        )


class AttH(_OnCoordinatePairs):
    """The knowledge-graph model AttH of Chami et al. (2020), as a `KGEModel` of PyG.

    A relation blends a rotation of the head with a reflection, and then translates it:

        u = (Rot(head), Ref(head)),   α = softmax(⟨rel_attention, u⟩/√d)
        query = exp0(α₁u₁ + α₂u₂) ⊕ exp0(rel_emb)
        score = head_bias + tail_bias - dist(query, exp0(tail))²

    `Rot` and `Ref` are `ops.givens` with the pairs of `rel_rotation` and `rel_reflection`. The
    arguments are those of `RotH`.

    Examples:
        >>> heads = torch.tensor([0, 1, 2])
        >>> nn.AttH(5, 2, 4).score_tails(heads, heads % 2).shape
        torch.Size([3, 5])
    """

    _relation_tables = ("rel_rotation", "rel_reflection", "rel_attention")
    rel_rotation: Embedding
    rel_reflection: Embedding
    rel_attention: Embedding

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.uniform_(self.rel_rotation.weight, -1, 1)
        torch.nn.init.uniform_(self.rel_reflection.weight, -1, 1)
        torch.nn.init.normal_(self.rel_attention.weight, std=self.init_std)

    def _query_points(self, heads: Tensor, relation: Relation, k: Tensor | float) -> Tensor:
        rotation, reflection = relation["rel_rotation"], relation["rel_reflection"]
        return ops.attend_and_translate(
            heads, rotation, reflection, relation["rel_attention"], relation["rel_emb"], k
        )


class MuRP(HyperbolicKGE):
    """The knowledge-graph model MuRP of Balažević et al. (2019), as a `KGEModel` of PyG.

    A relation scales the coordinates of the head, and translates the tail:

        score = head_bias + tail_bias - dist(exp0(rel_scale · head), exp0(tail) ⊕ exp0(rel_emb))²

    The paper keeps points of the ball. Here their tangent vectors are kept, so any optimiser of
    torch trains them. The arguments are those of `RotH`, but the width may be odd, and as in the
    paper the curvature is fixed by default. The flat twin is MuRE.

    Since the relation moves the tails, the methods that score all of them pass over the entities
    once for each distinct relation in the batch. A GPU waits to learn which those are, and
    `torch.compile` breaks its graph there. `forward`, `loss` and the flat twin do neither.

    Examples:
        >>> heads = torch.tensor([0, 1, 2])
        >>> nn.MuRP(5, 2, 3).score_tails(heads, heads % 2).shape
        torch.Size([3, 5])
    """

    _relation_tables = ("rel_scale",)
    rel_scale: Embedding

    def __init__(
        self,
        num_nodes: int,
        num_relations: int,
        hidden_channels: int,
        sparse: bool = False,
        *,
        curvature: float = -1.0,
        learn_curvature: bool = False,
        init_std: float = 1e-3,
        num_negatives: int = 10,
    ) -> None:
        super().__init__(
            num_nodes,
            num_relations,
            hidden_channels,
            sparse,
            curvature=curvature,
            learn_curvature=learn_curvature,
            init_std=init_std,
            num_negatives=num_negatives,
        )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.uniform_(self.rel_scale.weight, -1, 1)

    def _moves_tails(self) -> bool:
        return self.curvature != 0

    def _query_points(self, heads: Tensor, relation: Relation, k: Tensor | float) -> Tensor:
        scaled = relation["rel_scale"] * heads
        if self._moves_tails():
            return _point(scaled, k).to(scaled.dtype)
        # In flat space, to move the query back is the same as to move every tail forward.
        return scaled - relation["rel_emb"]

    def _tail_vectors(self, tails: Tensor, relation: Relation, k: Tensor | float) -> Tensor:
        if not self._moves_tails():
            return tails
        moved = ops.mobius_add(_point(tails, k), _point(relation["rel_emb"], k), k)
        return ops.logmap0(moved, k).to(tails.dtype)


def _point(v: Tensor, k: Tensor | float) -> Tensor:
    """`exp0(v)` in float64. In float32 it would stop at half the distance that RotH reaches."""
    return ops.expmap0(v.to(widest(v)), k)
