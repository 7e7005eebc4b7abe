"""`hypll.nn` on the kernels, with its names, arguments, numbers and state dicts.

The layers here subclass HypLL's, and are fused on a Poincaré ball, HypLL's or ours. On any other
manifold, such as the Euclidean one or a ball with maps of its own, they run as they do in HypLL.
`ChangeManifold`, `HEmbedding`, `HFlatten` and `TangentSequential` are HypLL's own classes, which
only call the manifold.
"""

from typing import Any

import torch
from hypll import nn
from hypll.manifolds import Manifold
from hypll.nn import ChangeManifold, HEmbedding, HFlatten, TangentSequential
from hypll.tensors import ManifoldTensor
from hypll.utils.layer_utils import check_if_man_dims_match, check_if_manifolds_match
from torch import Tensor
from torch.nn import Parameter

from fmgnn_fast import _checks, ops
from fmgnn_fast._peers import Group, Peers, sharing_errors
from fmgnn_fast._shared_statistics import SharesStatistics
from fmgnn_fast.hypll._ball import is_plain_ball
from fmgnn_fast.hypll._images import Size, Window, convolve, scaled_tangents
from fmgnn_fast.ops._batch_norm import midpoints, poincare_batch_norm
from fmgnn_fast.ops._images import check_image, mean_pool2d, poincare_max_pool2d, poincare_relu
from fmgnn_fast.ops._planes import plane_logits
from fmgnn_fast.ops._rows import row_op

__all__ = [
    "ChangeManifold",
    "HAvgPool2d",
    "HBatchNorm",
    "HBatchNorm2d",
    "HConvolution2d",
    "HEmbedding",
    "HFlatten",
    "HLinear",
    "HMaxPool2d",
    "HReLU",
    "TangentSequential",
]


