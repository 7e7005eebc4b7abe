"""The speed baseline computes what the reference does, so that the comparison is fair."""

import pytest
import torch
from torch.testing import assert_close

from fmgnn_fast import ops, use_backend
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.backends import OPS
from fmgnn_fast.diagnostics import baselines, parity
from fmgnn_fast.nn import FMGNN

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

CURVATURES = {
    **dict.fromkeys(OPS, (-0.7, 0.0, 1.3)),
    **dict.fromkeys(("dist", "cdist", "pair_sqdist"), (-0.7, 0.0, 1.3, None)),
    **dict.fromkeys(parity.MANIFOLD_OPS, ((0.0, -1.0, 1.0), (2.0, -0.5))),
    "givens": (None,),
    "aggregate": (),  # it takes another kind of graph, and is checked inside the model
}


@pytest.mark.parametrize(("op", "k"), [(op, k) for op in OPS for k in CURVATURES[op]], ids=str)
def test_op(op, k, monkeypatch):
    case = parity.build(op, rows=60, k=k)
    if "k" in case.arguments:
        case = case.replace(k=k)
    if op == "pair_sqdist":
        case = case.replace(pairs=torch.arange(60).view(2, 30))
    expected = parity.expect(case)
    monkeypatch.setattr(ops, op, getattr(baselines, op))
    assert max(parity.errors(parity.evaluate(case), expected).values()) < 1e-10


def test_a_query_with_a_curvature_for_each_row(monkeypatch):
    case = parity.build("rotate_and_translate", k=(-0.7, -2.0))
    expected = parity.expect(case)
    monkeypatch.setattr(ops, case.op, baselines.rotate_and_translate)
    assert max(parity.errors(parity.evaluate(case), expected).values()) < 1e-10


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        (None, {"out_channels": 3}),
        (3, {"attention": "paper", "hops": 2, "self_weight": 0.3}),
        (3, {"attention": "mean", "curvatures": (-2.0,)}),
    ],
)
def test_model(words, settings):
    torch.manual_seed(0)
    x = generate(30, 0, features=8, words=words).x.double()
    edges = torch.randint(30, (2, 90))
    model = FMGNN(8, 5, 2, coreset_size=7, **settings).double()
    plain = baselines.FMGNN(model)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    plain.load_state_dict(model.state_dict())

    def results(module, *inputs):
        out = module(*inputs)
        leaves = [parameter for _, parameter in sorted(module.named_parameters())]
        return out, torch.autograd.grad(out.square().sum(), leaves, materialize_grads=True)

    with use_backend("reference"):
        expected = results(model, x, edges)
    assert_close(results(plain, *baselines.inputs(x, edges)), expected)


def test_sparse_dropout_has_one_mask_in_both_directions():
    matrix = baselines.Sparse.of(torch.rand(5, 4).to_sparse_csr()).dropout(0.5)
    identity, incoming = torch.eye(4, requires_grad=True), torch.randn(5, 4)
    dropped = baselines.aggregate(identity, matrix)
    assert_close(torch.autograd.grad(dropped, identity, incoming)[0], dropped.T @ incoming)


def test_the_model_traces_as_one_graph():
    data = generate(30, 90, features=8, words=3)
    plain = baselines.FMGNN(FMGNN(8, 5, 2, 3, curvatures=(-1,), coreset_size=7, dropout=0.5))
    inputs = baselines.inputs(data.x, data.edge_index)
    results = []
    for module in (plain, torch.compile(plain, fullgraph=True, backend="eager")):
        torch.manual_seed(0)
        results.append(module(*inputs))
    assert_close(*results)
