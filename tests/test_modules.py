"""The layers under torch's tools for modules: hooks, tracing, the meta device and state dicts."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune, spectral_norm
from torch.testing import assert_close
from torch_geometric.nn import GCNConv

from fmgnn_fast.nn import FMGNN, CoresetReadout, FMGNNConv, HGCNConv, ManifoldFusion

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore::torch.jit.TracerWarning")

WIDTH = 5
LAYERS = {
    "FMGNN": lambda **options: FMGNN(WIDTH, 4, 2, 3, coreset_size=6, **options),
    "FMGNNConv": lambda **options: FMGNNConv(WIDTH, 4, hops=2, self_weight=0.1, **options),
    "HGCNConv": lambda **options: HGCNConv(WIDTH, 4, **options),
    "local HGCNConv": lambda **options: HGCNConv(
        WIDTH, 4, attention=True, local_aggregation=True, **options
    ),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def graph_of(nodes):
    return torch.randn(nodes, WIDTH).relu(), torch.randint(nodes, (2, 3 * nodes))


TOOLS = {
    "prune": lambda module: prune.l1_unstructured(module, "weight", 0.5),
    "spectral_norm": spectral_norm,
    "parametrized spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "hook": lambda module: module.register_forward_hook(lambda _, args, out: out.tanh()),
    "backward hook": lambda module: module.register_full_backward_pre_hook(
        lambda _, grads: (-grads[0],)
    ),
}


def trained(module, inputs):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        module(*inputs).sin().sum().backward()
        optimizer.step()
    return module(*inputs)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("layout", [torch.Tensor.clone, torch.Tensor.to_sparse_csr])
def test_tools_act_on_lin_as_on_gcns(tool, layout):
    ours = FMGNNConv(WIDTH, 4, curvatures=[0], output="mean", bias=False)
    gcn, (x, edges) = GCNConv(WIDTH, 4, bias=False), graph_of(9)
    gcn.lin.load_state_dict(ours.lin.state_dict())
    for conv in (ours, gcn):
        torch.manual_seed(1)
        TOOLS[tool](conv.lin)
    assert_close(trained(ours, (layout(x), edges)), trained(gcn, (x, edges)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("path", "name"), [("convs.1.lin", "weight"), ("convs.0.fusion", "lam"), ("head", "weight")]
)
def test_a_pruned_part_of_the_model_trains_as_if_masked(path, name):
    pruned, inputs = LAYERS["FMGNN"](), graph_of(9)
    masked = copy.deepcopy(pruned)
    part = prune.random_unstructured(pruned.get_submodule(path), name, 0.5)
    mask, weight = getattr(part, f"{name}_mask"), masked.get_parameter(f"{path}.{name}")
    weight.detach().mul_(mask)
    weight.register_hook(lambda grad: grad * mask)
    assert_close(trained(pruned, inputs), trained(masked, inputs), atol=1e-4, rtol=1e-4)


def test_other_modules_can_take_the_place_of_lin_and_the_head():
    model, inputs = LAYERS["FMGNN"](), graph_of(9)
    expected = model(*inputs).relu()
    model.convs[1].lin = torch.nn.Sequential(model.convs[1].lin)
    model.head = torch.nn.Sequential(model.head, torch.nn.ReLU())
    assert_close(model(*inputs), expected)


def test_hooks_run_once_for_each_call():
    conv, seen = HGCNConv(-1, 4), []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, out: seen.append((module, len(out)))
    ):
        conv(*graph_of(9))
    assert seen == [(conv.lin, 9), (conv, 9)]


RECORDERS = {
    "jit.trace": torch.jit.trace,
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
}


@pytest.mark.filterwarnings("ignore:`torch.jit")
@each_layer
@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("cached", [False, True])
def test_a_recorded_layer_follows_its_edges(name, recorder, cached):
    layer, first = LAYERS[name](cached=cached), graph_of(9)
    fresh, before = copy.deepcopy(layer), layer(*first)
    recorded = RECORDERS[recorder](layer, first)
    x, edges = graph_of(14 if recorder == "jit.trace" else 9)  # the others fix the shapes
    assert_close(recorded(x, edges), fresh(x, edges))
    with pytest.raises((IndexError, RuntimeError), match=r"edge_index|out of range"):
        recorded(x, edges + 100)
    assert torch.equal(layer(*first), before)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in LAYERS), ("FMGNN", {"edge_attention": True})],
    ids=[*LAYERS, "edge_attention"],
)
def test_a_traced_layer_trains_its_edge_weights(name, options):
    def weighted_graph_of(nodes):
        x, edges = graph_of(nodes)
        return x, edges, torch.rand(edges.shape[1], requires_grad=True)

    layer = LAYERS[name](**options)
    recorded, inputs = torch.jit.trace(layer, weighted_graph_of(9)), weighted_graph_of(14)
    ours, expected = recorded(*inputs), layer(*inputs)
    assert_close(ours, expected)
    trained, grad = [inputs[2], *layer.parameters()], torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(out, trained, grad) for out in (ours, expected)))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("grad", [False, True])
def test_a_traced_layer_follows_its_sparse_features(grad):
    conv, (x, edges) = LAYERS["FMGNNConv"]().requires_grad_(False), graph_of(9)

    def of_parts(offsets, columns, values):
        return conv(torch.sparse_csr_tensor(offsets, columns, values, (9, WIDTH)), edges)

    def parts(dense):
        sparse = dense.to_sparse_csr()
        return sparse.crow_indices(), sparse.col_indices(), sparse.values()

    of_parts(*parts(x))
    with torch.set_grad_enabled(grad):
        recorded = torch.jit.trace(of_parts, parts(x))
    assert_close(recorded(*parts(x.flip(0, 1))), conv(x.flip(0, 1), edges))


def test_curvatures_on_meta_are_refused():
    with torch.device("meta"), pytest.raises(ValueError, match="meta device"):
        ManifoldFusion(torch.tensor([0.0, -1.0]))


CURVED = {
    "FMGNN": lambda k: LAYERS["FMGNN"](curvatures=(0, k)),
    "FMGNNConv": lambda k: LAYERS["FMGNNConv"](curvatures=(k, 1)),
    "HGCNConv": lambda k: LAYERS["HGCNConv"](curvature=k),
    "ManifoldFusion": lambda k: ManifoldFusion((k, 1)),
    "CoresetReadout": lambda k: CoresetReadout(4, 6, curvatures=[k]),
}


@pytest.mark.parametrize("name", CURVED)
def test_a_state_dict_with_other_fixed_curvatures_is_named(name):
    file, other = io.BytesIO(), CURVED[name](-2.0)
    torch.save(CURVED[name](-0.3).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    CURVED[name](torch.tensor(-0.3)).load_state_dict(state)
    warned = pytest.warns(UserWarning, match="other fixed curvatures")
    with warned, pytest.raises(RuntimeError, match=r"curvatures \(.*-0.3.* has \(.*-2.0"):
        other.load_state_dict(state)
    with warned:
        assert other.load_state_dict(state, strict=False).unexpected_keys
    assert_close(other.state_dict(), state)
    # This format keeps the tensors alone, so there is nothing to compare.
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))


@each_layer
@pytest.mark.parametrize("weight", [-50.0, torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("form", ["cached", "trained", "matrix"])
def test_weights_that_would_give_nan_are_named(name, weight, form):
    x, edges = graph_of(9)
    weights = torch.ones(edges.shape[1]).index_fill(0, torch.tensor(4), weight)
    graph = edges, weights.requires_grad_(form == "trained")
    if form == "matrix":
        graph = (torch.sparse_coo_tensor(edges.flip(0), weights, (9, 9)),)
    with pytest.raises(ValueError, match=f"edge_weight .* negative, .* node {edges[1, 4]} "):
        LAYERS[name](cached=form == "cached")(x, *graph)


def test_signed_weights_with_positive_degrees_work_as_in_gcn():
    ours, gcn = HGCNConv(WIDTH, 4, curvature=0), GCNConv(WIDTH, 4)
    gcn.lin.load_state_dict(ours.lin.state_dict())
    inputs = torch.randn(3, WIDTH), torch.tensor([[0, 1, 2], [1, 2, 1]]), torch.tensor([-0.5, 1, 2])
    assert_close(ours(*inputs), gcn(*inputs))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("in_channels", {"in_channels": 10**12}),
        ("hidden_channels", {"hidden_channels": 10**6}),
        ("num_layers", {"num_layers": 10**9}),
        ("out_channels", {"out_channels": 10**9}),
        ("hops", {"hops": 10**9}),
        ("coreset_size", {"coreset_size": 10_000}),
        ("coreset_size", {"coreset_size": 4_000, "hidden_channels": 16_000}),
    ],
)
def test_a_size_past_its_limit_is_refused_by_name(name, sizes):
    with pytest.raises(ValueError, match=f"{name} must be at most .* limit"):
        FMGNN(**{"in_channels": 3, "hidden_channels": 4, "num_layers": 2} | sizes)
