"""Hyperplane logits and their layers, against the papers' definitions and at their edges."""

import contextlib
import math

import pytest
import torch
from judge import assert_parity, each_dtype, heavy
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import normalize
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fmgnn_fast import lorentz, ops, use_backend
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import build
from fmgnn_fast.nn import HyperbolicMLR, PoincareLinear
from fmgnn_fast.ops._planes import plane_logits

F32, F64 = torch.float32, torch.float64
FORMS = ["hnn", "ganea", "lorentz"]
LAYERS = {
    **{form: lambda form=form, **more: HyperbolicMLR(5, 4, form=form, **more) for form in FORMS},
    "linear": lambda **more: PoincareLinear(5, 4, **more),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
compiled = pytest.mark.compiled(slow=True)
on_kernels = pytest.mark.only("reference", "cpu", "triton")


def layer_and_points(name, **settings):
    layer = LAYERS[name](**settings).double()
    if layer.bias is not None:
        layer.bias.detach().normal_(std=0.2)
    return layer, 0.2 * torch.randn(2, 3, 5, dtype=F64)


def square(x):
    return x.square().sum(-1, keepdim=True)


def ganea(x, p, a, k):
    """Signed distances in a ball, through the Möbius sum of each pair."""
    with use_backend("reference"):
        z = ops.mobius_add(-p, x[..., None, :], k)
    sine = 2 * (z * normalize(a, dim=-1)).sum(-1) / (1 + k * square(z)[..., 0])
    return ((-k) ** 0.5 * sine).asinh() / (-k) ** 0.5


def by_definition(name, x, weight, bias, k):
    root, norms = (-k) ** 0.5, weight.norm(dim=1)
    if name == "lorentz":  # Minkowski's product with the plane's unit normal
        time = (square(x) - 1 / k).sqrt()
        product = (root * bias).cosh() * (x @ weight.T) / norms - (root * bias).sinh() * time
        return norms * (root * product).asinh() / root
    # HNN++ is Ganea's form with the plane's point on the line of its normal.
    tangents = bias if name == "ganea" else bias[:, None] * normalize(weight, dim=1)
    length = root * square(tangents).sqrt()
    logits = 2 * norms * ganea(x, tangents * length.tanh() / length, weight, k)
    if name != "linear":
        return logits
    space = (root * logits).sinh() / root
    return space / (1 + (1 - k * square(space)).sqrt())


@on_kernels
@each_layer
def test_layers_follow_their_definitions(cell, name):
    layer, x = layer_and_points(name, curvature=-0.7, learn_curvature=True)
    layer, x = layer.to(cell.device), x.to(cell.device).requires_grad_()
    results = layer(x), by_definition(name, x, layer.weight, layer.bias, layer.k)
    gradients = [torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]) for y in results]
    assert_close(*results, atol=1e-12, rtol=1e-12)
    assert_close(*gradients, atol=1e-11, rtol=1e-11)


@pytest.mark.parametrize("k", [-2.0, 0.0, 0.8])
def test_dist2plane_is_the_least_distance_to_the_plane(k):
    """In two dimensions the plane is a geodesic, which is searched."""
    x, (p, a) = 0.15 * torch.randn(9, 2, dtype=F64), 0.15 * torch.randn(2, 1, 2, dtype=F64)
    along = torch.linspace(-1, 1, 20_001, dtype=F64)[:, None] * normalize(
        a.flip(1) * a.new_tensor([1, -1])
    )
    line = ops.mobius_add(p, ops.expmap0(along, k), k)
    found = ops.dist2plane(x, p, a, k)
    assert_close(found.abs(), ops.cdist(x, line, k).amin(1, True), atol=1e-6, rtol=0)
    assert torch.equal(found > 0, ops.mobius_add(-p, x, k) @ a.T > 0)
    assert_close(ops.dist2plane(x, p, a, k, scaled=True), found * a.norm())


