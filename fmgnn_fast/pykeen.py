"""RotH, AttH and MuRP for PyKEEN: pass one of these classes to its `pipeline` as the `model`."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

try:
    from pykeen.losses import BCEWithLogitsLoss
    from pykeen.models import Model
    from pykeen.nn import Representation
    from pykeen.regularizers import regularizer_resolver
    from pykeen.triples import KGInfo
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fmgnn_fast.pykeen needs PyKEEN: install the extra, fmgnn-fast[pykeen]", name="pykeen"
    ) from error

from fmgnn_fast import nn

__all__ = ["AttH", "MuRP", "RotH"]


class _Adapter(Model):
    """PyKEEN's `Model` around a model of `fmgnn_fast.nn`.

    It is no `ERModel`, whose interaction would broadcast the queries and all entities to
    `[Q, N, d]`.
    """

    _wrapped: ClassVar[type[nn.RotH | nn.AttH | nn.MuRP]]

    hpo_default: ClassVar[Mapping[str, Any]] = {
        "embedding_dim": {"type": int, "low": 16, "high": 256, "q": 16}
    }
    loss_default = BCEWithLogitsLoss
    loss_default_kwargs: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self,
        *,
        triples_factory: KGInfo,
        embedding_dim: int = 32,
        curvature: float = -1.0,
        learn_curvature: bool | None = None,
        init_std: float = 1e-3,
        regularizer: Any = None,
        regularizer_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(triples_factory=triples_factory, **kwargs)
        options: dict[str, Any] = {"curvature": curvature, "init_std": init_std}
        if learn_curvature is not None:
            options["learn_curvature"] = learn_curvature
        self.kge = self._wrapped(self.num_entities, self.num_relations, embedding_dim, **options)
        self.regularizer = regularizer_resolver.make_safe(regularizer, regularizer_kwargs)

    @property
    def entity_representations(self) -> list[Representation]:
        """The entities' tangent vectors, their biases as heads, and their biases as tails."""
        return [_Table(x) for x in (self.kge.node_emb, self.kge.head_bias, self.kge.tail_bias)]

    @property
    def relation_representations(self) -> list[Representation]:
        """The relations' tables, starting with their translations."""
        return [_Table(x) for name, x in self.kge.named_children() if name.startswith("rel_")]

    def score_hrt(self, hrt_batch: Tensor, *, mode: str | None = None) -> Tensor:
        """The scores `[Q, 1]` of triples `[Q, 3]`."""
        self._begin(mode, hrt_batch[:, ::2])
        return self.kge(*hrt_batch.unbind(1))[:, None]

    def score_t(
        self,
        hr_batch: Tensor,
        *,
        slice_size: int | None = None,
        mode: str | None = None,
        tails: Tensor | None = None,
    ) -> Tensor:
        """The scores of all entities, or of `tails`, for heads and relations `[Q, 2]`."""
        self._begin(mode, hr_batch[:, 0])
        if tails is None or tails.dim() == 1:  # the kernel holds only its result, so needs no slice
            return self.kge.score_tails(*hr_batch.unbind(1), candidates=tails)
        heads, relations = hr_batch.split(1, 1)
        return _in_slices(lambda some: self.kge(heads, relations, some), tails, slice_size)

    def score_h(
        self,
        rt_batch: Tensor,
        *,
        slice_size: int | None = None,
        mode: str | None = None,
        heads: Tensor | None = None,
    ) -> Tensor:
        """The scores of all entities, or of `heads`, for relations and tails `[Q, 2]`."""
        self._begin(mode, rt_batch[:, 1])
        if heads is None or heads.dim() == 1:
            return self.kge.score_heads(*rt_batch.unbind(1), candidates=heads)
        relations, tails = rt_batch.split(1, 1)
        return _in_slices(lambda some: self.kge(some, relations, tails), heads, slice_size)

    def score_r(
        self,
        ht_batch: Tensor,
        *,
        slice_size: int | None = None,
        mode: str | None = None,
        relations: Tensor | None = None,
    ) -> Tensor:
        """The scores of all relations, or of `relations`, for heads and tails `[Q, 2]`."""
        self._begin(mode, ht_batch)
        if relations is None:
            relations = torch.arange(self.num_relations, device=ht_batch.device)
        heads, tails = ht_batch.split(1, 1)
        return _in_slices(lambda some: self.kge(heads, some, tails), relations, slice_size)

    def collect_regularization_term(self) -> Tensor:
        """The penalty on the entities that were scored since the last call."""
        if self.regularizer is None:
            return self.kge.node_emb.weight.new_zeros(())
        return self.regularizer.pop_regularization_term()

    def _reset_parameters_(self) -> None:
        self.kge.reset_parameters()
        if self.regularizer is not None:
            self.regularizer.reset()

    def _get_entity_len(self, *, mode: str | None) -> int:
        if mode is not None:
            raise ValueError(f"{type(self).__name__} has no inductive mode, got mode={mode!r}")
        return self.num_entities

    def _begin(self, mode: str | None, entities: Tensor) -> None:
        """Refuses an inductive mode, and shows the batch's entities to the regulariser."""
        self._get_entity_len(mode=mode)
        if self.regularizer is not None and self.training:
            self.regularizer.update(self.kge.node_emb(entities.flatten()))


