"""Pooling of images whose pixels are points of the ball, or of the hyperboloid."""

from torch import Tensor

from fmgnn_fast.lorentz._points import reflected
from fmgnn_fast.nn._hyperbolic import Hyperbolic, InBall
from fmgnn_fast.nn._lorentz import centroids
from fmgnn_fast.nn._windows import Size, as_pair
from fmgnn_fast.ops._arguments import curvature as as_tensor
from fmgnn_fast.ops._batch_norm import midpoints
from fmgnn_fast.ops._images import Pair, mean_pool2d, poincare_max_pool2d


def _window(kernel_size: Size, stride: Size | None, padding: Size) -> tuple[Pair, Pair, Pair]:
    size, margin = as_pair("kernel_size", kernel_size), as_pair("padding", padding, 0)
    if 2 * margin[0] > size[0] or 2 * margin[1] > size[1]:
        raise ValueError(f"padding must be at most half of kernel_size {size}, got {margin}")
    return size, size if stride is None else as_pair("stride", stride), margin


class _AvgPool2d(Hyperbolic):
    def __init__(
        self,
        kernel_size: Size | None = None,
        stride: Size | None = None,
        padding: Size = 0,
        *,
        curvature: float | Tensor = -1.0,
        learn_curvature: bool = False,
    ) -> None:
        super().__init__(curvature, learn_curvature)
        if kernel_size is None and (stride is not None or padding != 0):
            raise ValueError(
                "stride and padding need a kernel_size, or else the image is one window"
            )
        size, self.stride, self.padding = _window(
            1 if kernel_size is None else kernel_size, stride, padding
        )
        self.kernel_size = None if kernel_size is None else size

    def _means(self, sets: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return mean_pool2d(self._means, x, self.kernel_size, self.stride, self.padding)

    def extra_repr(self) -> str:
        window = f"{self.kernel_size}, stride={self.stride}, padding={self.padding}, "
        return window * (self.kernel_size is not None) + super().extra_repr()


class PoincareAvgPool2d(_AvgPool2d, InBall):
    """The `ops.midpoint` of each window of images `[B, C, H, W]` in a ball.

    Args:
        kernel_size: one number or two. None pools each whole image, to `[B, C, 1, 1]`.
        stride: by default `kernel_size`.
        padding: it counts, as points at the origin.
        curvature: at most 0.
        learn_curvature: train it, as the parameter `k`.

    Examples:
        >>> nn.PoincareAvgPool2d()(torch.tensor([[[[0.0, 0.8]]]]))
        tensor([[[[0.5000]]]])
    """

    def _means(self, sets: Tensor) -> Tensor:
        return midpoints(sets, self.k).to(sets.dtype).contiguous()


class LorentzAvgPool2d(_AvgPool2d):
    """The `lorentz.centroid` of each window of images `[B, C, H, W]` of space coordinates.

    Args:
        kernel_size: one number or two. None pools each whole image, to `[B, C, 1, 1]`.
        stride: by default `kernel_size`.
        padding: it counts, as points at the origin.
        curvature: below 0.
        learn_curvature: train it, as the parameter `k`.

    Examples:
        >>> x = torch.tensor([[[[1.0, 4.0, 0.0, 2.0]]]]).sinh()
        >>> nn.LorentzAvgPool2d((1, 2))(x).asinh()
        tensor([[[[2.5000, 1.0000]]]])
    """

    def _means(self, sets: Tensor) -> Tensor:
        return centroids(sets, as_tensor(reflected(self.k), sets)).to(sets.dtype).contiguous()


class PoincareMaxPool2d(InBall):
    """`expmap0(max_pool2d(logmap0(x)))` of images `[B, C, H, W]` in a ball, as in HypLL.

    On the hyperboloid, use `torch.nn.MaxPool2d` on the space coordinates.

    Args:
        kernel_size: one number or two, as in `torch.nn.MaxPool2d`.
        stride: by default `kernel_size`.
        padding: it never holds a maximum.
        dilation: one number or two.
        ceil_mode: keep the windows that reach past the end.
        curvature: at most 0.
        learn_curvature: train it, as the parameter `k`.

    Examples:
        >>> nn.PoincareMaxPool2d((1, 2))(torch.tensor([[[[0.5, -0.9, 0.1, 0.2]]]]))
        tensor([[[[0.5000, 0.2000]]]])
    """

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        ceil_mode: bool = False,
        curvature: float | Tensor = -1.0,
        learn_curvature: bool = False,
    ) -> None:
        super().__init__(curvature, learn_curvature)
        self.kernel_size, self.stride, self.padding = _window(kernel_size, stride, padding)
        self.dilation, self.ceil_mode = as_pair("dilation", dilation), ceil_mode

    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return poincare_max_pool2d(x, self.k, *window, self.ceil_mode)

    def extra_repr(self) -> str:
        window = f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"
        return f"{window}, dilation={self.dilation}, {super().extra_repr()}"