def test_the_linear_layer_puts_its_point_at_the_logits_from_the_coordinate_planes():
    (linear, x), classifier = layer_and_points("linear"), LAYERS["hnn"]().double()
    classifier.load_state_dict(linear.state_dict())
    axes = torch.eye(4, dtype=F64)
    assert_close(ops.dist2plane(linear(x), 0 * axes, axes, -1.0), classifier(x))


@compiled
@pytest.mark.op("plane_logits")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("columns", [1, 70, heavy(300)])
@pytest.mark.parametrize("k", [-1.3, 0.0, heavy(-1e-7)])
def test_each_form(cell, form, columns, k):
    case = build("plane_logits", columns=columns, k=k).replace(planes=form)
    assert_parity(case.rounded(F32), cell)


@compiled
@pytest.mark.op("plane_logits")
@pytest.mark.parametrize("norm", [0.0, 1e-12, 0.996, 1 - 1e-6])
def test_points_at_the_origin_and_by_the_boundary(cell, norm):
    case = build("plane_logits")
    scale = norm / case.first.norm(dim=1, keepdim=True)
    case = case.replace(x=scale * case.first, products=scale * case.arguments["products"])
    assert_parity(case.rounded(F32), cell)


@compiled
@pytest.mark.op("plane_point")
@each_dtype(F32, heavy(F64))
@pytest.mark.parametrize("scale", [0.0, 1e-12, 10.0, heavy(1e6)])
def test_logits_whose_sinh_would_vanish_or_overflow(cell, dtype, scale):
    """At the origin, with small products and no offsets, a logit is twice size times product."""
    case, logits = build("plane_point", columns=40), build("expmap0", width=40).first * 3
    logits[:, 1] = -logits[:, 0]  # so that the direction depends on two of them
    logits[:, 2:] /= 1e3
    sizes = torch.full((40,), scale * 2**19, dtype=F64)
    case = case.replace(x=0 * case.first, products=logits / 2**20, sizes=sizes, offsets=0 * sizes)
    assert_parity(case.replace(planes="ganea").rounded(dtype), cell)


@on_kernels
@each_layer
@pytest.mark.parametrize("norm", [0.0, 1.0, 1e8])
def test_any_point_and_a_zero_normal_give_finite_results(cell, name, norm):
    layer, x = layer_and_points(name, learn_curvature=True)
    layer.weight.detach()[0] = 0
    x[0, 0] = torch.eye(5)[0]
    x = (norm * normalize(x, dim=-1)).to(cell.device, F32).requires_grad_()
    out = layer.to(cell.device, F32)(x)
    gradients = torch.autograd.grad(out.sum(), [x, *layer.parameters()])
    assert all(tensor.isfinite().all() for tensor in (out, *gradients))


@compiled
@pytest.mark.parametrize("op", ["plane_logits", "plane_point"])
def test_a_nan_stays_in_its_row(cell, op):
    case = build(op).rounded(F32)
    case.first[5, 2] = math.nan
    found = case.on(cell.device).call().cpu()
    assert torch.equal(found.isnan(), (torch.arange(19) == 5)[:, None].expand_as(found))


@pytest.mark.slow
@compiled
@pytest.mark.op("plane_logits")
def test_more_rows_than_one_task_or_program_takes(cell):
    assert_parity(build("plane_logits", rows=2100, columns=40).rounded(F32), cell)


@each_layer
def test_halves_autocast_and_no_bias(name):
    layer, x = layer_and_points(name, bias=False)
    zero = torch.full((4, 5) if name == "ganea" else (4,), 1e-30, dtype=F64)
    x = x.bfloat16()
    expected = by_definition(name, x.double(), layer.weight, zero, -1.0)
    assert_close(layer.float()(x), expected.bfloat16())
    with torch.autocast("cpu"):
        assert_close(layer(x.float()), expected.float(), atol=parity.VALUE_TOLERANCE, rtol=0)
    assert layer(x[:0]).shape == (0, 3, 4)


