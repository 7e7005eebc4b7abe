"""Networks on images, against their flat twins: HypLL's ConvNet, and a Lorentz ResNet-18."""

import itertools
from functools import partial

import pytest
import torch
from harness.comparison import Comparison, Contender, memory_within, on_backends, time_within
from torch import nn as flat

from fmgnn_fast import nn, use_backend

CLASSES = 10


def images(batch, plan):
    torch.manual_seed(0)
    shape = (2, 3, 8, 8) if plan.tiny else (batch * (8 if plan.on_gpu else 1), 3, 32, 32)
    return 0.5 * torch.randn(shape, device=plan.device)


def both_passes(make, x, memory_format=torch.channels_last, logits=flat.Module.__call__):
    """The call returns the loss, and the norm of the first parameter's gradient.

    Its entries would differ between contenders, since a rounding can change a window's maximum.
    """
    torch.manual_seed(0)
    model = make().to(x.device, memory_format=memory_format)
    x, labels = x.contiguous(memory_format=memory_format), torch.arange(len(x), device=x.device)

    def call():
        loss = flat.functional.cross_entropy(logits(model, x), labels % CLASSES)
        loss.backward()
        first = next(model.parameters()).grad.norm()
        model.zero_grad()
        return loss.detach(), first

    return call


def parity_check(build, x):
    """Holds the whole network to the reference, on the corners of two images."""

    def check():
        small = x[:2, :, :8, :8]
        with use_backend("reference"):
            expected = build(small)()
        for found, right in zip(build(small)(), expected, strict=True):
            assert abs(found / right - 1) < 1e-3

    return check


def flat_twins(make, x):
    """In both memory formats. A target is held to the better one."""
    formats = {"channels last": torch.channels_last, "channels first": torch.contiguous_format}
    return [
        Contender(f"flat, {name}", "torch", partial(both_passes, make, x, one), same=False)
        for name, one in formats.items()
    ]


def convnet(conv, norm, relu, pool, flatten, linear, side, pooling):
    """Three blocks of convolution, norm and ReLU, and a linear head on an eighth of the side."""
    layers, pools = [], {"in each block": (2, 2, 2), "at the end": (1, 1, 8)}[pooling]
    for (wide_in, wide_out), size in zip(itertools.pairwise((3, 16, 32, 64)), pools, strict=True):
        layers += conv(wide_in, wide_out, 3, padding=1), norm(wide_out), relu()
        layers += [pool(size)] * (size > 1)
    return flat.Sequential(*layers, flatten(), linear(64 * (side // 8) ** 2, CLASSES))


@pytest.mark.parametrize("mean", ["midpoint", "frechet"])
@pytest.mark.parametrize(
    "pooling", ["in each block", pytest.param("at the end", marks=pytest.mark.long)]
)
def test_hypll_convnet(compare, plan, mean, pooling):
    pytest.importorskip("hypll")
    import hypll.nn
    from hypll.manifolds import poincare_ball
    from hypll.tensors import TangentTensor

    import fmgnn_fast.hypll.nn

    x = images(32, plan)

    def hyperbolic(layers, ball_class, x):
        ball = ball_class(poincare_ball.Curvature())
        on_ball = [layers.HConvolution2d, layers.HBatchNorm2d, layers.HReLU, layers.HMaxPool2d]
        conv, norm, relu, pool, linear = (
            partial(f, manifold=ball) for f in (*on_ball, layers.HLinear)
        )
        norm = partial(norm, use_midpoint=mean == "midpoint")

        def logits(model, x):
            return model(ball.expmap(TangentTensor(x, manifold=ball, man_dim=1))).tensor

        make = partial(
            convnet, conv, norm, relu, pool, layers.HFlatten, linear, x.shape[-1], pooling
        )
        return both_passes(make, x, torch.contiguous_format, logits)

    relu = partial(flat.ReLU, inplace=True)
    layers = flat.Conv2d, flat.BatchNorm2d, relu, flat.MaxPool2d, flat.Flatten, flat.Linear
    ball = fmgnn_fast.hypll.PoincareBall
    ours = partial(hyperbolic, fmgnn_fast.hypll.nn, ball)
    contenders = [
        *on_backends(plan.backends("plane_point"), partial(ours, x)),
        *flat_twins(partial(convnet, *layers, x.shape[-1], pooling), x),
        Contender("HypLL's layers, our ball", "eager", partial(hyperbolic, hypll.nn, ball, x)),
        Contender("HypLL", "eager", partial(hyperbolic, hypll.nn, poincare_ball.PoincareBall, x)),
    ]
    about = f"A HypLL ConvNet, {mean} norm, pooling {pooling}: both passes on {list(x.shape)}"
    targets = [time_within(3.5, "torch")]
    if mean == "midpoint":
        targets = [time_within(2.5, "torch"), memory_within(2.5, "torch")]
    compare(Comparison(about, parity_check(ours, x), contenders, [x], targets))


class Block(flat.Module):
    def __init__(self, unit, relu, wide_in, wide_out):
        super().__init__()
        stride = 1 if wide_in == wide_out else 2
        first, second = unit(wide_in, wide_out, 3, stride), unit(wide_out, wide_out, 3, 1)
        self.main = flat.Sequential(first, relu(), second)
        self.skip = flat.Identity() if stride == 1 else unit(wide_in, wide_out, 1, stride)

    def forward(self, x):
        return (self.main(x) + self.skip(x)).relu_()


def resnet(widths, conv, norm, relu, pool, head):
    """As for CIFAR: the stem keeps the image's size."""

    def unit(wide_in, wide_out, size, stride):
        layer = conv(wide_in, wide_out, size, stride, size // 2, bias=False)
        return flat.Sequential(layer, norm(wide_out))

    blocks = [Block(unit, relu, *pair) for pair in itertools.pairwise(widths)]
    end = pool(), flat.Flatten(), head(widths[-1], CLASSES)
    return flat.Sequential(unit(3, widths[0], 3, 1), relu(), *blocks, *end)


def test_lorentz_resnet18(compare, plan):
    x = images(16, plan)
    make = partial(resnet, (4, 8) if plan.tiny else (64, 64, 64, 128, 128, 256, 256, 512, 512))
    head = partial(nn.HyperbolicMLR, form="lorentz")
    layers = nn.LorentzConv2d, nn.LorentzBatchNorm2d, flat.ReLU, nn.LorentzAvgPool2d, head
    ours = partial(both_passes, partial(make, *layers))
    relu, pool = partial(flat.ReLU, inplace=True), partial(flat.AdaptiveAvgPool2d, 1)
    contenders = [
        *on_backends(plan.backends("lorentz_recenter"), partial(ours, x)),
        *flat_twins(partial(make, flat.Conv2d, flat.BatchNorm2d, relu, pool, flat.Linear), x),
    ]
    about = f"A Lorentz ResNet-18, forward and backward, on {list(x.shape)}"
    targets = [time_within(1.5, "torch"), memory_within(2, "torch")]
    compare(Comparison(about, parity_check(ours, x), contenders, [x], targets))
