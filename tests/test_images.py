"""The layers on images, against their definitions by unfolding and by the public maps."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from judge import assert_parity, each_dtype, heavy
from public_calls import answers
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close

from fmgnn_fast import _torch_internals, lorentz, nn, ops, use_backend
from fmgnn_fast.diagnostics.parity import build
from fmgnn_fast.ops._batch_norm import point_sums
from fmgnn_fast.ops._planes import plane_logits

K, F32, F64 = -0.7, torch.float32, torch.float64
compiled = pytest.mark.compiled(slow=True)
on_the_cpu = pytest.mark.only("reference", "cpu")
LAYERS = {
    "PoincareConv2d": partial(nn.PoincareConv2d, 3, 4, 3, 2, 1),
    "LorentzConv2d": partial(nn.LorentzConv2d, 3, 4, 3, 2, 1),
    "PoincareBatchNorm2d": partial(nn.PoincareBatchNorm2d, 3),
    "LorentzBatchNorm2d": partial(nn.LorentzBatchNorm2d, 3),
    "PoincareAvgPool2d": partial(nn.PoincareAvgPool2d, 2),
    "LorentzAvgPool2d": partial(nn.LorentzAvgPool2d, 3, 2, 1),
    "PoincareMaxPool2d": partial(nn.PoincareMaxPool2d, 2),
    "PoincareReLU": nn.PoincareReLU,
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def images(*shape, length=0.5, dtype=F64):
    """Their pixels lie in the ball."""
    tangents = length * torch.randn(shape, dtype=dtype).movedim(1, -1)
    return ops.expmap0(tangents, K).movedim(-1, 1).contiguous().requires_grad_()


def on_pixels(function, x):
    return function(x.movedim(1, -1), K).movedim(-1, 1)


def randomized(layer):
    for name, parameter in layer.named_parameters():
        if name != "k":
            torch.nn.init.uniform_(parameter, -0.3, 0.4)
    return layer


def windows(x, *window):
    """`[B, windows, C · pixels]`, for the kernel size, dilation, padding and stride."""
    return F.unfold(x, *window).mT


def poincare_by_unfolding(conv, x):
    def beta(width):
        return math.gamma(width / 2) / math.gamma((width + 1) / 2)

    tangents = ops.logmap0(x.movedim(1, -1), conv.k).movedim(-1, 1)
    joined = windows(tangents, conv.kernel_size, conv.dilation, conv.padding, conv.stride)
    points = ops.expmap0(joined * (beta(joined.shape[-1]) / beta(x.shape[1])), conv.k)
    return plane_logits(points, conv.weight.flatten(1).T, conv.bias, conv.k, to_point=True)


def lorentz_by_unfolding(conv, x):
    joined = windows(x, conv.kernel_size, conv.dilation, conv.padding, conv.stride)
    weight = torch.cat([conv.time_weight[:, None], conv.weight.flatten(1)], 1)
    return F.linear(lorentz.with_time(joined, conv.k), weight, conv.bias)


@on_the_cpu
@pytest.mark.parametrize(
    ("kind", "definition"),
    [(nn.PoincareConv2d, poincare_by_unfolding), (nn.LorentzConv2d, lorentz_by_unfolding)],
    ids=["ball", "hyperboloid"],
)
@pytest.mark.parametrize(
    "window",
    [(3,), (1, 2), (1, 1, 2), ((2, 3), (3, 1), (0, 2)), (3, 2, 1, (2, 3)), (3, 1, "same", 2)],
    ids=str,
)
@pytest.mark.parametrize("length", [0.5, 30.0])  # the longer windows end on the ball's rim
@pytest.mark.pairwise
def test_a_convolution_is_a_linear_layer_on_its_windows(cell, kind, definition, window, length):
    conv = randomized(kind(3, 4, *window, curvature=K, learn_curvature=True)).double()
    x = images(2, 3, 7, 6, length=length)
    leaves = [x, *conv.parameters()]
    found = answers(lambda x: conv(x).flatten(2).mT, [x], leaves)
    assert_close(found, answers(partial(definition, conv), [x], leaves), rtol=1e-5, atol=1e-7)
    assert conv(x).shape == torch.nn.Conv2d(3, 4, *window)(x.float()).shape


@compiled
@pytest.mark.op("plane_point")
@each_dtype(F32, heavy(F64))
@pytest.mark.parametrize("k", [-1.3, heavy(0.0), heavy(0.6)])
def test_the_tail_of_a_convolution(cell, dtype, k):
    assert_parity(build("plane_point", k=k).replace(planes="tangent").rounded(dtype), cell)


@pytest.mark.only("cpu", "triton")
def test_a_window_stops_at_the_rim_of_its_dtype(cell):
    conv = randomized(nn.PoincareConv2d(3, 4, 2, curvature=K, learn_curvature=True))
    conv.weight.detach().mul_(0.2)
    x = images(1, 3, 4, 3, length=30, dtype=F32)
    with use_backend("reference"):
        expected = answers(conv, [x])
    found = answers(conv.to(cell.device), [x.to(cell.device)])
    assert_close([x.cpu() for x in found], expected, rtol=1e-3, atol=1e-4)


@compiled
@pytest.mark.op("point_sums")
@pytest.mark.parametrize("manifold", ["stereographic", "lorentz"])
@pytest.mark.parametrize("shape", [(1, 700, 70), (40, 4, 5), heavy((20, 40, 1030))], ids=str)
def test_sums_of_few_large_sets_and_of_many_small_ones(cell, manifold, shape):
    case = build("point_sums", rows=shape[0] * shape[1], width=shape[2])
    assert_parity(case.replace(x=case.first[0].view(shape), manifold=manifold).rounded(F32), cell)


def test_the_sums_of_a_batch_are_those_of_its_parts():
    x = images(6, 3, 1, 1, dtype=F32).view(1, 6, 3)
    whole, *parts = (point_sums(some, K, "stereographic") for some in (x, x[:, :2], x[:, 2:]))
    assert_close(whole, sum(parts), rtol=1e-14, atol=1e-14)


@compiled
@pytest.mark.parametrize("op", ["poincare_recenter", "lorentz_recenter"])
def test_the_gradients_of_the_mean_and_the_center_over_many_rows(cell, op):
    assert_parity(build(op, rows=700, width=20).rounded(F32), cell)


@pytest.mark.op("poincare_relu")
@pytest.mark.parametrize("width", [5, 20])
def test_relu_at_the_origin_at_the_rim_and_with_nothing_positive(cell, width):
    case = build("poincare_relu", width=width)
    x = case.first
    x[0], x[1], x[2, ::2], x[3] = 0, -x[1].abs(), 0, 0.995 * F.normalize(x[3], dim=0)
    assert_parity(case.rounded(F32), cell)


@on_the_cpu
@pytest.mark.parametrize("mean", ["midpoint", "frechet"])
def test_the_balls_batch_norm_follows_its_formula(cell, mean):
    geoopt = pytest.importorskip("geoopt")
    norm = randomized(nn.PoincareBatchNorm2d(3, mean=mean, curvature=K)).double()
    ball, x = geoopt.Stereographic(torch.tensor(K, dtype=F64)), images(2, 3, 4, 5)

    def definition(x):
        points = x.movedim(1, -1).reshape(-1, 3)
        middle = (ops.midpoint if mean == "midpoint" else ops.frechet_mean)(points, None, K)
        center, variance = ball.expmap0(norm.bias), ball.dist2(points, middle).mean()
        tangents = ball.transp(middle, center, ball.logmap(middle, points))
        return ball.expmap(center, norm.weight / (variance + norm.eps).sqrt() * tangents)

    leaves = [x, *norm.parameters()]
    found = answers(lambda x: norm(x).movedim(1, -1).flatten(0, 2), [x], leaves)
    assert_close(found, answers(definition, [x], leaves))


def test_the_frechet_norm_takes_a_curvature_that_was_trained_past_zero():
    norm = nn.PoincareBatchNorm2d(3, mean="frechet", learn_curvature=True)
    norm.k.detach().fill_(0.05)
    assert all(x.isfinite().all() for x in answers(norm, [images(2, 3, 4, 5, dtype=F32)]))


def test_the_hyperboloids_batch_norm_takes_all_pixels_as_points():
    of_images, x = randomized(nn.LorentzBatchNorm2d(3)).double(), images(2, 3, 4, 5)
    of_points = nn.LorentzBatchNorm(3).double()
    of_points.load_state_dict(of_images.state_dict())
    assert_close(of_images(x), of_points(x.movedim(1, -1)).movedim(-1, 1))
    assert_close(of_images.state_dict(), of_points.state_dict())


@pytest.mark.parametrize("kind", [nn.PoincareBatchNorm2d, nn.LorentzBatchNorm2d])
def test_evaluation_uses_the_running_averages(kind):
    norm, x = randomized(kind(3, curvature=K)).double(), images(2, 3, 4, 5).detach().abs()
    trained = norm(x)
    assert not torch.allclose(norm.eval()(x), trained)
    update_bn([x], norm)
    norm.train()(x * math.inf)  # a batch that has overflowed leaves no trace
    assert_close(norm.eval()(x[:1, :, :1]), trained[:1, :, :1])


@on_the_cpu
@each_layer
@pytest.mark.parametrize("pixel", [0.0, 0.3, 0.68])  # the last is by the rim
@pytest.mark.pairwise
def test_an_image_of_one_color_gives_finite_results(cell, name, pixel):
    layer = randomized(LAYERS[name](curvature=K, learn_curvature=True))
    out, *gradients = answers(layer, [torch.full((2, 3, 4, 5), pixel, requires_grad=True)])
    assert all(x.isfinite().all() for x in (out, *gradients))
    if "Norm" in name:
        to_point = lorentz.expmap0 if "Lorentz" in name else ops.expmap0
        assert_close(out[1, :, 2, 3], to_point(layer.bias, K), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "mean"),
    [(nn.PoincareAvgPool2d, ops.midpoint), (nn.LorentzAvgPool2d, lorentz.centroid)],
)
@pytest.mark.parametrize("window", [(), (2,), ((3, 2), (2, 1), (1, 0))], ids=str)
def test_average_pooling_takes_each_windows_mean(kind, mean, window):
    pool, x = kind(*window, curvature=K), images(2, 3, 5, 4)
    size = pool.kernel_size or x.shape[2:]

    def definition(x):
        return mean(
            windows(x, size, 1, pool.padding, pool.stride).unflatten(2, (3, -1)).mT, None, K
        )

    assert_close(answers(lambda x: pool(x).flatten(2).mT, [x], [x]), answers(definition, [x], [x]))
    assert pool(x).shape == F.avg_pool2d(x, size, pool.stride, pool.padding).shape


@pytest.mark.parametrize(
    ("layer", "flat"),
    [
        (nn.PoincareReLU(curvature=K), torch.relu),
        (
            nn.PoincareMaxPool2d(3, 2, 1, (1, 2), ceil_mode=True, curvature=K),
            torch.nn.MaxPool2d(3, 2, 1, (1, 2), ceil_mode=True),
        ),
    ],
    ids=["relu", "max"],
)
def test_layers_in_the_tangent_space(layer, flat):
    def definition(x):
        return on_pixels(ops.expmap0, flat(on_pixels(ops.logmap0, x)))

    x = images(2, 3, 6, 7)
    assert_close(answers(layer, [x]), answers(definition, [x], [x]))


def test_the_residual_adds_along_its_axis():
    x, y = images(2, 2, 3, 4, 3).unbind()
    expected = ops.mobius_add(x.movedim(1, -1), y.movedim(1, -1), K).movedim(-1, 1)
    assert_close(nn.PoincareResidual(curvature=K)(x, y), expected)


@each_layer
def test_any_memory_format_gives_the_same_with_channels_last(name):
    layer, x = randomized(LAYERS[name](curvature=K)), images(2, 3, 6, 5, dtype=F32)
    expected = answers(layer, [x])
    assert expected[0].is_contiguous(memory_format=torch.channels_last)
    for other in x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT:
        layer = layer.to(memory_format=torch.channels_last)
        assert_close(answers(layer, [other]), expected, rtol=1e-4, atol=1e-4)
    assert layer.eval()(x[:0]).shape == (0, *expected[0].shape[1:])


@pytest.mark.parametrize(("precision", "allowed"), [("highest", [False]), ("high", [])])
def test_the_balls_convolution_forbids_tf32_unless_matmuls_take_it(precision, allowed, monkeypatch):
    convolution, seen = _torch_internals._convolution, []
    monkeypatch.setattr(
        _torch_internals, "_convolution", lambda *args: seen.append(args[-1]) or convolution(*args)
    )
    conv, x = LAYERS["PoincareConv2d"](), images(1, 3, 4, 4, dtype=F32)
    torch.set_float32_matmul_precision(precision)
    try:
        found = conv(x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == allowed
    monkeypatch.setattr(_torch_internals, "_convolution", None)  # as on a torch that lacks it
    assert_close(found, conv(x))


def test_under_autocast_the_balls_convolution_multiplies_halves_and_returns_float32():
    conv, x, kept = LAYERS["PoincareConv2d"](), images(1, 3, 4, 4, dtype=F32), set()
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(x.dtype) or x, lambda x: x),
        torch.autocast("cpu", torch.bfloat16),
    ):
        assert conv(x).dtype == F32
    assert torch.bfloat16 in kept


def test_the_hyperboloids_convolution_takes_halves_whose_squares_overflow():
    conv, x = randomized(nn.LorentzConv2d(3, 4, 3)), 400 * images(1, 3, 4, 4, dtype=F32)
    assert_close(conv(x.half()).float(), conv(x), rtol=0.01, atol=1)


class Network(torch.nn.Sequential):
    def __init__(self, model, k):
        def made(layer, *args):
            return randomized(getattr(nn, model + layer)(*args, curvature=k))

        relu = made("ReLU") if model == "Poincare" else torch.nn.ReLU(inplace=True)
        first = made("Conv2d", 3, 16, 3, 2, 1), made("BatchNorm2d", 16), relu
        super().__init__(*first, made("Conv2d", 16, 4, 1), made("AvgPool2d"))


@pytest.mark.parametrize("model", ["Poincare", "Lorentz"])
@pytest.mark.slow
def test_a_network_compiles_once_for_all_batches_and_tracks_them(model):
    torch.compiler.reset()
    networks = [Network(model, torch.nn.Parameter(torch.tensor(K))) for _ in range(2)]
    networks[1].load_state_dict(networks[0].state_dict())
    traced = torch.compile(networks[0], fullgraph=True, backend="aot_eager")
    for batch, stance in (2, "default"), (5, "fail_on_recompile"):
        x = images(batch, 3, 9, 7, dtype=F32)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance(stance):
            assert_close(answers(traced, [x]), answers(networks[1], [x]), rtol=1e-4, atol=1e-4)
    assert_close(*(network.state_dict() for network in networks))


@pytest.mark.parametrize(
    ("layer", "copies"),
    [
        (nn.PoincareConv2d(32, 32, 3, padding=1), 3),  # the input, its tangents and the products
        (nn.LorentzConv2d(32, 32, 3, padding=1), 1),
        (nn.PoincareBatchNorm2d(32), 1),
        (nn.LorentzBatchNorm2d(32), 1),
        (nn.PoincareReLU(), 1),
        (nn.PoincareMaxPool2d(2), 1.75),  # with the maxima and their places
    ],
    ids=lambda value: type(value).__name__,
)
def test_backward_keeps_few_copies_of_the_image(layer, copies):
    x, kept = images(8, 32, 16, 16, dtype=F32), {}
    x = x.contiguous(memory_format=torch.channels_last)

    def note(saved):
        kept[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        layer(x)
    assert copies <= sum(kept.values()) / x.nbytes < copies + 0.4


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: nn.PoincareConv2d(4, 2, 1)(x), ValueError, r"x must have shape \[B, 4, H, W\]"),
        (lambda x: nn.LorentzConv2d(3, 2, 1)(x[0]), ValueError, r"\[B, 3, H, W\], got \[3, 4, 5\]"),
        (lambda x: nn.LorentzConv2d(3, 2, 3, dilation=2)(x), ValueError, "H >= 5 and W >= 5"),
        (lambda x: nn.PoincareAvgPool2d(5)(x), ValueError, "so that a window fits"),
        (lambda x: nn.PoincareMaxPool2d(5)(x), ValueError, "so that a window fits"),
        (lambda x: nn.PoincareConv2d(3, 2, 1)(x.byte()), TypeError, "x must have dtype"),
        (lambda x: nn.LorentzConv2d(3, 2, 1)(x.double()), TypeError, "weight must have the dtype"),
        (lambda x: nn.PoincareConv2d(3, 2, 0), ValueError, "kernel_size must be at least 1"),
        (lambda x: nn.PoincareConv2d(3, 2, (3, 3, 3)), ValueError, "one number or two"),
        (lambda x: nn.PoincareConv2d(3, 2, 3, 1.5), TypeError, "stride must be an integer"),
        (lambda x: nn.LorentzConv2d(3, 2, 3, 2, "same"), ValueError, "needs a stride of 1"),
        (lambda x: nn.LorentzConv2d(3, 2, 3, 1, "full"), ValueError, "padding must be numbers"),
        (lambda x: nn.LorentzConv2d(3, 2, 3, curvature=0), ValueError, "must be below 0"),
        (lambda x: nn.PoincareReLU(curvature=1), ValueError, "must be at most 0"),
        (lambda x: nn.PoincareBatchNorm2d(3, mean="median"), ValueError, "mean must be one of"),
        (lambda x: nn.PoincareBatchNorm2d(5)(x), ValueError, r"\[B, 5, H, W\]"),
        (lambda x: nn.LorentzBatchNorm2d(3)(x[:1, :, :1, :1]), ValueError, "2 or more points"),
        (lambda x: nn.LorentzAvgPool2d(stride=2), ValueError, "need a kernel_size"),
        (lambda x: nn.PoincareMaxPool2d(2, padding=2), ValueError, "at most half of kernel_size"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.zeros(2, 3, 4, 5))
