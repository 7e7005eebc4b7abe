"""The manifolds of `fmgnn_fast.geoopt` against geoopt's own."""

import importlib
from functools import cache, partial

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


def comparison(plan, name, about, build, inputs, targets, floors=()):
    """`build` takes a manifold, ours or geoopt's, and gives the call to time."""

    def on(package):
        return build(getattr(importlib.import_module(package), name)().to(plan.device))

    # geoopt's results are compared with ours at the timed size, gradients included.
    ours = on_backends(plan.backends("expmap"), partial(on, "fmgnn_fast.geoopt"))
    contenders = [*ours, *floors, Contender("geoopt", "geoopt", partial(on, "geoopt"))]
    return Comparison(f"`{name}`: {about}", parity_check(plan), contenders, inputs, targets)


@torch.no_grad()
def draw(manifold, letter, rows, plan):
    width = plan.variants[0].width

    def vectors(count, seed):
        random = torch.Generator(plan.device).manual_seed(seed)
        return torch.randn(count, width, generator=random, device=plan.device) / (2 * width**0.5)

    if letter in "rm":
        return torch.tensor(0.7, device=plan.device) if letter == "r" else 2 * vectors(width, 0)
    v = vectors(rows, ord(letter))
    if letter in "uv":
        return manifold.proju(draw(manifold, "x", rows, plan), v).contiguous()
    v[:, 0] = 0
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


@pytest.mark.parametrize(("name", "method"), CALLS)
def test_method(compare, plan, geoopt, name, method):
    rows = plan.pick(tiny=12, cpu=200_000, gpu=2_000_000)
    manifold = getattr(geoopt, name)().to(plan.device)
    inputs = [draw(manifold, letter, rows, plan) for letter in SIGNATURES[method]]

    def build(manifold):
        # Without keepdim, geoopt's inner on a ball builds [N, N].
        function = partial(
            getattr(manifold, method), **{"keepdim": True} if method == "inner" else {}
        )
        if (type(manifold), method) == (geoopt.Lorentz, "egrad2rgrad"):  # it writes into u
            return both_passes(lambda x, u: function(x, u.clone()), inputs)
        return both_passes(function, inputs)

    # The inputs are read twice and get gradients; a result's gradient is read.
    vectors = [x for x in inputs if x.shape[:1] == (rows,)][
        (name, method) == ("Lorentz", "inner") :
    ]
    moved = (3 * len(vectors) + 2 * ("dist" not in method and method != "inner")) * vectors[
        0
    ].nbytes
    about = f"`{method}` forward and backward, {plan.variants[0]}, N = {rows:,}"
    floor = copies(moved, plan.device)[:1]
    compare(comparison(plan, name, about, build, inputs, [faster(5, "geoopt")], floor))


@pytest.mark.parametrize("name", ["PoincareBall", "Lorentz"])
def test_all_pairs(compare, plan, geoopt, name):
    """geoopt needs about 0.2 GB for each thousand rows: `large` is for a host with 24 GB."""
    rows = 80_000 if plan.large else plan.pick(tiny=12, cpu=30_000, gpu=200_000)
    columns = 5 if plan.tiny else 128
    manifold = getattr(geoopt, name)().to(plan.device)
    inputs = [draw(manifold, "x", rows, plan), draw(manifold, "y", columns, plan)]

    def build(manifold):
        return both_passes(lambda x, y: manifold.dist(x[:, None], y[None]), inputs)

    about = f"`dist(x[:, None], y[None])` forward and backward, N = {rows:,}, K = {columns}"
    targets = [faster(100, "geoopt"), memory_within(1 / 50, "geoopt")]
    compare(comparison(plan, name, about, build, inputs, targets))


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
