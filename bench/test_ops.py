"""Every op against plain PyTorch, geoopt, torch's sparse products and the floors."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import graphs
from harness.comparison import Comparison, Contender, bandwidth, faster, time_within
from harness.op_cases import aggregate_case, row_case, with_a_curvature_for_each_row

from fmgnn_fast import backend_for, ops
from fmgnn_fast.backends import OPS
from fmgnn_fast.diagnostics import baselines, parity
from fmgnn_fast.op_table import TABLE

# Every op has a row: its own, below or in test_manifolds.py or test_embed.py, or a small op's.
WITH_OWN_ROWS = ("fuse_tangent", "cdist", "coreset_readout", "aggregate")
SMALL_OPS = [op for op in parity.COMPARED_OPS if op not in WITH_OWN_ROWS and TABLE[op].api == "ops"]
AS_FAST_AS_COMPILED = ("dist", "expmap0", "project", "mobius_add")


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def rows(plan):
    """The number of rows to time.

    Targets are set at the default size. At the large one no rival fits, only the floors.
    """
    if plan.large:
        return 8_000_000 if plan.on_gpu else 2_000_000
    return plan.pick(tiny=12, cpu=200_000, gpu=2_000_000)


def against(plan, case, passes, rivals, *, cpu=(), gpu=(), extra=()):
    if plan.large:
        return case.comparison(passes, (), (), extra)
    return case.comparison(passes, rivals, plan.either(cpu=list(cpu), gpu=list(gpu)), extra)


@pytest.mark.parametrize("passes", ["forward", "backward", long("both")])
def test_fuse_tangent(compare, plan, variant, passes):
    case = row_case("fuse_tangent", plan, variant, rows(plan))
    rivals, cpu, gpu = {
        "forward": (["eager"], [time_within(1.3, "copy")], [bandwidth(0.85)]),
        "backward": ([], [], [bandwidth(0.8)]),
        "both": (
            ["eager", "compiled", "geoopt"],
            [faster(8, "compiled"), faster(20, "compiled"), faster(100, "geoopt")],
            [faster(3, "compiled")],
        ),
    }[passes]
    compare(against(plan, case, passes, rivals, cpu=cpu, gpu=gpu))


@pytest.mark.parametrize(
    ("k", "passes"),
    [
        pytest.param(-1.0, "forward", marks=pytest.mark.headline),
        long(1.0, "forward"),
        long(None, "forward"),
        long(-1.0, "both"),
    ],
    ids=["ball-forward", "sphere-forward", "flat-forward", "ball-both"],
)
def test_cdist(compare, plan, variant, k, passes):
    case = row_case("cdist", plan, variant, rows(plan), plan.pick(tiny=5, cpu=128, gpu=100), k)
    if passes == "both":
        targets = {"cpu": [faster(2, "compiled")], "gpu": [faster(3, "compiled")]}
        compare(against(plan, case, passes, ["eager", "compiled"], **targets))
        return
    x, y = case.arguments["x"], case.arguments["y"]
    matmul = Contender("matmul", "floor", lambda: partial(torch.mm, x, y.T), same=False)
    extra, gpu = [matmul], [bandwidth(0.6)]
    if variant.dtype != torch.float32:  # the arithmetic is the same, on half the bytes
        wide = Contender(
            "ours in float32",
            "torch",
            lambda: partial(ops.cdist, x.float(), y.float(), k),
            same=False,
        )
        extra, gpu = [matmul, wide], [time_within(1, wide.name)]
    cpu = [time_within(1.1, "matmul")] if k else []
    compare(against(plan, case, passes, ["eager"], cpu=cpu, gpu=gpu, extra=extra))


@pytest.mark.long
@pytest.mark.parametrize("passes", ["forward", "both"])
def test_coreset_readout(compare, plan, variant, passes):
    case = row_case("coreset_readout", plan, variant, rows(plan), 5 if plan.tiny else 100)
    if passes == "forward":
        compare(against(plan, case, passes, ["eager"]))
    else:
        targets = {"cpu": [faster(5, "compiled")], "gpu": [faster(3, "compiled")]}
        compare(against(plan, case, passes, ["eager", "compiled"], **targets))


@pytest.mark.parametrize("passes", ["forward", long("both")])
def test_aggregate(compare, plan, variant, passes):
    case, matrix = graph_case(plan, variant, graphs.GPU_SHAPE if plan.on_gpu else "DBLP")
    if passes == "both":
        compare(case.comparison(passes, ["eager"]))
        return
    targets = plan.either(cpu=[faster(1.5, "torch")], gpu=[time_within(1, "torch")])
    compare(case.comparison(passes, [], targets, sparse_products(matrix, case.arguments["x"])))


@pytest.mark.parametrize("passes", [long("forward"), "both"])
@pytest.mark.parametrize("op", [op if op in AS_FAST_AS_COMPILED else long(op) for op in SMALL_OPS])
def test_small_op(compare, plan, op, passes):
    case = row_case(op, plan, plan.variants[0], rows(plan))
    # `fuse` would compile for as long as `fuse_tangent`, and a GPU's minutes go to its variants.
    compiled = ["compiled"] if op != "fuse" and not plan.on_gpu else []
    cpu = [time_within(1, "compiled")] * (op in AS_FAST_AS_COMPILED)
    compare(against(plan, case, passes, rivals_of(op, "eager", "geoopt", *compiled), cpu=cpu))


@pytest.mark.long
@pytest.mark.parametrize("count", [500, None], ids=["a batch", "many"])
@pytest.mark.parametrize(
    "op", ["expmap0", "mobius_add", "rotate_and_translate", "attend_and_translate"]
)
def test_a_curvature_for_each_row(compare, plan, op, count):
    """A knowledge graph's batch has 500 queries."""
    case = row_case(op, plan, plan.variants[0], min(count or rows(plan), rows(plan)))
    compiled = [] if plan.on_gpu else ["compiled"]
    compare(against(plan, with_a_curvature_for_each_row(case), "both", ["eager", *compiled]))