class _Table(Representation):
    """An `Embedding` of the wrapped model, in the form in which PyKEEN's users read one."""

    def __init__(self, table: Any) -> None:
        super().__init__(max_id=table.num_embeddings, shape=table.embedding_dim, unique=False)
        self.table = table

    def _plain_forward(self, indices: Tensor | None = None) -> Tensor:
        return self.table.weight if indices is None else self.table(indices)


def _in_slices(score: Callable[[Tensor], Tensor], ids: Tensor, size: int | None) -> Tensor:
    return torch.cat([score(some) for some in ids.split(size, -1)], -1) if size else score(ids)


class RotH(_Adapter):
    """`fmgnn_fast.nn.RotH` as a model of PyKEEN, which holds it as its attribute `kge`.

    It trains under sLCWA and LCWA, and scores all entities on the fused kernel. Heads are ranked
    faster with `create_inverse_triples=True`, which is also how the published models were trained.

    Args:
        triples_factory: the training triples, which `pipeline` passes.
        embedding_dim: the width of a vector, an even number.
        curvature: at most 0. At 0 the model is its flat twin.
        learn_curvature: train one for each relation. None means yes, except in `MuRP`.
        init_std: the standard deviation with which the tangent vectors start.
        regularizer: one of PyKEEN's, for the tangent vectors of the entities in each batch.
        regularizer_kwargs: its arguments.
        **kwargs: those of PyKEEN's `Model`, such as `loss` and `random_seed`.

    Examples:
        >>> from pykeen.datasets import Nations
        >>> from pykeen.pipeline import pipeline
        >>> from fmgnn_fast.pykeen import RotH
        >>> result = pipeline(
        ...     dataset=Nations(create_inverse_triples=True),
        ...     model=RotH,
        ...     training_loop="lcwa",
        ...     loss="crossentropy",
        ...     optimizer_kwargs={"lr": 0.05},
        ...     epochs=5,
        ...     random_seed=0,
        ...     use_tqdm=False,
        ... )
        >>> result.get_metric("hits@10") > 0.9
        True
    """

    _wrapped = nn.RotH


class AttH(_Adapter):
    """`fmgnn_fast.nn.AttH` as a model of PyKEEN. The arguments are those of `RotH`.

    Examples:
        >>> from pykeen.datasets import Nations
        >>> from fmgnn_fast.pykeen import AttH
        >>> model = AttH(triples_factory=Nations().training, random_seed=0)
        >>> model.predict_t(torch.tensor([[0, 1]])).shape
        torch.Size([1, 14])
    """

    _wrapped = nn.AttH


class MuRP(_Adapter):
    """`fmgnn_fast.nn.MuRP` as a model of PyKEEN. The arguments are those of `RotH`.

    Examples:
        >>> from pykeen.datasets import Nations
        >>> from fmgnn_fast.pykeen import MuRP
        >>> model = MuRP(triples_factory=Nations().training, embedding_dim=5, random_seed=0)
        >>> model.entity_representations[0]().shape
        torch.Size([14, 5])
    """

    _wrapped = nn.MuRP
