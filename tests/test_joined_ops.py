"""The ops that join two stages of the model, and the readout's tile for fixed landmarks."""

from unittest import mock

import pytest
import torch
from judge import assert_parity, each_dtype, heavy, tolerance
from torch.testing import assert_close

from fmgnn_fast import Graph, nn
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import build
from fmgnn_fast.ops._aggregate import fuse_aggregate

F32, BF16 = torch.float32, torch.bfloat16
THREE, FOUR = (0.0, -1.0, 1.0), (-0.5, 0.0, 2.0, -3.0)
READOUTS = pytest.mark.parametrize("op", ["coreset_readout", "coreset_logits"])
on_cpu = pytest.mark.only("cpu")


def graph_of(kind, sources):
    """Every kind leaves some targets without an edge."""
    targets = sources + 9 if kind == "bipartite" else sources
    count = {"dense": 20 * sources, "hub": 700, "no edges": 0}.get(kind, 2 * sources)
    edges = torch.stack([torch.randint(sources, (count,)), torch.randint(targets - 2, (count,))])
    if kind == "hub":
        edges[0, :300], edges[1, 300:600] = 3, 5
    return Graph.from_edge_index(edges, (sources, targets), torch.rand(count))


@pytest.mark.parametrize("op", ["fuse_aggregate", "fuse_aggregate_mean"])
@pytest.mark.compiled(slow=True)
@pytest.mark.parametrize("shared", [False, True], ids=["separate", "shared"])
@pytest.mark.parametrize("kind", ["hub", "bipartite", heavy("dense"), heavy("no edges")])
@pytest.mark.parametrize(("width", "k"), [(64, THREE), heavy(37, FOUR), heavy(112, (-1.0, 1.0))])
@each_dtype(F32, heavy(BF16))
def test_fusion_inside_the_sum_over_the_edges(cell, op, shared, kind, width, k, dtype):
    case = build(op, width=width, k=k)
    v = case.first[:, :1] if shared else case.first
    case = case.replace(v=v, graph=graph_of(kind, len(v)))
    assert_parity((case.replace(bias=None) if kind == "bipartite" else case).rounded(dtype), cell)


@pytest.mark.op("fuse_aggregate")
@pytest.mark.parametrize("shared", [False, True], ids=["separate", "shared"])
def test_a_nan_reaches_only_the_neighbours(cell, shared):
    case = build("fuse_aggregate", width=32).rounded(F32)
    v = (case.first[:, :1] if shared else case.first).clone()
    v[4, 0, 7] = torch.nan
    sources, targets = case.arguments["graph"].edge_index()
    is_nan = case.replace(v=v).on(cell.device).call().isnan().flatten(1).cpu()
    assert is_nan.all(1).nonzero()[:, 0].tolist() == targets[sources == 4].unique().tolist()
    assert torch.equal(is_nan.all(1), is_nan.any(1))


def with_a_fixed_coreset(case):
    """`parity.evaluate` without the gradients of the landmarks and of k."""
    names = [name for name in case.floats if name not in ("coreset", "k")]
    leaves = {name: case.arguments[name].detach().requires_grad_() for name in names}
    value = case.replace(**leaves).call()
    gradients = torch.autograd.grad(value, list(leaves.values()), case.incoming)
    return {"value": value.detach(), **dict(zip(leaves, gradients, strict=True))}


def with_incoming(case):
    return parity.Case(case.op, case.arguments, torch.randn_like(case.call()))


def assert_parity_with_a_fixed_coreset(case):
    case = with_incoming(case)
    found, expected = with_a_fixed_coreset(case), parity.expect(case)
    for name, error in parity.errors(found, {name: expected[name] for name in found}).items():
        assert error <= tolerance(name, found[name].dtype, case.first.dtype), name


