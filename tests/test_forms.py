"""The layer with a root term, a skip and a norm, in the library and in a run."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from fmgnn_fast import Graph, nn, ops

NODES = 40
FULL = {"root_weight": True, "residual": True, "norm": "batch", "merge_manifolds": True}
FORMS = [
    FULL,
    {"root_weight": True},
    {"residual": True, "norm": "layer"},
    {"merge_manifolds": True, "self_weight": 0.3, "hops": 2},
    FULL | {"edge_attention": True},
    FULL | {"curvatures": (0.0,)},
]


@pytest.fixture
def graph():
    torch.manual_seed(0)
    return Graph.from_edge_index(torch.randint(NODES, (2, 160)), NODES, torch.rand(160) / 2)


def by_formula(model, x, graph):
    """The model of the docstring, in training and without dropout, from the public ops."""

    def norm(module, x, scale):
        if module is None:
            return x
        axes = tuple(range(x.dim() - 1)) if module.kind == "batch" else -1
        var, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        return ((x - mean) / (var + 1e-5).sqrt() * module.weight + module.bias) * scale

    norms, x = model.norms or [None] * len(model.convs), x[:, None]
    scale = model.hidden_channels**-0.5
    for depth, conv in enumerate(model.convs):
        a = norm(norms[depth - 1], x, scale).relu() if depth else x
        out = start = ops.fuse_tangent(
            a @ conv.lin.weight.T, conv.fusion.lam, conv.fusion.k, conv.bias
        )
        for _ in range(conv.hops):
            out = torch.lerp(ops.aggregate(out, graph), start, conv.self_weight)
        out = out if conv.root is None else out + a @ conv.root.weight.T
        out = out.mean(1, keepdim=True) if conv.output == "mean" else out
        x = out + x if model.residual and depth else out
    return model.head(norm(model.head_norm, model.readout(norm(norms[-1], x, scale)), 1))


@pytest.mark.parametrize("form", [form for form in FORMS if "edge_attention" not in form], ids=str)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_model_follows_its_formula(graph, form, is_sparse):
    model, x = nn.FMGNN(6, 16, 3, 4, coreset_size=8, **form), torch.randn(NODES, 6).relu()
    for parameter in model.parameters():
        parameter.detach().add_(0.05 * torch.randn_like(parameter))
    exact, grad = copy.deepcopy(model).double(), torch.randn(NODES, 4)
    found = model(x.to_sparse_csr() if is_sparse else x, graph)
    wanted = by_formula(exact, x.double(), graph)
    assert_close(found, wanted.float(), rtol=1e-4, atol=1e-4)
    ours = torch.autograd.grad(found, list(model.parameters()), grad)
    theirs = torch.autograd.grad(wanted, list(exact.parameters()), grad.double())
    assert_close(ours, [one.float() for one in theirs], rtol=2e-3, atol=2e-3)


def test_a_layer_with_a_root_term_stays_fused(graph):
    model = nn.FMGNN(16, 16, 3, 4, dropout=0.2, **FULL)
    with torch.profiler.profile() as profile:
        model(torch.randn(NODES, 16), graph)
    names = [event.name.removeprefix("fmgnn_fast::") for event in profile.events()]
    counts = [names.count(op) for op in ("dropout_linear", "fuse_aggregate_mean", "fuse_aggregate")]
    assert counts == [3, 2, 1]
    assert not {"fuse_tangent", "aggregate", "aten::relu"} & set(names)


def test_both_products_see_one_mask_whether_or_not_a_hook_watches(graph):
    conv, x = nn.FMGNNConv(6, 8, root_weight=True), torch.randn(NODES, 6)

    def result():
        return conv(x, graph, dropout_first=0.5, generator=torch.Generator().manual_seed(1))

    state, plain, seen = torch.get_rng_state(), result(), []
    conv.root.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert_close(result(), plain)
    assert set((seen[0] / x).flatten().tolist()) == {0, 2}
    assert torch.equal(torch.get_rng_state(), state)


def test_the_features_have_a_dropout_of_their_own(graph):
    model, x = nn.FMGNN(6, 8, 1, dropout=0.9, input_dropout=0), torch.randn(NODES, 6)
    assert_close(model(x, graph), model.eval()(x, graph))


@pytest.mark.slow
def test_batch_norm_compiles_for_any_number_of_nodes():
    norm, states = nn.FMGNN(4, 6, 2, norm="batch").norms[0], torch.randn(7, 3, 6)
    compiled = torch.compile(norm, fullgraph=True, dynamic=True, backend="eager")
    assert_close(compiled(states), norm(states))


def test_batch_norm_takes_a_single_node_and_forgets_on_a_reset(graph):
    model = nn.FMGNN(-1, 8, 2, 3, **FULL)
    model(torch.randn(NODES, 6), graph)
    model = pickle.loads(pickle.dumps(model))
    x, no_edges = torch.randn(1, 6), torch.empty(2, 0, dtype=torch.long)
    assert_close(model(x, no_edges), model.eval()(x, no_edges))
    assert model.head_norm.running_mean.all()
    model.reset_parameters()
    assert not any(norm.running_mean.any() for norm in (*model.norms, model.head_norm))


def test_what_a_form_cannot_do_is_named():
    x, edges = torch.randn(3, 4), torch.tensor([[0, 1], [1, 0]])
    with pytest.raises(ValueError, match="norm must be one of batch, layer"):
        nn.FMGNN(4, 8, 2, norm="group")
    with pytest.raises(ValueError, match=r"bipartite .* root_weight"):
        nn.FMGNNConv(4, 8, root_weight=True)((x, x[:2]), edges)
    with pytest.raises(ValueError, match="root_weight=True"):
        nn.FMGNNConv(4, 8).root_term(x)
