"""`LorentzLinear` and `LorentzBatchNorm`."""

import copy
import math

import pytest
import torch
from public_calls import LAYERS, OPS, answers, example
from torch.optim.swa_utils import update_bn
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


@pytest.mark.parametrize("spoiled", [math.inf, math.nan])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_passes_over_a_batch_that_overflowed(spoiled, momentum):
    batches, norms = points(3, 8, 3) + 1, [LorentzBatchNorm(3).double() for _ in range(2)]
    batches[1, 4, 0] = spoiled
    for norm, seen in zip(norms, (batches, batches[::2]), strict=True):
        norm.momentum = momentum
        for batch in seen:
            norm(batch)
    assert_close(*(norm.eval()(batches[0]) for norm in norms))


def test_running_averages_that_were_saved_as_nan_start_anew():
    norm, x = LorentzBatchNorm(3).double(), points(8, 3)
    norm.running_mean.fill_(math.nan), norm.running_distance.fill_(math.nan)
    assert_close(norm(x), norm.eval()(x))


@pytest.mark.parametrize("convert", [copy.deepcopy, torch.nn.SyncBatchNorm.convert_sync_batchnorm])
def test_update_bn_sets_the_averages_to_the_means_of_the_batches(convert):
    norm = convert(LorentzBatchNorm(3, curvature=K, momentum=0.3).double())
    for batches in (points(4, 8, 3) + 1).split(2):
        update_bn(batches, norm)
        centroids = lorentz.centroid(batches, None, K)
        assert_close(norm.running_mean, lorentz.logmap0(centroids, K).mean(0))
        assert_close(norm.running_distance, lorentz.dist(batches, centroids[:, None], K).mean())
    assert norm.momentum == 0.3
    assert [*norm.state_dict()] == ["weight", "bias", "running_mean", "running_distance"]


def test_batch_norm_tracks_under_transforms_as_in_a_loop():
    looped, mapped, batches = *(LorentzBatchNorm(3).double() for _ in range(2)), points(2, 8, 3)
    torch.vmap(torch.func.grad(lambda x: mapped(x).sum()))(batches)
    for batch in batches:
        looped(batch)
    assert_close(mapped.state_dict(), looped.state_dict())


def test_a_shared_curvature_trains_on_past_zero():
    """The distances to be learned are those of flat space."""
    x, layer = points(32, 4, dtype=torch.float32), LorentzLinear(4, 4, learn_curvature=True)
    flat, seen, optimizer = torch.cdist(x, x), [], torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        h = layer(x)
        loss = (lorentz.cdist(h, h, layer.k) - flat).square().mean()
        loss.backward()
        optimizer.step()
        seen.append(layer.k.item())
    assert max(seen) > 0
    assert loss < 0.01


@pytest.mark.parametrize("name", [n for n in OPS + LAYERS if "lorentz." in n or "Lorentz" in n])
def test_a_trained_curvature_above_zero_counts_as_its_negative(name):
    module, inputs = example(name)
    value, slope = answers(module, inputs, [module.k])
    module.k.detach().neg_()
    assert_close(answers(module, inputs, [module.k]), (value, -slope))
    with torch.no_grad():
        assert_close(module(*inputs), value)
    module.k.detach().zero_()
    assert all(x.isfinite().all() for x in answers(module, inputs))


@pytest.mark.parametrize("name", [n for n in LAYERS if n != "nn.FermiDiracDecoder"])
@pytest.mark.parametrize("k", [0.0, 0.01, 3.0])
@pytest.mark.pairwise
def test_every_layer_takes_a_curvature_that_has_passed_zero(name, k):
    module, inputs = example(name)
    for path, parameter in module.named_parameters():
        if path.endswith("k"):
            parameter.detach().fill_(k)
    assert all(x.isfinite().all() for x in answers(module, inputs))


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