@on_cpu
@READOUTS
@pytest.mark.parametrize("attention", ["centered", "paper", "mean"])
@pytest.mark.parametrize(("width", "columns"), [(64, 100), (17, 3), (130, 21), (32, 512)])
@pytest.mark.parametrize("k", [THREE, FOUR, (1.0,), (-1e-6, 1e-7)], ids=str)
@each_dtype(F32, BF16)
def test_the_readout_with_a_fixed_coreset(cell, op, attention, width, columns, k, dtype):
    if attention == "paper":  # its softmax magnifies the rounding of long rows of distances
        columns = min(columns, 5)
    case = build(op, rows=37, width=width, columns=columns, k=k).replace(attention=attention)
    assert_parity_with_a_fixed_coreset(case.rounded(dtype))


def with_awkward_nodes(op):
    """They lie on a landmark, close to one, opposite one on the sphere, far out, and at 0."""
    case = build(op, rows=37, width=32).rounded(F32)
    v, coreset = case.first, case.arguments["coreset"]
    coreset[1] *= 0.55 / coreset[1].norm()
    v[2], v[5], v[20] = coreset[0], coreset[3] + 1e-4 * torch.randn(32), -3 * coreset[1]
    v[21] *= 1e8
    v[36] = 0
    return case


@on_cpu
@READOUTS
def test_awkward_nodes_among_others(cell, op):
    case = with_awkward_nodes(op)
    # Rounding the lifted points turns the direction between close ones, and so their gradient.
    case.first[5] += 0.01 * torch.randn(32)
    case.first[21] *= 1e-8
    assert_parity_with_a_fixed_coreset(case)


@on_cpu
@READOUTS
def test_no_node_changes_the_bits_of_another(cell, op):
    case = with_incoming(with_awkward_nodes(op))
    case.first[9, 1, 0] = torch.nan
    together = with_a_fixed_coreset(case)
    for row in range(37):
        arguments = case.arguments | {"v": case.first[row : row + 1]}
        alone = with_a_fixed_coreset(parity.Case(op, arguments, case.incoming[row : row + 1]))
        for name in "value", "v":
            assert_close(alone[name][0], together[name][row], rtol=0, atol=0, equal_nan=row == 9)


@on_cpu
@pytest.mark.parametrize("part", ["convs.0.fusion", "convs.1.fusion", "readout", "head"])
def test_a_hook_still_sees_its_module_and_changes_no_result(cell, part):
    model, x = nn.FMGNN(5, 32, 2, 3, coreset_size=9), torch.randn(20, 5)
    edge_index, calls = torch.randint(20, (2, 60)), []
    joined = model(x, edge_index)
    assert joined.grad_fn.name() == "CoresetLogitsBackward"
    model.get_submodule(part).register_forward_hook(lambda *_: calls.append(part))
    assert_close(model(x, edge_index), joined)
    assert calls == [part]


@on_cpu
@each_dtype(BF16, torch.float16)
def test_autocast_keeps_every_state_in_its_dtype(cell, dtype):
    model, x = nn.FMGNN(16, 32, 2, 3, coreset_size=9, dropout=0.3), torch.randn(50, 16)
    saved = []
    with (
        torch.autocast("cpu", dtype),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        assert model(x, torch.randint(50, (2, 60))).dtype == dtype
    assert [t.dtype for t in saved if t.dim() > 1 and len(t) == 50] == [dtype] * 5


@on_cpu
@pytest.mark.parametrize("output", ["stack", "mean"])
def test_a_batch_of_a_new_size_is_not_checked_in_full_again(cell, monkeypatch, output):
    conv = nn.FMGNNConv(4, 16, output=output)

    def step(nodes):
        out = conv(torch.randn(nodes, 4), torch.randint(nodes, (2, 3 * nodes + 1)))
        out.backward(torch.ones_like(out))

    step(10)
    monkeypatch.setattr("fmgnn_fast.ops._launch.check_signature", mock.Mock(side_effect=KeyError))
    step(17)
    v, graph = torch.ones(9, 1, 16, requires_grad=True), graph_of("hub", 9)
    fuse_aggregate(v, conv.fusion.lam, THREE, conv.bias, graph, output == "mean")
    with pytest.raises(KeyError):  # lengths that do not fit each other are checked in full
        fuse_aggregate(v[:3], conv.fusion.lam, THREE, conv.bias, graph, output == "mean")