class _Weighted(torch.nn.Module):
    """A layer whose weights are a `ManifoldParameter`, a class on which torch's compiler crashes.

    So the compiler takes the tensor from that object's `__dict__`, which is a plain dict and
    follows every change of the object.
    """

    bias: Tensor | None
    _weights_name: str

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == self._weights_name and param is not None:
            self._weights_dict = vars(param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._weights_dict = vars(getattr(self, self._weights_name))  # a pickle holds only a copy

    def _weights(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return self._weights_dict["tensor"]
        return getattr(self, self._weights_name).tensor


class HLinear(_Weighted, nn.HLinear):
    """The Poincaré linear layer of HNN++ (Shimizu et al., 2021), on points `[..., in_features]`.

    Examples:
        >>> from hypll.manifolds.poincare_ball import Curvature
        >>> ball = fmgnn_fast.hypll.PoincareBall(Curvature())
        >>> HLinear(3, 5, ball)(ManifoldTensor(torch.zeros(2, 3), ball)).shape
        torch.Size([2, 5])
    """

    _weights_name = "z"

    def forward(self, x: ManifoldTensor) -> ManifoldTensor:
        if not _is_fused(self, x, man_dim=-1):
            return super().forward(x)
        out = plane_logits(x.tensor, self._weights(), self.bias, _k(self), to_point=True)
        return ManifoldTensor(out, self.manifold, x.man_dim)


class HConvolution2d(_Weighted, nn.HConvolution2d):
    """`HLinear` on the β-concatenation of each window of `[B, C, H, W]`, with none unfolded.

    Examples:
        >>> from hypll.manifolds.poincare_ball import Curvature
        >>> ball = fmgnn_fast.hypll.PoincareBall(Curvature())
        >>> HConvolution2d(3, 5, 3, ball)(ManifoldTensor(torch.zeros(2, 3, 8, 8), ball, 1)).shape
        torch.Size([2, 5, 6, 6])
    """

    kernel_size: Size
    padding: Size
    stride: Size
    _weights_name = "weights"

    def forward(self, x: ManifoldTensor) -> ManifoldTensor:
        if not _is_fused(self, x, man_dim=1):
            return super().forward(x)
        window = Window.of(self.kernel_size, 1, self.padding, self.stride)
        out = convolve(x.tensor, self._weights(), self.bias, _k(self), window)
        return ManifoldTensor(out, self.manifold, 1)


class HBatchNorm(SharesStatistics, nn.HBatchNorm):
    """Moves the mean of points `[N, features]` to `expmap0(bias)`, and sets their variance.

    As in HypLL, it takes the batch's own statistics in evaluation too (Lou et al., 2020).
    `fmgnn_fast.nn.utils.share_statistics` joins the batches of several processes in training.

    Examples:
        >>> from hypll.manifolds.poincare_ball import Curvature
        >>> ball = fmgnn_fast.hypll.PoincareBall(Curvature(1.0, constraining_strategy=torch.abs))
        >>> HBatchNorm(1, ball)(ManifoldTensor(torch.tensor([[0.1], [0.7]]), ball)).tensor.detach()
        tensor([[-0.4621],
                [ 0.4621]])
    """

    weight: Tensor
    bias: Tensor

    def _forward(self, x: ManifoldTensor, group: Group | None) -> ManifoldTensor:
        with sharing_errors(group):
            is_fused = _is_fused(self, x) and x.dim() == 2 and x.man_dim == 1
            if is_fused:
                _checks.check_floats(x=x.tensor)
                fits = x.tensor.shape[1] == self.features
                _checks.check_shape("x", x.tensor, fits, "[N, {}]", self.features)
        if not is_fused:
            return self._as_in_hypll(x, self._meet(group, x.tensor, man_dim=x.man_dim))
        k, mean = _k(self), "midpoint" if self.use_midpoint else "frechet"
        peers = self._meet(group, x.tensor, k, man_dim=1)
        out = poincare_batch_norm(x.tensor, self.weight, self.bias, k, peers, mean=mean)
        return ManifoldTensor(out, self.manifold, 1)

    def _as_in_hypll(self, x: ManifoldTensor, peers: Peers) -> ManifoldTensor:
        """A manifold's own mean takes all points at once, so each process gets the whole batch."""
        if peers.group is None:
            return nn.HBatchNorm.forward(self, x)
        whole = ManifoldTensor(peers.joined(x.tensor), self.manifold, x.man_dim)
        out = nn.HBatchNorm.forward(self, whole)
        return ManifoldTensor(out.tensor[peers.own_rows], self.manifold, out.man_dim)


class HBatchNorm2d(SharesStatistics, nn.HBatchNorm2d):
    """`HBatchNorm` over all pixels of `[B, features, H, W]`.

    Examples:
        >>> from hypll.manifolds.poincare_ball import Curvature
        >>> ball = fmgnn_fast.hypll.PoincareBall(Curvature())
        >>> HBatchNorm2d(3, ball)(ManifoldTensor(0.1 * torch.rand(2, 3, 8, 8), ball, 1)).shape
        torch.Size([2, 3, 8, 8])
    """

    def __init__(self, features: int, manifold: Manifold, use_midpoint: bool = False) -> None:
        super().__init__(features, manifold, use_midpoint)
        self.norm = HBatchNorm(features, manifold, use_midpoint)

    def _forward(self, x: ManifoldTensor, group: Group | None) -> ManifoldTensor:
        with sharing_errors(group):
            check_if_manifolds_match(self, x)
            check_image(x.tensor)
        return nn.HBatchNorm2d.forward(self, x)


class HReLU(nn.HReLU):
    """`expmap0(relu(logmap0(x)))`, in one pass.

    Examples:
        >>> from hypll.manifolds.poincare_ball import Curvature
        >>> ball = fmgnn_fast.hypll.PoincareBall(Curvature())
        >>> HReLU(ball)(ManifoldTensor(torch.tensor([[-0.5], [0.5]]), ball)).tensor
        tensor([[0.0000],
                [0.5000]])
    """

    def forward(self, input: ManifoldTensor) -> ManifoldTensor:
        if not _is_fused(self, input):
            return super().forward(input)
        out = poincare_relu(input.tensor, _k(self), input.man_dim - input.dim())
        return ManifoldTensor(out, self.manifold, input.man_dim)


class HMaxPool2d(nn.HMaxPool2d):
    """`expmap0(max_pool2d(logmap0(x)))`, for `[B, C, H, W]`.

    Examples:
        >>> from hypll.manifolds.poincare_ball import Curvature
        >>> ball = fmgnn_fast.hypll.PoincareBall(Curvature())
        >>> HMaxPool2d(2, ball)(ManifoldTensor(torch.zeros(2, 3, 8, 8), ball, 1)).shape
        torch.Size([2, 3, 4, 4])
    """

    def forward(self, input: ManifoldTensor) -> ManifoldTensor:
        is_image = input.dim() == 4 and input.man_dim == 1
        if not (_is_fused(self, input) and is_image) or self.return_indices:
            return super().forward(input)
        size, dilation, padding, stride = Window.of(
            self.kernel_size, self.dilation, self.padding, self.stride
        )
        out = poincare_max_pool2d(
            input.tensor, _k(self), size, stride, padding, dilation, self.ceil_mode
        )
        return ManifoldTensor(out, self.manifold, 1)


class HAvgPool2d(nn.HAvgPool2d):
    """The Fréchet mean, or the midpoint, over each window of `[B, C, H, W]`.

    As in HypLL, the points are not the pixels, but the pieces of their β-concatenation.

    Examples:
        >>> from hypll.manifolds.poincare_ball import Curvature
        >>> ball = fmgnn_fast.hypll.PoincareBall(Curvature())
        >>> HAvgPool2d(2, ball)(ManifoldTensor(torch.zeros(2, 3, 8, 8), ball, 1)).shape
        torch.Size([2, 3, 4, 4])
    """

    def forward(self, input: ManifoldTensor) -> ManifoldTensor:
        if not _is_fused(self, input, man_dim=1):
            return super().forward(input)
        check_image(input.tensor)
        k, window = _k(self), Window.of(self.kernel_size, 1, self.padding, self.stride)

        def mean_of(tangents: Tensor) -> Tensor:
            pieces = row_op("expmap0", tangents.flatten(1), k=k).view_as(tangents)
            if self.use_midpoint:
                return midpoints(pieces, k).to(pieces.dtype)
            return ops.frechet_mean(pieces, None, k)

        tangents = scaled_tangents(input.tensor, k, window.size)
        out = mean_pool2d(mean_of, tangents, window.size, window.stride, window.padding)
        return ManifoldTensor(out, self.manifold, 1)


def _is_fused(layer: torch.nn.Module, x: ManifoldTensor, man_dim: int | None = None) -> bool:
    """Makes HypLL's checks of the input, and says whether the layer's manifold is a plain ball."""
    check_if_manifolds_match(layer, x)
    if man_dim is not None:
        check_if_man_dims_match(layer, man_dim, x)
    return is_plain_ball(layer.manifold)


def _k(layer: Any) -> Tensor:
    return -layer.manifold.c()
