"""HypLL's windows on an image: each is one point, the β-concatenation of its pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypll.manifolds import Manifold
from hypll.tensors import ManifoldTensor
from hypll.utils.math import beta_func
from torch import Tensor

from fmgnn_fast.ops._images import Pair, as_image, pixels_last, poincare_conv2d
from fmgnn_fast.ops._rows import row_op

Size = int | Sequence[int]  # one for both axes, or the height's and the width's


class Window(NamedTuple):
    """The arguments of `unfold`, in its order."""

    size: Pair
    dilation: Pair
    padding: Pair
    stride: Pair

    @classmethod
    def of(cls, size: Size, dilation: Size, padding: Size, stride: Size) -> "Window":
        return cls(_pair(size), _pair(dilation), _pair(padding), _pair(stride))


def _pair(size: Size) -> Pair:
    sizes = size if isinstance(size, Sequence) else [size]
    high, wide = [*sizes, *sizes] if len(sizes) == 1 else sizes  # as torch's pooling reads them
    return high, wide


def convolve(image: Tensor, z: Tensor, bias: Tensor | None, k: Tensor, window: Window) -> Tensor:
    """HypLL's convolution, whose weights `z` are `[C kh kw, out]`."""
    weight = z.T.unflatten(1, (-1, *window.size))
    return poincare_conv2d(image, weight, bias, k, window.stride, window.padding, window.dilation)


def scaled_tangents(image: Tensor, k: Tensor, size: Pair) -> Tensor:
    """The image of tangent vectors whose windows of this size `expmap0` takes to their points."""
    half = image.shape[1] / 2
    factor = beta_func(half * size[0] * size[1], 0.5) / beta_func(half, 0.5)
    return as_image(factor * row_op("logmap0", pixels_last(image), k=k))


class Unfolded(ManifoldTensor):
    """The result of `unfold`, `[B, C kh kw, L]`, whose `tensor` is made when it is first read.

    HypLL's own convolution passes it straight to `fully_connected`, which needs only the image.
    """

    def __init__(self, image: Tensor, manifold: Manifold, k: Tensor, window: Window) -> None:
        self.manifold, self.man_dim, self.window = manifold, 1, window
        # The copy keeps a later change of the image out of the result.
        copy = pixels_last(image).clone(memory_format=torch.contiguous_format)
        self.image, self.k = as_image(copy), k
        self.points: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        if self.points is None:
            with torch.enable_grad():  # a first look under `no_grad` must not cut the graph
                tangents = scaled_tangents(self.image, self.k, self.window.size)
                self.points = row_op("expmap0", F.unfold(tangents, *self.window).mT, k=self.k).mT
        return self.points

    @tensor.setter
    def tensor(self, points: Tensor) -> None:
        self.points = points