class RoundedMatmuls(TorchDispatchMode):
    """Cuts float32 operands to TF32's 10 bits, as a GPU does when it is allowed to."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm) and args[0].dtype == F32:
            args = [(x.view(torch.int32) & -(2**13)).view(F32) for x in args]
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def reduced_matmul_precision():
    torch.set_float32_matmul_precision("high")
    try:
        with RoundedMatmuls():
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


CANCELLING = {
    "dist2plane": lambda x, w: ops.dist2plane(x, x[:5] / 2, w[:5, :16], -1.0),
    "hnn": lambda x, w: plane_logits(x, w[:16, :5] - 0.5, w[0, :5], -1.0),
    "midpoint": lambda x, w: ops.midpoint(x, w**20, -1.0),
    "centroid": lambda x, w: lorentz.centroid(8 * x, w**20, -1.0),
    "attention": lambda x, w: lorentz.attention(*[8 * x] * 3, -1.0, attn_mask=w),
}


@pytest.mark.only("reference", "cpu")
@pytest.mark.parametrize("name", CANCELLING)
@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.pairwise
def test_products_that_cancel_keep_their_digits_under_tf32(cell, name, recorded):
    function = CANCELLING[name]
    x, w = (0.99 * normalize(torch.randn(20, 16))).requires_grad_(), torch.rand(20, 20)
    right = function(x.double(), w.double())
    if recorded:  # before the setting changes
        function = make_fx(function)(x, w)
    with reduced_matmul_precision():
        found = function(x, w)
        gradient = torch.autograd.grad(found.sum(), x)[0]
    assert_close(found, right.float(), atol=2e-5, rtol=1e-5)
    right_gradient = torch.autograd.grad(right.sum(), x)[0]
    assert (gradient - right_gradient).abs().max() < 1e-3 * right_gradient.abs().max()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: HyperbolicMLR(5, 4, form="klein"), ValueError, "form must be one of"),
        (lambda: HyperbolicMLR(5, 0), ValueError, "out_channels must be at least 1"),
        (lambda: HyperbolicMLR(5, 4, form="lorentz", curvature=1), ValueError, "at most 0"),
        (lambda: PoincareLinear(5, 4, curvature=1), ValueError, "at most 0"),
        (lambda: PoincareLinear(5, 4)(torch.ones(3, 4)), ValueError, r"x must .*\[..., 5\]"),
        (lambda: LAYERS["ganea"]()(torch.ones(3, 4)), ValueError, r"x must .*\[..., 5\]"),
        (lambda: PoincareLinear(5, 4)(torch.ones(3, 5).long()), TypeError, "x must"),
        (lambda: ops.dist2plane(*torch.ones(3, 4), -1.0), ValueError, r"p must .*\[K, 4\]"),
        (lambda: ops.dist2plane(*torch.ones(2, 3, 4), torch.ones(4), -1.0), ValueError, "a must"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_layer_has_the_derivatives_of_its_formula(transposed):
    """Its products have a backward pass of their own, and on a CPU they may run in oneDNN."""
    x, normals = 0.05 * torch.randn(256, 200), 0.1 * torch.randn(200, 200)
    incoming = torch.randn(2, 256, 200)

    def derivatives(layer, dtype):
        leaves = [t.to(dtype).requires_grad_() for t in (x, normals.T if transposed else normals)]
        out, grads = layer(*leaves), incoming.to(dtype)
        first = torch.autograd.grad(out, leaves, grads[0], retain_graph=True)
        batched = torch.autograd.grad(out, leaves, grads, retain_graph=True, is_grads_batched=True)
        slopes = torch.autograd.grad(out, leaves, grads[0], create_graph=True)
        second = torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)
        return dict(enumerate([out, *first, *batched, *second]))

    def layer(x, normals):
        return plane_logits(x, normals, None, -1.0)

    def by_formula(x, normals):
        norms, factors = normals.norm(dim=0), 2 / (1 - x.square().sum(1, keepdim=True))
        return 2 * norms * (factors * x @ normals / norms).asinh()

    errors = parity.errors(
        derivatives(layer, torch.float32), derivatives(by_formula, torch.float64)
    )
    assert max(errors.values()) < parity.VALUE_TOLERANCE
