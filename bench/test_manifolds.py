"""The manifolds of `fmgnn_fast.geoopt` against geoopt's own."""

import importlib
from functools import cache, partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from harness import graphs
from harness.comparison import Comparison, Contender, copies, faster, memory_within, on_backends

from fmgnn_fast.backends import METHODS
from fmgnn_fast.diagnostics import parity

# The arguments: points x and y, tangents u and v at x and o at the origin, a number, a matrix.
SIGNATURES = {
    "expmap0": "o",
    "logmap0": "x",
    "expmap": "xu",
    "logmap": "xy",
    "projx": "x",
    "dist": "xy",
    "dist2": "xy",
    "dist0": "x",
    "transp": "xyu",
    "transp0": "yo",
    "egrad2rgrad": "xu",
    "inner": "xuv",
    "retr": "xu",
    "mobius_add": "xy",
    "mobius_scalar_mul": "rx",
    "mobius_matvec": "mx",
}
CALLS = [("PoincareBall", method) for method in SIGNATURES]
CALLS += [("Lorentz", method) for method in SIGNATURES if "mobius" not in method]

# Rows and width. The last is set by the plan.
SIZES = {"32x16": (32, 16), "1024x16": (1024, 16), "8192x5": (8192, 5), "many": None}
GAINS = {"1024x16": 4, "8192x5": 6}  # for the ball's expmap0 and dist
# With these two, the methods on which geoopt does the least work run at every size.
AT_EVERY_SIZE = [("PoincareBall", method) for method in ("expmap0", "dist", "inner", "transp0")]
AT_EVERY_SIZE += [("Lorentz", method) for method in ("dist0", "dist")]


@pytest.fixture
def geoopt():
    return pytest.importorskip("geoopt")


@cache
def parity_check(plan):
    def check():
        for op in METHODS:
            case = parity.build(op, rows=5, width=plan.variants[0].width).rounded(torch.float32)
            errors = parity.errors(parity.evaluate(case.on(plan.device)), parity.expect(case))
            assert errors.pop("value") <= parity.VALUE_TOLERANCE, op
            assert max(errors.values()) <= parity.GRADIENT_TOLERANCE, op

    return check


def comparison(plan, name, about, build, inputs, targets, floors=(), named=True):
    """`build` takes a manifold, ours or geoopt's, and gives the call to time."""

    def on(package):
        return build(getattr(importlib.import_module(package), name)().to(plan.device))

    # geoopt's results are compared with ours at the timed size, gradients included.
    ours = on_backends(plan.backends("expmap"), partial(on, "fmgnn_fast.geoopt"))
    if not named:  # to name the back end in each call would cost a small one a tenth of its time
        ours = [Contender(ours[0].name, "ours", partial(on, "fmgnn_fast.geoopt"))]
    contenders = [*ours, *floors, Contender("geoopt", "geoopt", partial(on, "geoopt"))]
    return Comparison(f"`{name}`: {about}", parity_check(plan), contenders, inputs, targets)


@torch.no_grad()
def draw(manifold, letter, rows, plan, width=None):
    width = width or plan.variants[0].width

    def vectors(count, seed):
        random = torch.Generator(plan.device).manual_seed(seed)
        return torch.randn(count, width, generator=random, device=plan.device) / (2 * width**0.5)

    if letter in "rm":
        return torch.tensor(0.7, device=plan.device) if letter == "r" else 2 * vectors(width, 0)
    v = vectors(rows, ord(letter))
    if letter in "uv":
        return manifold.proju(draw(manifold, "x", rows, plan, width), v).contiguous()
    v[:, 0] = 0
    v[:, -1] += 0.1 * v[:, -1].sign()  # near the origin, geoopt's gradients differ from ours
    return v if letter == "o" else manifold.expmap0(v)


def both_passes(function, inputs):
    leaves = [x.detach().requires_grad_(x.dim() > 0) for x in inputs]
    incoming = []

    def call():
        out = function(*leaves)
        if not incoming:
            incoming.append(torch.arange(out.numel(), device=out.device).sin().view(out.shape))
        wrt = [x for x in leaves if x.requires_grad]
        gradients = torch.autograd.grad(out, wrt, incoming, allow_unused=True)
        return out, *(gradient for gradient in gradients if gradient is not None)

    return call


def method_cases():
    for (name, method), size, passes in product(CALLS, SIZES, ("forward", "both")):
        usual = passes == "both" and (size == "32x16" or (name, method) in AT_EVERY_SIZE)
        yield pytest.param(name, method, size, passes, marks=[pytest.mark.long] * (not usual))


