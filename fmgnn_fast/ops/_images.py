"""Convolution and pooling of images `[B, C, H, W]` whose pixels are points. Layers offer them.

A convolution maps the point that joins a window's pixels. Of that point it needs only the products
with the weights, which are torch's `conv2d`, and the norm, which is a sum over the window. So no
window is ever unfolded. Images may have any memory format, and results have their channels last.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast._torch_internals import conv2d_without_tf32
from fmgnn_fast.ops._arguments import Curvature, as_rows, curvature
from fmgnn_fast.ops._axes import to_vectors
from fmgnn_fast.ops._precision import is_autocast, matmuls_may_round, outside_autocast, widened
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._rows import row_op

Pair = tuple[int, int]  # along the height, and along the width

_LEAST_SQUARE = 1e-30  # under a root, it keeps the slope finite for a window of zeros


def poincare_conv2d(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    k: Curvature,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
) -> Tensor:
    """The linear layer of HNN++ on the β-concatenation of each window's points."""
    _check_convolution(x, weight, padding, dilation)
    count, channels, high, wide = map(int, weight.shape)
    k, beta = curvature(k, x), _beta(channels * high * wide) / _beta(channels)
    tangents = row_op("logmap0", pixels_last(x), k=k)
    window = stride, padding, dilation
    products = pixels_last(_conv2d(as_image(tangents), (beta * weight).to(x.dtype), *window))
    half_squares = widened(row_op("lorentz_space_rise", tangents, k=0.0))  # flat, it is ‖t‖²/2
    sums = _window_sums(half_squares, (high, wide), *window)
    # Of a window's tangent vector the kernel reads only the norm, so that alone stands for it.
    norms = (2 * beta**2 * sums + _LEAST_SQUARE).sqrt().to(x.dtype).unsqueeze(1)
    sizes = widened(weight).square().sum((1, 2, 3))
    offsets = sizes.new_zeros(count) if offsets is None else widened(offsets)
    rows = as_rows(products if products.dtype == x.dtype or x.itemsize > 2 else products.float())
    return as_image(RUN["plane_point"](norms, rows, sizes, offsets, k, "tangent").view_as(products))


def lorentz_conv2d(
    x: Tensor,
    weight: Tensor,
    time_weight: Tensor,
    bias: Tensor | None,
    k: Curvature,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
) -> Tensor:
    """A linear map of the point whose space coordinates are those of a window's pixels."""
    _check_convolution(x, weight, padding, dilation)
    _checks.check_floats(x=x, time_weight=time_weight)
    points, (high, wide) = pixels_last(x).contiguous(), map(int, weight.shape[2:])
    if bias is not None:
        _checks.check_floats(x=x, bias=bias)
        bias = bias.to(x.dtype)
    products = F.conv2d(as_image(points), weight.to(x.dtype), bias, stride, padding, dilation)
    products = pixels_last(products)
    # The squared norm follows from the rise, which is below the norm and so overflows no half.
    rise = widened(row_op("lorentz_space_rise", points, k=-1.0))
    squares = _window_sums(rise * (2 + rise), (high, wide), stride, padding, dilation)
    times = (squares - curvature(k, x).reciprocal().to(squares.dtype)).sqrt().to(products.dtype)
    out = torch.addr(as_rows(products), times, time_weight.to(products.dtype))
    return as_image(out.view_as(products))


def poincare_relu(x: Tensor, k: Curvature, dim: int) -> Tensor:
    """`expmap0(relu(logmap0(x)))`, for points along `dim`."""
    _checks.check_dense("x", x)
    return to_vectors(partial(row_op, "poincare_relu", k=k), x, dim=dim)


def poincare_max_pool2d(
    x: Tensor,
    k: Curvature,
    kernel_size: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair = (1, 1),
    ceil_mode: bool = False,
) -> Tensor:
    """`expmap0(max_pool2d(logmap0(x)))`."""
    check_image(x)
    if not ceil_mode:
        _check_window(x, kernel_size, padding, dilation)
    points = pixels_last(x).contiguous()
    tangents = as_image(row_op("logmap0", points, k=k))
    window = kernel_size, stride, padding, dilation, ceil_mode
    if not (_checks.is_traced() or _checks.is_transformed()):
        pooled = _MaxPool.apply(tangents, as_image(points.detach()), window)
    else:
        pooled = F.max_pool2d(tangents, *window)
    return as_image(row_op("expmap0", pixels_last(pooled), k=k))


