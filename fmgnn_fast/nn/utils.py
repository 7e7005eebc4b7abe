"""Parts of this library's layers that serve in a layer of your own, or in several processes."""

from typing import TypeVar

import torch
from torch import Tensor

from fmgnn_fast._peers import Group
from fmgnn_fast._shared_statistics import Membership, SharesStatistics
from fmgnn_fast.nn._base import check_features
from fmgnn_fast.nn._memo import freeze
from fmgnn_fast.nn._sparse import SparseProduct, with_values
from fmgnn_fast.ops._edge_sums import at_ends, sums_at
from fmgnn_fast.ops._linear import linear

__all__ = [
    "FeatureProduct",
    "at_ends",
    "freeze_pattern",
    "share_statistics",
    "sums_at",
    "unsqueeze_scalars",
]

Model = TypeVar("Model", bound=torch.nn.Module)


class FeatureProduct(torch.nn.Module):
    """`x Wᵀ` for node features that are dense or sparse CSR. It has no parameters of its own.

    For sparse features it keeps the transposed pattern for as long as the pattern stays the same,
    where `torch.sparse.mm` would transpose them in every backward pass.

    Examples:
        >>> import torch
        >>> from fmgnn_fast.nn.utils import FeatureProduct
        >>> words = torch.tensor([[0.0, 2.0], [-1.0, 0.0]]).to_sparse_csr()
        >>> FeatureProduct()(words, torch.tensor([[1.0, 10.0]])).tolist()
        [[20.0], [-1.0]]
    """

    def __init__(self) -> None:
        super().__init__()
        self._sparse_product = SparseProduct()

    def forward(self, x: Tensor, weight: Tensor, *, relu_first: bool = False) -> Tensor:
        """Returns `[N, out]`.

        Args:
            x: `[N, in]`, dense or sparse CSR.
            weight: `[out, in]`.
            relu_first: multiply `relu(x)`. On the CPU's kernel that takes no memory of its own.
        """
        check_features(x)
        if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
            raise ValueError(
                f"weight must have shape [out, {x.shape[-1]}], got {list(weight.shape)}"
            )
        if x.layout == torch.strided:
            return linear(x, weight, relu_first)
        return self._sparse_product(with_values(x, x.values().relu()) if relu_first else x, weight)


def freeze_pattern(x: Tensor) -> None:
    """Promises that the positions of the entries of the sparse CSR features `x` will not change.

    On a GPU the layers cannot compare a pattern with the last one without a wait, so they
    transpose it in every call. After this promise they do so once. The values may still change.

    Examples:
        >>> import torch
        >>> from fmgnn_fast.nn.utils import freeze_pattern
        >>> freeze_pattern(torch.eye(3).to_sparse_csr())
    """
    if x.layout != torch.sparse_csr:
        raise TypeError(f"x must be sparse CSR (see to_sparse_csr), got {x.layout}")
    freeze(x.crow_indices(), x.col_indices())


def share_statistics(model: Model, group: Group | None = None) -> Model:
    """Makes this library's batch norms in a model take their statistics over several processes.

    In training, each then acts as on the joined batch of the group, whose processes may give any
    number of rows, or none. All must call it, and all must run its backward pass. In evaluation,
    or with no other process, it works alone. The state dict stays as it is.

    Args:
        model: is changed in place, and returned. torch's own batch norms in it are left alone.
        group: a process group. By default it is that of all processes.

    Examples:
        >>> from fmgnn_fast.nn.utils import share_statistics
        >>> model = share_statistics(nn.FMGNN(16, 8, 2, norm="batch"))
    """
    _check_module(model)
    membership = Membership(group)
    for layer in model.modules():
        if isinstance(layer, SharesStatistics):
            layer._membership = membership
    return model


def unsqueeze_scalars(model: Model) -> Model:
    """Gives each 0-dim parameter of a model the shape `[1]`, since `fully_shard` takes none.

    Those are the learned curvatures of layers, the weights of the hyperbolic batch norms, and the
    curvatures of geoopt's manifolds. A state dict with the new shapes loads into either model.

    Args:
        model: is changed in place, and returned. Load its weights first, and make its optimiser
            afterwards.

    Examples:
        >>> from fmgnn_fast.nn.utils import unsqueeze_scalars
        >>> unsqueeze_scalars(nn.LorentzBatchNorm(4)).weight.shape
        torch.Size([1])
    """
    _check_module(model)
    for parameter in model.parameters():
        if not torch.nn.parameter.is_lazy(parameter) and parameter.dim() == 0:
            parameter.grad = None
            parameter.data = parameter.data[None]
    return model


def _check_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a module, got {type(model).__name__}")