@pytest.mark.parametrize(("name", "method", "size", "passes"), list(method_cases()))
def test_method(compare, plan, geoopt, name, method, size, passes):
    if (plan.tiny or plan.on_gpu) and (passes == "forward" or size in GAINS):
        pytest.skip("only a CPU's targets are set here")
    many = plan.pick(tiny=12, cpu=200_000, gpu=2_000_000), plan.variants[0].width
    rows, width = SIZES[size] or many
    manifold = getattr(geoopt, name)().to(plan.device)
    inputs = [draw(manifold, letter, rows, plan, width) for letter in SIGNATURES[method]]

    def build(manifold):
        function = getattr(manifold, method)
        if method == "inner":  # without keepdim, geoopt's on a ball builds [N, N]
            function = partial(function, keepdim=True)
        if (type(manifold), method) == (geoopt.Lorentz, "egrad2rgrad"):  # it writes into u
            function = partial(on_a_copy, function)
        return both_passes(function, inputs) if passes == "both" else partial(function, *inputs)

    has_gain = name == "PoincareBall" and method in ("expmap0", "dist") and passes == "both"
    targets, floor = [faster(GAINS.get(size, 1) if has_gain else 1, "geoopt")], []
    if (size, passes) == ("many", "both"):
        # The inputs are read twice and get gradients; a result's gradient is read.
        vectors = sum(letter not in "rm" for letter in SIGNATURES[method])
        vectors -= (name, method) == ("Lorentz", "inner")
        moved = 3 * vectors + 2 * ("dist" not in method and method != "inner")
        floor = copies(moved * inputs[-1].nbytes, plan.device)[:1]
        targets.append(faster(5, "geoopt"))
    about = f"`{method}` forward{' and backward' * (passes == 'both')} on `[{rows}, {width}]`"
    compare(comparison(plan, name, about, build, inputs, targets, floor, named=size == "many"))


def on_a_copy(function, x, u):
    return function(x, u.clone())


@pytest.mark.parametrize("name", ["PoincareBall", pytest.param("Lorentz", marks=pytest.mark.long)])
def test_all_pairs(compare, plan, geoopt, name):
    """Times `dist` on points that broadcast to all pairs.

    geoopt needs about 0.2 GB for each thousand rows: `large` is for a host with 24 GB.
    """
    rows = 80_000 if plan.large else plan.pick(tiny=12, cpu=30_000, gpu=200_000)
    columns = 5 if plan.tiny else 128
    manifold = getattr(geoopt, name)().to(plan.device)
    inputs = [draw(manifold, "x", rows, plan), draw(manifold, "y", columns, plan)]

    def build(manifold):
        return both_passes(lambda x, y: manifold.dist(x[:, None], y[None]), inputs)

    about = f"`dist(x[:, None], y[None])` forward and backward, N = {rows:,}, K = {columns}"
    targets = [faster(100, "geoopt"), memory_within(1 / 50, "geoopt")]
    compare(comparison(plan, name, about, build, inputs, targets))


@pytest.mark.long
@pytest.mark.parametrize("batch", [None, 1024], ids=["all links", "1024 links"])
def test_embeddings(compare, plan, geoopt, batch):
    """A step of Nickel and Kiela's Poincaré embeddings (2017): each link against 10 other nodes."""
    data, about = graphs.load("WordNet", plan, torch.float32)
    links = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    links = links[:, torch.randperm(links.shape[1])[:batch]]
    others = torch.randint(data.num_nodes, (links.shape[1], 10), device=plan.device)
    candidates, first = torch.cat([links[1, :, None], others], 1), torch.zeros_like(links[0])
    start = draw(geoopt.PoincareBall().to(plan.device), "x", data.num_nodes, plan)

    def build(manifold):
        points = geoopt.ManifoldParameter(start.clone(), manifold)
        optimizer = geoopt.optim.RiemannianAdam([points], 1e-3)

        def step():
            nodes = F.embedding(links[0, :, None], points), F.embedding(candidates, points)
            loss = F.cross_entropy(-manifold.dist(*nodes), first)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach(), points.detach()

        return step

    about = f"a `RiemannianAdam` step on {links.shape[1]:,} links of {about}, {plan.variants[0]}"
    compare(comparison(plan, "PoincareBall", about, build, [start], [faster(5, "geoopt")]))
