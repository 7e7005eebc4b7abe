"""Convolutions of images whose pixels are points of the ball, or of the hyperboloid."""

import torch
from torch import Tensor
from torch.nn import Parameter

from fmgnn_fast.limits import as_size
from fmgnn_fast.lorentz._points import curved
from fmgnn_fast.nn._hyperbolic import Hyperbolic, InBall
from fmgnn_fast.nn._windows import Size, as_padding, as_pair
from fmgnn_fast.ops._images import lorentz_conv2d, poincare_conv2d


class _Conv2d(Hyperbolic):
    _weighs_time = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        *,
        curvature: float | Tensor = -1.0,
        learn_curvature: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__(curvature, learn_curvature)
        self.in_channels = as_size("in_channels", in_channels, "width")
        self.out_channels = as_size("out_channels", out_channels, "width")
        self.kernel_size = as_pair("kernel_size", kernel_size)
        self.stride, self.dilation = as_pair("stride", stride), as_pair("dilation", dilation)
        self.padding = as_padding(padding, self.kernel_size, self.stride, self.dilation)
        self.weight = Parameter(torch.empty(self.out_channels, self.in_channels, *self.kernel_size))
        if self._weighs_time:
            self.time_weight = Parameter(torch.empty(self.out_channels))
        self.bias = Parameter(torch.empty(self.out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, "
            f"{super().extra_repr()}"
        )


class PoincareConv2d(_Conv2d, InBall):
    """The convolution of Shimizu et al. (2021) and HypLL, on images `[B, in, H, W]` in a ball.

    It is `PoincareLinear` on the point `expmap0(β t)`. There t joins the `logmap0` of a window's n
    pixels, and `β = B(n·in/2, 1/2)/B(in/2, 1/2)` keeps it about as long as one of them. Padding
    lies at the origin. The result is `[B, out, H', W']`, in the dtype of the input.

    Args:
        in_channels: the width of a pixel.
        out_channels: the width of a pixel of the result.
        kernel_size: one number or two, as in `torch.nn.Conv2d`.
        stride: likewise.
        padding: likewise, or `"valid"` or `"same"`.
        dilation: one number or two.
        curvature: at most 0.
        learn_curvature: train it, as the parameter `k`.
        bias: without it, every plane passes through the origin.

    Examples:
        >>> pixels = ops.expmap0(torch.randn(2, 8, 8, 3), -1.0)
        >>> out = nn.PoincareConv2d(3, 16, 3, stride=2, padding=1)(pixels.movedim(-1, 1))
        >>> out.shape, bool(out.norm(dim=1).max() < 1)
        (torch.Size([2, 16, 4, 4]), True)
    """

    def reset_parameters(self) -> None:
        super().reset_parameters()
        # Near the origin the result is 2 <β t, weight>, which is then as long as a pixel.
        torch.nn.init.normal_(self.weight, std=0.5 * self.out_channels**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return poincare_conv2d(x, self.weight, self.bias, self.k, *window)


class LorentzConv2d(_Conv2d):
    """The convolution of Bdeir et al. (2024), on images `[B, in, H, W]` of space coordinates.

    It is `LorentzLinear` on the point whose space coordinates s are those of a window's pixels:

        conv2d(x, weight, bias) + time_weight √(‖s‖² - 1/k)

    Padding lies at the origin. The result is `[B, out, H', W']`.

    Args:
        in_channels: the number of space coordinates of a pixel.
        out_channels: the number of space coordinates of a pixel of the result.
        kernel_size: one number or two, as in `torch.nn.Conv2d`.
        stride: likewise.
        padding: likewise, or `"valid"` or `"same"`.
        dilation: one number or two.
        curvature: below 0.
        learn_curvature: train it, as the parameter `k`. It then counts as at most -1e-6, which
            keeps the time finite.
        bias: whether there is one.

    Examples:
        The time's weights start at 0, so the layer starts as a flat one.

        >>> conv, x = nn.LorentzConv2d(3, 16, 3), torch.randn(2, 3, 8, 8)
        >>> torch.allclose(conv(x), torch.conv2d(x, conv.weight), atol=1e-5)
        True
    """

    _weighs_time = True

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.kaiming_uniform_(self.weight, 5**0.5)  # as in `torch.nn.Conv2d`
        torch.nn.init.zeros_(self.time_weight)  # the time is as large as all else together

    def forward(self, x: Tensor) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return lorentz_conv2d(x, self.weight, self.time_weight, self.bias, curved(self.k), *window)
