"""What the knowledge-graph models share: PyG's interface, and the scores of all entities."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Embedding
from torch_geometric.nn.kge import KGEModel
from tqdm import tqdm

from fmgnn_fast import _checks, ops
from fmgnn_fast._shards import any_sharded, is_sharded
from fmgnn_fast.limits import as_count, as_curvature, as_size
from fmgnn_fast.nn._by_relation import by_relation, exclusions_of
from fmgnn_fast.nn._curvature import Curved
from fmgnn_fast.ops._precision import widened

Relation = dict[str, Tensor]  # the rows that were looked up, by the name of their table


class HyperbolicKGE(Curved, KGEModel):
    """A model whose score is `head_bias + tail_bias - dist(query, exp0(tail), k)²`.

    A subclass names its relations' tables, and says how a relation moves a head to its query.
    Every parameter is an `Embedding`, so that `sparse=True` can make every gradient sparse.
    """

    _relation_tables: ClassVar[tuple[str, ...]]  # beside `rel_emb`, and each as wide as it

    # PyG defines these, but type checkers do not read its source.
    num_nodes: int
    num_relations: int
    hidden_channels: int
    node_emb: Embedding
    rel_emb: Embedding
    random_sample: Callable[..., tuple[Tensor, Tensor, Tensor]]

    def __init__(
        self,
        num_nodes: int,
        num_relations: int,
        hidden_channels: int,
        sparse: bool = False,
        *,
        curvature: float = -1.0,
        learn_curvature: bool = True,
        init_std: float = 1e-3,
        num_negatives: int = 10,
    ) -> None:
        self.curvature = as_curvature(curvature)
        if self.curvature > 0:
            raise ValueError(f"curvature must be at most 0, got {self.curvature}")
        if not 0 < init_std < math.inf:
            raise ValueError(f"init_std must be a finite number above 0, got {init_std}")
        self.init_std = float(init_std)
        self.num_negatives = as_count("num_negatives", num_negatives)
        super().__init__(
            as_size("num_nodes", num_nodes, "nodes"),
            as_size("num_relations", num_relations, "classes"),
            self._as_width(hidden_channels),
            sparse,
        )
        self.head_bias = Embedding(self.num_nodes, 1, sparse=sparse)
        self.tail_bias = Embedding(self.num_nodes, 1, sparse=sparse)
        for name in self._relation_tables:
            setattr(self, name, Embedding(self.num_relations, self.hidden_channels, sparse=sparse))
        is_learned = learn_curvature and self.curvature < 0
        self.k = None if is_learned else self.curvature
        if is_learned:
            self.rel_curvature = Embedding(self.num_relations, 1, sparse=sparse)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Starts the vectors near the origin, and the biases at 0."""
        torch.nn.init.normal_(self.node_emb.weight, std=self.init_std)
        torch.nn.init.normal_(self.rel_emb.weight, std=self.init_std)
        torch.nn.init.zeros_(self.head_bias.weight)
        torch.nn.init.zeros_(self.tail_bias.weight)
        if self.k is None:
            inverse_of_softplus = math.log(-math.expm1(self.curvature)) - self.curvature
            torch.nn.init.constant_(self.rel_curvature.weight, inverse_of_softplus)

    def forward(self, head_index: Tensor, rel_type: Tensor, tail_index: Tensor) -> Tensor:
        """The scores of triples, higher for likelier.

        The three indices broadcast. With heads and relations `[Q, 1]` and tails `[Q, S]`, each
        query is computed once.

        Examples:
            >>> model, heads = nn.RotH(5, 2, 4), torch.tensor([0, 1, 2])
            >>> model(heads, torch.tensor(1), heads + 1).shape
            torch.Size([3])
        """
        self._check_indices(head_index=head_index, rel_type=rel_type, tail_index=tail_index)
        _check_broadcast(head_index, rel_type, tail_index)
        heads, tails = self._entity_vectors(head_index, tail_index)
        relation, k = self._look_up(rel_type)
        queries = self._query_points(heads, relation, k)
        squares = ops.entity_sqdist(queries, self._tail_vectors(tails, relation, k), k)
        biases = widened(self.head_bias(head_index)) + self.tail_bias(tail_index)
        return self._as_result(biases.squeeze(-1) - squares)

    def loss(self, head_index: Tensor, rel_type: Tensor, tail_index: Tensor) -> Tensor:
        """The logistic loss of triples `[Q]`, and of `num_negatives` false ones for each.

        It is the mean of `softplus(-score)` over the true triples and `softplus(score)` over the
        false ones, pooled. `random_sample` draws those.

        Examples:
            At the start every score is about 0, so the loss is about log 2.

            >>> heads = torch.tensor([0, 1, 2])
            >>> round(nn.RotH(5, 2, 4).loss(heads, heads % 2, heads + 1).item(), 3)
            0.693
        """
        self._check_batch(head_index=head_index, rel_type=rel_type, tail_index=tail_index)
        true = head_index, rel_type, tail_index
        false = self.random_sample(*(index.repeat(self.num_negatives) for index in true))
        scores = widened(self(*map(torch.cat, zip(true, false, strict=True))))
        count = head_index.shape[0]
        return F.softplus(torch.cat([-scores[:count], scores[count:]])).mean()

    def softmax_loss(
        self,
        head_index: Tensor,
        rel_type: Tensor,
        tail_index: Tensor,
        *,
        candidates: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """The cross-entropy of each true tail among the entities. `[Q, N]` is never held.

        A head's bias is the same for all of its tails, so this loss does not train it.

        Args:
            head_index: `[Q]`.
            rel_type: `[Q]`.
            tail_index: `[Q]`.
            candidates: `[S]`, sampled entities that all queries share. Each tail then competes
                with these alone. Without them the entities' gradients are dense, whatever
                `sparse` says.
            reduction: `"mean"`, `"sum"` or `"none"`.

        Examples:
            At the start the five entities are equally likely, so the loss is about log 5.

            >>> heads = torch.tensor([0, 1, 2])
            >>> round(nn.RotH(5, 2, 4).softmax_loss(heads, heads % 2, heads + 1).item(), 3)
            1.609
        """
        self._check_batch(head_index=head_index, rel_type=rel_type, tail_index=tail_index)
        _checks.check_choice("reduction", reduction, ("mean", "sum", "none"))
        entities = None
        if candidates is not None:
            # Only these rows are looked up. An entity that repeats goes by its first position.
            self._check_batch(candidates=candidates)
            entities, order = torch.cat([tail_index, candidates]).sort()
            first = torch.searchsorted(entities, entities)
            positions = torch.empty_like(first).scatter_(0, order, first)
            tail_index, candidates = positions.split([tail_index.shape[0], candidates.shape[0]])
        op = partial(ops.entity_loss, candidates=candidates, reduction="none")
        losses = self._against_tails(op, head_index, rel_type, entities, targets=tail_index)
        return losses if reduction == "none" else getattr(losses, reduction)()

    def score_tails(
        self, head_index: Tensor, rel_type: Tensor, *, candidates: Tensor | None = None
    ) -> Tensor:
        """The score of every entity as the tail of each query.

        Args:
            head_index: `[Q]`.
            rel_type: `[Q]`.
            candidates: `[S]`, the entities to score in place of all N.

        Returns:
            `[Q, N]` or `[Q, S]`.

        Examples:
            >>> model, heads = nn.RotH(5, 2, 4, init_std=0.3), torch.tensor([0, 1, 2])
            >>> scores = model.score_tails(heads, heads % 2)
            >>> torch.allclose(scores[:, 4], model(heads, heads % 2, torch.tensor(4)))
            True
        """
        self._check_batch(head_index=head_index, rel_type=rel_type)
        if candidates is not None:
            self._check_batch(candidates=candidates)
        scores = self._against_tails(ops.entity_scores, head_index, rel_type, candidates)
        return self._as_result(scores.add_(self.head_bias(head_index)))

    def score_heads(
        self, rel_type: Tensor, tail_index: Tensor, *, candidates: Tensor | None = None
    ) -> Tensor:
        """The score of every entity as the head of each relation and tail.

        Each distinct relation moves all N heads, so `score_tails` of a trained inverse relation
        is faster. The distinct relations are found on the host, so a GPU waits for them once.

        Args:
            rel_type: `[Q]`.
            tail_index: `[Q]`.
            candidates: `[S]`, the entities to score in place of all N.

        Returns:
            `[Q, N]` or `[Q, S]`.

        Examples:
            >>> nn.RotH(5, 2, 4).score_heads(torch.tensor([0, 1]), torch.tensor([3, 3])).shape
            torch.Size([2, 5])
        """
        self._check_batch(rel_type=rel_type, tail_index=tail_index)
        if candidates is not None:
            self._check_batch(candidates=candidates)
        tails, heads, bias = self._vectors_and_table(tail_index, candidates, self.head_bias)
        heads = widened(heads)

        def for_one_relation(rows: Tensor, relation: Relation, k: Tensor | float) -> Tensor:
            queries = self._query_points(heads, relation, k)
            return ops.entity_scores(queries, self._tail_vectors(tails[rows], relation, k), k).T

        scores = by_relation(rel_type, self._look_up, for_one_relation)
        return self._as_result(scores.add_(bias).add_(self.tail_bias(tail_index)))

    @torch.no_grad()
    def rank_tails(
        self,
        head_index: Tensor,
        rel_type: Tensor,
        tail_index: Tensor,
        *,
        exclude: Tensor | None = None,
    ) -> Tensor:
        """The rank of each true tail among all entities. `[Q, N]` is never held.

        Args:
            head_index: `[Q]`.
            rel_type: `[Q]`.
            tail_index: `[Q]`.
            exclude: `[2, E]`. Each `(i, j)` passes over entity j for query i. For filtered ranks,
                list each query's known tails. Its own tail may be among them.

        Returns:
            `[Q]` floats, from 1 for the best. Ties get their mean rank.

        Examples:
            >>> model, zero = nn.RotH(3, 1, 4), torch.tensor([0])
            >>> model.tail_bias.weight.data = torch.tensor([[1.0], [2.0], [3.0]])
            >>> model.rank_tails(zero, zero, zero, exclude=torch.tensor([[0], [2]]))
            tensor([2.])
        """
        self._check_batch(head_index=head_index, rel_type=rel_type, tail_index=tail_index)
        return self._against_tails(
            ops.entity_ranks, head_index, rel_type, targets=tail_index, exclude=exclude
        )

    @torch.no_grad()
    def top_tails(
        self, head_index: Tensor, rel_type: Tensor, count: int, *, exclude: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The likeliest tails of each query, best first. `[Q, N]` is never held.

        Args:
            head_index: `[Q]`.
            rel_type: `[Q]`.
            count: how many to find, at most N.
            exclude: as in `rank_tails`.

        Returns:
            Their scores and their indices, both `[Q, count]`. Where too few entities remain, the
                rest have score -inf and index -1.

        Examples:
            >>> model, zero = nn.RotH(3, 1, 4), torch.tensor([0])
            >>> model.tail_bias.weight.data = torch.tensor([[1.0], [2.0], [3.0]])
            >>> scores, tails = model.top_tails(zero, zero, 2)
            >>> tails
            tensor([[2, 1]])
        """
        self._check_batch(head_index=head_index, rel_type=rel_type)
        op = partial(ops.top_entities, count=count)
        tails, scores = self._against_tails(op, head_index, rel_type, exclude=exclude)
        return self._as_result(scores + self.head_bias(head_index)), tails

    def test(
        self,
        head_index: Tensor,
        rel_type: Tensor,
        tail_index: Tensor,
        batch_size: int,
        k: int = 10,
        log: bool = True,
    ) -> tuple[float, float, float]:
        """PyG's metrics of the tails, unfiltered, from `rank_tails`.

        Args:
            head_index: `[Q]`.
            rel_type: `[Q]`.
            tail_index: `[Q]`.
            batch_size: how many triples are ranked at a time.
            k: the k of Hits@k.
            log: show a progress bar.

        Returns:
            The mean rank, which PyG counts from 0, the mean reciprocal rank, and Hits@k.

        Examples:
            >>> model, zero = nn.RotH(3, 1, 4), torch.tensor([0])
            >>> model.tail_bias.weight.data = torch.tensor([[2.0], [1.0], [3.0]])
            >>> model.test(zero, zero, zero, batch_size=100, k=1, log=False)
            (1.0, 0.5, 0.0)
        """
        self._check_batch(head_index=head_index, rel_type=rel_type, tail_index=tail_index)
        if not len(head_index):
            raise ValueError("test needs at least one triple")
        size = as_count("batch_size", batch_size)
        batches = zip(*(x.split(size) for x in (head_index, rel_type, tail_index)), strict=True)
        parts = [self.rank_tails(*batch) for batch in tqdm(list(batches), disable=not log)]
        ranks = torch.cat(parts).cpu().double()
        metrics = ranks - 1, 1 / ranks, (ranks <= k).double()
        mean_rank, reciprocal_rank, hits = (float(values.mean()) for values in metrics)
        return mean_rank, reciprocal_rank, hits

    def curvatures(self) -> Tensor:
        """The curvature `k` of each relation, `[num_relations]`.

        Examples:
            >>> nn.RotH(5, 2, 4, curvature=-0.5).curvatures().detach()
            tensor([-0.5000, -0.5000])
        """
        weight = self.rel_emb.weight
        k = self._curvature_of(torch.arange(self.num_relations, device=weight.device))
        return k[:, 0] if isinstance(k, Tensor) else widened(weight).new_full(weight.shape[:1], k)

    def _as_width(self, hidden_channels: int) -> int:
        return as_size("hidden_channels", hidden_channels, "width")

    def _query_points(self, heads: Tensor, relation: Relation, k: Tensor | float) -> Tensor:
        """The points to which the relations move the heads, which are tangent vectors."""
        raise NotImplementedError

    def _tail_vectors(self, tails: Tensor, relation: Relation, k: Tensor | float) -> Tensor:
        """The tangent vectors of the points that the queries are compared with."""
        return tails

    def _moves_tails(self) -> bool:
        """Whether `_tail_vectors` depends on the relation."""
        return False

    def _look_up(self, rel_type: Tensor) -> tuple[Relation, Tensor | float]:
        return self._relation(rel_type), self._curvature_of(rel_type)

    def _relation(self, rel_type: Tensor) -> Relation:
        names = "rel_emb", *self._relation_tables
        return {name: widened(getattr(self, name)(rel_type)) for name in names}

    def _curvature_of(self, rel_type: Tensor) -> Tensor | float:
        if self.k is not None:
            return self.k
        return -F.softplus(widened(self.rel_curvature(rel_type)))

    def _entity_vectors(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Looks up the vectors of two sets of entities.

        One lookup serves both, since the dense gradient of each is as large as the table.
        """
        rows = widened(self.node_emb(torch.cat([first.flatten(), second.flatten()])))
        of_first, of_second = rows.split([first.numel(), second.numel()])
        width = self.hidden_channels
        return of_first.view(*first.shape, width), of_second.view(*second.shape, width)

    def _vectors_and_table(
        self, index: Tensor, entities: Tensor | None, bias: Embedding
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The vectors at `index`, and the vectors and biases of `entities`, or of all for None."""
        if entities is None and not is_sharded(index) and _any_has_shards(self.node_emb, bias):
            # Under a `fully_shard` of its own, a table is whole only during its call.
            entities = torch.arange(self.num_nodes, device=index.device)
        if entities is not None:
            return *self._entity_vectors(index, entities), bias(entities).squeeze(1)
        bias(index[:0])  # torch's `prune` and `spectral_norm` make `weight` anew only in a call
        return widened(self.node_emb(index)), self.node_emb.weight, bias.weight.squeeze(1)

    def _against_tails(
        self,
        op: Callable[..., Any],
        head_index: Tensor,
        rel_type: Tensor,
        entities: Tensor | None = None,
        targets: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> Any:
        """Runs a fused op of the queries and the entities. It leaves out the heads' biases."""
        heads, table, bias = self._vectors_and_table(head_index, entities, self.tail_bias)
        relation, k = self._look_up(rel_type)
        queries = self._query_points(heads, relation, k)
        options = {"targets": targets, "exclude": exclude, "bias": bias}
        options = {name: x for name, x in options.items() if x is not None}
        if not self._moves_tails():
            return op(queries, table, k, **options)
        table = widened(table)

        def for_one_relation(rows: Tensor, relation: Relation, k: Tensor | float) -> Any:
            own = dict(options)
            if targets is not None:
                own["targets"] = targets[rows]
            if exclude is not None:
                own["exclude"] = exclusions_of(rows, exclude, len(queries))
            return op(queries[rows], self._tail_vectors(table, relation, k), k, **own)

        return by_relation(rel_type, self._look_up, for_one_relation)

    def _as_result(self, x: Tensor) -> Tensor:
        """Rounds a result to the model's dtype.

        A model in a half dtype computes in float32. Its scores are rounded, its losses not.
        """
        return x.to(self.node_emb.weight.dtype)

    def _check_indices(self, **indices: Tensor) -> None:
        """Checks the dtypes and ranges of the indices.

        Where reading an index would make a GPU wait, `Embedding` checks its range.
        """
        for name, index in indices.items():
            _checks.check_dense(name, index)
            if index.dtype not in (torch.int64, torch.int32):
                raise TypeError(f"{name} must have dtype int64 or int32, got {index.dtype}")
            _checks.check_device(name, index.device, "the model", self.rel_emb.weight)
            if _checks.is_readable(index):
                size = self.num_relations if name == "rel_type" else self.num_nodes
                _checks.check_index_range(name, index, size)

    def _check_batch(self, **indices: Tensor) -> None:
        """Checks the indices, and that they are vectors of one length."""
        self._check_indices(**indices)
        (first_name, first), *others = indices.items()
        _checks.check_shape(first_name, first, first.dim() == 1, "[count]")
        for name, index in others:
            expected = "[{}], as {} has"
            _checks.check_shape(
                name, index, index.shape == first.shape, expected, first.shape[0], first_name
            )


def _any_has_shards(*tables: Embedding) -> bool:
    return any_sharded([parameter for table in tables for parameter in table.parameters()])


def _check_broadcast(*indices: Tensor) -> None:
    shapes = [index.shape for index in indices]
    if shapes[0] == shapes[1] == shapes[2]:
        return
    try:
        torch.broadcast_shapes(*shapes)
    except RuntimeError:
        raise ValueError(
            "head_index, rel_type and tail_index must have shapes that broadcast, got "
            f"{', '.join(str(list(shape)) for shape in shapes)}"
        ) from None
