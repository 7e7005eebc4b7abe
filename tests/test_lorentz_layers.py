"""`LorentzLinear` and `LorentzBatchNorm`."""

import pytest
import torch
from torch.testing import assert_close

from fmgnn_fast import lorentz
from fmgnn_fast.nn import LorentzBatchNorm, LorentzLinear

K = -0.5


def points(*shape, dtype=torch.float64):
    torch.manual_seed(0)
    return torch.randn(shape, dtype=dtype)


def model():
    k = torch.nn.Parameter(torch.tensor(K))
    return torch.nn.Sequential(LorentzLinear(4, 6, curvature=k), LorentzBatchNorm(6, curvature=k))


def test_linear_acts_on_the_time_too():
    x, layer = points(2, 5, 4), LorentzLinear(4, 3, curvature=K).double()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    with_time = torch.cat([(x.square().sum(-1, keepdim=True) - 1 / K).sqrt(), x], -1)
    assert_close(layer(x), with_time @ layer.weight.T + layer.bias)


@pytest.mark.parametrize(
    ("length", "dtype", "bar"), [(1, torch.float64, 1e-7), (17, torch.float32, 0.02)]
)
def test_batch_norm_sets_the_centroid_and_the_spread(length, dtype, bar):
    """The points come in opposite pairs, whose centroid a change of scale leaves in place."""
    offsets, norm = points(20, 3), LorentzBatchNorm(3, curvature=K, eps=1e-9).to(dtype)
    offsets = torch.cat([offsets, -offsets])
    center = lorentz.expmap0(length * offsets.new_tensor([0.6, 0, -0.8]), K)
    norm.weight.data.fill_(0.5), norm.bias.data.fill_(0.25)
    out = norm(lorentz.translate(center, offsets, K).to(dtype).view(4, 10, 3)).view(40, 3)
    tangents = lorentz.logmap0(offsets, K)
    scaled = lorentz.expmap0(0.5 * tangents / tangents.norm(dim=1).mean(), K).to(dtype)
    expected = lorentz.translate(lorentz.expmap0(norm.bias, K), scaled, K)
    assert lorentz.dist(out, expected, K).max() < bar


def test_batch_norm_evaluates_with_its_running_averages():
    x, norm = points(30, 3) + 2, LorentzBatchNorm(3, curvature=K, momentum=0.5).double()
    assert_close(norm.eval()(x), x, rtol=1e-4, atol=0)
    for _ in range(40):
        trained = norm.train()(x)
    assert_close(norm.eval()(x[:1]), trained[:1])


def test_gradients_reach_every_parameter():
    layers, x = model().double(), points(5, 4).requires_grad_()
    names, values = zip(*layers.named_parameters(), strict=True)

    def call(x, *given):
        return torch.func.functional_call(layers, dict(zip(names, given, strict=True)), x)

    assert torch.autograd.gradcheck(call, (x, *values), fast_mode=True)


@pytest.mark.parametrize("how", ["autocast", "half"])
def test_layers_in_bfloat16(how):
    x, layers = points(50, 4, dtype=torch.float32), model()
    expected = layers(x)
    with torch.autocast("cpu", enabled=how == "autocast"):
        out = layers(x) if how == "autocast" else layers.bfloat16()(x.bfloat16())
    out.sum().backward()
    assert_close(out, expected.bfloat16(), rtol=0.03, atol=0.03)
    assert all(parameter.grad.isfinite().all() for parameter in layers.parameters())


@pytest.mark.slow
def test_a_block_compiles_whole():
    x, layers = points(9, 4, dtype=torch.float32), model()

    def loss(x):
        h, k = layers(x), layers[0].k
        return lorentz.contrastive_loss(h, lorentz.residual(h, lorentz.attention(h, h, h, k), k), k)

    outs = loss(x), torch.compile(loss, fullgraph=True, backend="aot_eager")(x)
    assert_close(*((out, torch.autograd.grad(out, list(layers.parameters()))) for out in outs))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: LorentzLinear(4, 3, curvature=1.0), "curvature must be below 0"),
        (lambda: LorentzLinear(4, 3)(torch.zeros(2, 5)), r"\[..., 4\], with no time"),
        (lambda: LorentzBatchNorm(3, eps=0), "eps must be"),
        (lambda: LorentzBatchNorm(3)(torch.zeros(1, 3)), "2 or more points"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()