def test_a_call(compare, plan):
    """What an op costs before it does any work. As in most programs, no back end is named."""
    case = parity.build("expmap0", rows=32, width=16).rounded(torch.float32).on(plan.device)
    v = case.first

    def check():
        torch.testing.assert_close(case.call().cpu(), parity.expect(case)["value"].float())

    contenders = [
        Contender(backend_for(v, "expmap0"), "ours", lambda: partial(ops.expmap0, v, -1.0)),
        Contender("torch.tanh", "floor", lambda: partial(torch.tanh, v), same=False),
    ]
    about = "`expmap0` on `[32, 16]`, with no gradient"
    compare(Comparison(about, check, contenders, [v], [time_within(4, "torch.tanh")]))


@pytest.mark.parametrize("op", [long(op) if op == "cdist" else op for op in OPS])
def test_few_rows(compare, plan, op):
    """The cost of a call on a graph like Cora, where the reference and geoopt's `cdist` fit too."""
    variant, count = plan.variants[0], 12 if plan.tiny else graphs.SHAPES["Cora"].nodes
    if op == "aggregate":
        case, _ = graph_case(plan, variant, "Cora")
    else:
        case = row_case(op, plan, variant, count, 5 if plan.tiny else 100)
    compare(case.comparison("both", rivals_of(op, "reference", "eager", "geoopt")))


def rivals_of(op, *rivals):
    """An op that has no speed baseline is timed against its reference."""
    return rivals if hasattr(baselines, op) else ["reference"]


def graph_case(plan, variant, graph):
    data, about = graphs.load(graph, plan, variant.dtype)
    matrix = baselines.adjacency(data.edge_index, data.num_nodes, variant.dtype)
    return aggregate_case(plan, variant, matrix, about), matrix


def sparse_products(matrix, x):
    """All of torch's ways to the same product. On a GPU the CSR ones are cuSPARSE."""

    def csr(dtype):
        offsets, columns, values = baselines.Sparse.of(matrix).rows
        return torch.sparse_csr_tensor(offsets.to(dtype), columns.to(dtype), values, matrix.shape)

    def bags():
        offsets, columns, values = baselines.Sparse.of(matrix).rows
        options = {"mode": "sum", "per_sample_weights": values, "include_last_offset": True}
        return partial(F.embedding_bag, columns, x, offsets, **options)

    builds = {
        "CSR, int32": lambda: partial(torch.mm, csr(torch.int32), x),
        "CSR, int64": lambda: partial(torch.mm, csr(torch.int64), x),
        "COO": lambda: partial(torch.mm, matrix, x),
    }
    if x.is_cpu:
        builds["CSR, int32, reduce"] = lambda: partial(torch.sparse.mm, csr(torch.int32), x, "sum")
        builds["CSR, int64, reduce"] = lambda: partial(torch.sparse.mm, csr(torch.int64), x, "sum")
    products = [Contender(name, "torch", build) for name, build in builds.items()]
    # Not a sparse product by name, and so outside the target, but it can be the fastest.
    return [*products, Contender("embedding_bag", "eager", bags)]