class _MaxPool(torch.autograd.Function):
    """`max_pool2d`, which would keep its input just for its shape.

    This keeps `like` instead, a tensor of that shape that backward holds anyway.
    """

    @staticmethod
    def forward(ctx: Any, image: Tensor, like: Tensor, window: tuple[Any, ...]) -> Tensor:
        pooled, places = F.max_pool2d_with_indices(image, *window)
        ctx.window = window
        ctx.save_for_backward(like, places)
        return pooled

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [grads[0], *ctx.saved_tensors]
        if torch.is_grad_enabled():  # with the channels last, torch cannot batch its derivative
            tensors = [tensor.contiguous() for tensor in tensors]
        grad, like, places = tensors
        unpool = torch.ops.aten.max_pool2d_with_indices_backward.default
        return unpool(grad, like, *ctx.window, places), None, None


def mean_pool2d(
    mean_of: Callable[[Tensor], Tensor],
    x: Tensor,
    kernel_size: Pair | None,
    stride: Pair,
    padding: Pair,
) -> Tensor:
    """The mean of each window, or with None of each image. `mean_of` takes sets `[S, N, C]`."""
    check_image(x)
    points = pixels_last(x)
    if kernel_size is None:
        return as_image(mean_of(points.flatten(1, 2))[:, None, None])
    _check_window(x, kernel_size, padding, (1, 1))
    if any(padding):
        points = F.pad(points, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    windows = points.unfold(1, kernel_size[0], stride[0]).unfold(2, kernel_size[1], stride[1])
    sets = windows.movedim(3, -1).flatten(3, 4).flatten(0, 2)
    return as_image(mean_of(sets).view(windows.shape[:4]))


def pixels_last(image: Tensor) -> Tensor:
    """Views `[B, C, H, W]` as `[B, H, W, C]`."""
    return image.permute(0, 2, 3, 1)


def as_image(points: Tensor) -> Tensor:
    """The inverse of `pixels_last`."""
    return points.permute(0, 3, 1, 2)


def check_image(x: Tensor, channels: int | None = None) -> None:
    _checks.check_floats(x=x)
    fits = x.dim() == 4 and (channels is None or x.shape[1] == channels)
    _checks.check_shape("x", x, fits, "[B, {}, H, W]", "C" if channels is None else channels)


def _check_convolution(x: Tensor, weight: Tensor, padding: Pair, dilation: Pair) -> None:
    _checks.check_floats(x=x, weight=weight)
    check_image(x, weight.shape[1])
    _check_window(x, (weight.shape[2], weight.shape[3]), padding, dilation)


def _check_window(x: Tensor, kernel_size: Pair, padding: Pair, dilation: Pair) -> None:
    high, wide = (dilation[i] * (kernel_size[i] - 1) + 1 - 2 * padding[i] for i in range(2))
    fits = x.shape[2] >= high and x.shape[3] >= wide
    expected = "[B, C, H, W] with H >= {} and W >= {}, so that a window fits"
    _checks.check_shape("x", x, fits, expected, high, wide)


def _conv2d(x: Tensor, weight: Tensor, stride: Pair, padding: Pair, dilation: Pair) -> Tensor:
    """Rounds to TF32 only if a matmul would, since a product cancels near its plane."""
    if _checks.is_traced() or _checks.is_transformed() or matmuls_may_round() or is_autocast(x):
        return F.conv2d(x, weight, None, stride, padding, dilation)
    return conv2d_without_tf32(x, weight, (stride, padding, dilation))


def _window_sums(
    numbers: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair
) -> Tensor:
    """Sums a number for each pixel, `[B, H, W]`, over each window. The result is flat."""
    image = numbers.unsqueeze(1)
    if dilation == (1, 1) and 2 * padding[0] <= kernel_size[0] and 2 * padding[1] <= kernel_size[1]:
        return F.avg_pool2d(image, kernel_size, stride, padding, divisor_override=1).flatten()
    ones = image.new_ones(1, 1, *kernel_size)  # pooling is faster, but has no such windows
    return outside_autocast(_conv2d, image, ones, stride, padding, dilation).flatten()


def _beta(width: int) -> float:
    """B(width/2, 1/2), without the factor Γ(1/2) that all widths share."""
    return math.exp(math.lgamma(width / 2) - math.lgamma((width + 1) / 2))
