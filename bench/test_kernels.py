"""The kernels of a training step, each as a share of the speed that bounds it.

That is the fastest matmul's rate or a copy's, whichever takes longer over the kernel's work. Such
shares carry over between processors better than times do. The work is the least that the op's
formula needs: each argument and result moves once, and only matrix products count as arithmetic.
"""

from functools import cache, partial

import pytest
import torch
from harness import graphs
from harness.comparison import Comparison, arithmetic, copies, on_backends
from harness.op_cases import CURVATURES, aggregate_case, row_case

from fmgnn_fast.diagnostics import baselines, parity
from fmgnn_fast.ops._aggregate import fuse_aggregate
from fmgnn_fast.ops._linear import linear

pytestmark = [pytest.mark.headline, pytest.mark.parametrize("passes", ["forward", "backward"])]


def rows(plan):
    return plan.pick(tiny=12, cpu=200_000, gpu=2_000_000)


def bounded(comparison, plan, passes, multiplications=0):
    """Adds the floors of a kernel to its comparison.

    `multiplications` are those of the forward pass. Backward has two such products.
    """
    contenders = [c for c in comparison.contenders if c.kind == "ours" or c.name == "copy"]
    if multiplications:
        products = 1 if passes == "forward" else 2
        contenders.append(arithmetic(2 * products * multiplications, plan.device))
    floors = [contender.name for contender in contenders if contender.kind == "floor"]
    return comparison._replace(contenders=contenders, bounds=floors)


def one_pass(passes, function, tensors, incoming):
    if passes == "forward":
        return partial(function, *tensors)
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    once = cache(partial(function, *leaves))
    return lambda: torch.autograd.grad(once(), leaves, incoming, retain_graph=True)


def test_aggregate_share(compare, plan, passes):
    variant = plan.variants[0]
    data, about = graphs.load("DBLP", plan, variant.dtype)
    matrix = baselines.adjacency(data.edge_index, data.num_nodes, variant.dtype)
    case = aggregate_case(plan, variant, matrix, about)
    # Either pass reads one state and an index and a weight for each edge, and writes one state.
    moved = 2 * case.arguments["x"].nbytes + 2 * matrix.values().nbytes
    comparison = case.comparison(passes, [])
    contenders = [c for c in comparison.contenders if c.kind == "ours"] + copies(moved, plan.device)
    compare(bounded(comparison._replace(contenders=contenders), plan, passes))


@pytest.mark.parametrize("vectors", [1, len(CURVATURES)], ids=["first layer", "later layers"])
def test_fuse_aggregate_share(compare, plan, passes, vectors):
    variant, count = plan.variants[0], len(CURVATURES)
    data, about = graphs.load("DBLP", plan, variant.dtype)
    matrix = baselines.adjacency(data.edge_index, data.num_nodes, variant.dtype)
    on_edges = aggregate_case(plan, variant, matrix, about).arguments
    graph, incoming = on_edges["graph"], on_edges["x"].unflatten(1, (count, -1))
    v = incoming[:, :vectors].mul(variant.width**-0.5).contiguous()
    lam, bias = v.new_full((count, count), 0.1), v.new_full((variant.width,), 0.01)

    def check():
        case = parity.build("fuse_aggregate", width=variant.width)
        case = case.replace(v=case.first[:, :vectors]).rounded(torch.float32)
        errors = parity.errors(parity.evaluate(case.on(plan.device)), parity.expect(case))
        assert max(errors.values()) <= parity.GRADIENT_TOLERANCE

    def run(v, lam, bias):
        return fuse_aggregate(v, lam, CURVATURES, bias, graph)

    moved = (1 if passes == "forward" else 2) * v.nbytes + incoming.nbytes + 8 * graph.num_edges
    build = partial(one_pass, passes, run, (v, lam, bias), incoming)
    contenders = [*on_backends(plan.backends("fuse_aggregate"), build), *copies(moved, plan.device)]
    about = f"`fuse_aggregate` {passes} from {vectors} of {count} vectors, {variant}, {about}"
    compare(bounded(Comparison(about, check, contenders, [v]), plan, passes))


def test_fuse_tangent_share(compare, plan, passes):
    case = row_case("fuse_tangent", plan, plan.variants[0], rows(plan))
    compare(bounded(case.comparison(passes, []), plan, passes))


def test_readout_share(compare, plan, passes):
    """Backward makes the distances again, and then the states' gradient."""
    variant, landmarks = plan.variants[0], 5 if plan.tiny else 100
    case = row_case("coreset_readout", plan, variant, rows(plan), landmarks)
    multiplications = rows(plan) * len(CURVATURES) * landmarks * variant.width
    compare(bounded(case.comparison(passes, []), plan, passes, multiplications))


def test_cdist_share(compare, plan, passes):
    variant, columns = plan.variants[0], 5 if plan.tiny else 128
    case = row_case("cdist", plan, variant, rows(plan), columns)
    multiplications = rows(plan) * columns * variant.width
    compare(bounded(case.comparison(passes, []), plan, passes, multiplications))


def test_linear_share(compare, plan, passes):
    """A hidden layer's `relu(x) Wᵀ`, on a row for each node and manifold."""
    if plan.on_gpu:
        pytest.skip("a GPU uses torch's matmul")
    count, width = len(CURVATURES) * rows(plan), plan.variants[0].width
    x, incoming = torch.randn(2, count, width)
    weight = torch.randn(width, width)

    def check():
        def results(function, dtype):
            leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (x[:150], weight)]
            out = function(*leaves)
            return out, *torch.autograd.grad(out, leaves, incoming[:150].to(dtype))

        expected = results(lambda rows, weight: rows.relu() @ weight.T, torch.float64)
        found = results(partial(linear, relu=True), torch.float32)
        for ours, right in zip(found, expected, strict=True):
            assert (ours - right).norm() <= parity.VALUE_TOLERANCE * right.norm()

    build = partial(one_pass, passes, partial(linear, relu=True), (x, weight), incoming)
    moved = (2 if passes == "forward" else 3) * x.nbytes
    contenders = [*on_backends(plan.backends("linear"), build), *copies(moved, plan.device)]
    about = f"`linear` {passes} after a ReLU, {plan.variants[0]}, {count:,} rows"
    comparison = Comparison(about, check, contenders, [x, weight])
    compare(bounded(comparison, plan, passes, count * width * width))
