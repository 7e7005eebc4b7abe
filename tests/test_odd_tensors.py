"""No call crashes the process: any kind of tensor, anywhere, gives the right result or an error."""

import pytest
import torch
from odd_tensors import apart, assert_right_or_refused
from optimizers import every_optimizer, gradient, optimizer_of, table, take_steps
from public_calls import LAYERS, METHODS, OPS, example
from test_launch_checks import recorded, registered

from fmgnn_fast import Graph, ops, use_backend
from fmgnn_fast.nn import FMGNN
from fmgnn_fast.op_table import TABLE


def tensors_in(arguments):
    return {name: x for name, x in arguments.items() if torch.is_tensor(x)}


@pytest.mark.parametrize("name", TABLE)
@apart
def test_both_passes_in_torch_ops(name):
    for op, arguments in (
        (
            registered(name, False),
            {argument: recorded(name)[argument] for argument in TABLE[name].arguments},
        ),
        (registered(name, True), recorded(name)),
    ):

        def call(tensors, op=op, arguments=arguments):
            return op("cpu", *(arguments | tensors).values())

        assert_right_or_refused(call, tensors_in(arguments))


@pytest.mark.parametrize("name", [*OPS, *LAYERS, *METHODS])
@apart
def test_the_inputs_and_parameters_of_a_public_call(name):
    module, inputs = example(name)
    given = {f"input {position}": x for position, x in enumerate(inputs)}

    def call(tensors):
        args = tuple(tensors.pop(name) for name in given)
        with torch.no_grad():
            return torch.func.functional_call(module, tensors, args)

    held = dict(module.state_dict())
    # Some examples pad, stack or scale an input themselves.
    prepared = given if name.startswith("geoopt.Lorentz") else ()
    prepared = ["input 0"] if name == "lorentz.attention with options" else prepared
    prepared = ["input 2"] if "entit" in name else prepared  # the next test gives that k itself
    assert_right_or_refused(call, given | held, read_by_torch=[*held, *prepared])


@pytest.mark.parametrize("function", [ops.entity_scores, ops.dist], ids=lambda f: f.__name__)
@apart
def test_a_curvature_for_each_row(function):
    x, y, k = torch.rand(5, 4) / 4, torch.rand(5, 4) / 4, -torch.rand(5, 1)
    assert_right_or_refused(lambda tensors: function(x, y, tensors["k"]), {"k": k})


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 0, 4)], ids=str)
@apart
def test_vectors_with_leading_axes_and_a_tensor_k(shape):
    given = {"x": 0.3 * torch.rand(shape), "y": 0.3 * torch.rand(shape), "k": torch.tensor(-0.5)}
    assert_right_or_refused(lambda tensors: ops.mobius_add(**tensors), given)


@pytest.mark.parametrize("name", ["dist", "cdist"])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.pairwise
@apart
def test_saved_tensors_that_a_hook_gives_back(name, create_graph):
    x, y = (0.3 * torch.rand(5, 3) for _ in range(2))

    def call(tensors):
        def unpack(saved):
            return tensors["y"] if saved.data_ptr() == y.data_ptr() else saved

        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, unpack):
            batch = (None,) if name == "cdist" else ()
            out = getattr(ops, name)(x.requires_grad_()[batch], y[batch], -1.0)
        return torch.autograd.grad(out.sum(), x, create_graph=create_graph)

    assert_right_or_refused(call, {"y": y[None] if name == "cdist" else y})


@pytest.mark.parametrize("name", [*OPS, *LAYERS])
@apart
def test_the_gradient_that_comes_back(name):
    module, inputs = example(name)
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    out = module(*inputs)

    def call(tensors):
        return torch.autograd.grad(out, leaves, tensors["grad"], True, materialize_grads=True)

    assert_right_or_refused(call, {"grad": torch.rand_like(out)}, read_by_torch=["grad"])


@every_optimizer
@pytest.mark.parametrize("manifold", ["flat", "curvature", "product"])
@pytest.mark.parametrize("way", ["assigned", "loaded"])
@apart
def test_all_that_an_optimizer_holds(name, manifold, way):
    first = optimizer_of(name, [start := table(manifold)], manifold)
    take_steps(first, [0])
    saved = first.state_dict()
    state = saved["state"][0] if way == "loaded" else first.state[start]

    def call(tensors):
        points = tensors.pop("parameter")
        points.grad, points.manifold = tensors.pop("grad"), getattr(start, "manifold", None)
        optimizer = optimizer_of(name, [points], manifold)
        if way == "loaded":
            optimizer.load_state_dict(saved | {"state": {0: state | tensors}})
        else:
            optimizer.state[points] = state | tensors
        optimizer.step()
        return points

    assert_right_or_refused(call, {"parameter": start, "grad": gradient(1), **tensors_in(state)})


@every_optimizer
@apart
def test_the_options_of_an_optimizer(name):
    def call(tensors):
        optimizer = optimizer_of(name, [table("curvature")])
        optimizer.param_groups[0].update(tensors)
        return take_steps(optimizer, [0])

    assert_right_or_refused(call, {"lr": torch.tensor(0.1), "curvature": torch.tensor(-0.5)})


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@apart
def test_the_edges_and_weights_of_a_graph(backend):
    def call(tensors):
        graph = Graph.from_edge_index(tensors["edges"], 5, tensors["weights"]).to("cpu")
        with use_backend(backend):
            return ops.aggregate(tensors["x"], graph)

    given = {"edges": torch.randint(5, (2, 9)), "weights": torch.rand(9), "x": torch.rand(5, 3)}
    assert_right_or_refused(call, given)


@pytest.mark.parametrize("role", ["x", "adjacency"])
@pytest.mark.parametrize("fault", ["offsets", "crow_indices", "col_indices", "values"])
@pytest.mark.pairwise
@apart
def test_a_broken_sparse_matrix_is_refused(role, fault):
    offsets = torch.tensor([0, 10**7 if fault == "offsets" else 1, 2, 3])
    parts = offsets, torch.arange(3), torch.ones(3)
    matrix = torch.sparse_csr_tensor(*parts, (3, 3), check_invariants=False)
    if fault != "offsets":
        getattr(matrix, fault)().untyped_storage().resize_(0)
    inputs = (matrix, torch.tensor([[0], [1]])) if role == "x" else (torch.ones(3, 3), matrix)
    with pytest.raises((IndexError, RuntimeError), match=r"must ascend from 0|resized or freed"):
        FMGNN(3, 4, 2, coreset_size=4)(*inputs)
