"""The table "With PyG and PyTorch" of docs/api.md, for every public op, layer and method."""

import copy
import io
import random

import pytest
import torch
from public_calls import (
    LAYERS,
    METHODS,
    OPS,
    answers,
    as_leaves,
    example,
    layer,
    leaves_of,
    loss_of,
)
from stand_in_gpu import on_stand_in_gpu
from stand_in_gpu.counts import counted
from torch.autograd.functional import hessian, jacobian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import Sequential
from torch_geometric.nn.inits import reset

from fmgnn_fast import backend_for, backends, ops, use_backend

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")

F64 = torch.float64
EVERYTHING = [*OPS, *LAYERS, *METHODS]
FLOAT32 = {"rtol": 1e-4, "atol": 1e-4}

each_call = pytest.mark.parametrize("name", EVERYTHING)
each_layer = pytest.mark.parametrize("name", LAYERS)


def each_call_but_quickly(*quick):
    """Tracing takes long, so all other names are marked slow."""
    cases = [pytest.param(n, marks=[pytest.mark.slow] * (n not in quick)) for n in EVERYTHING]
    return pytest.mark.parametrize("name", cases)


def in_float64(name, **options):
    module, inputs = example(name, n=4, m=3, **options)
    return module.double(), as_leaves(inputs, F64)


def as_function(module, inputs):
    """A function of all leaves, and those."""
    state = {name: x for name, x in module.named_parameters() if x.requires_grad}

    def function(*leaves):
        rest = iter(leaves)
        given = tuple(next(rest) if x.requires_grad else x for x in inputs)
        return torch.func.functional_call(module, dict(zip(state, rest, strict=True)), given)

    return function, tuple(leaves_of(module, inputs))


def assert_near(found, expected, share):
    """Each is held to its own size, or to a share of the largest if its terms have cancelled."""
    largest = max(x.norm() for x in expected)
    for mine, right in zip(found, expected, strict=True):
        assert (mine - right).norm() <= share * max(right.norm(), largest / 20)


@pytest.mark.parametrize("name", OPS)
def test_backend_for_knows_it(name):
    path, x = name.split()[0], torch.ones(1)
    for spelling in path, path.partition(".")[2]:
        assert backend_for(x, spelling) in backends.NAMES
        with use_backend("reference"):
            assert backend_for(x, spelling) == "reference"


@each_call_but_quickly("ops.midpoint", "nn.FMGNNConv")
def test_it_compiles_whole_and_once(name):
    torch.compiler.reset()
    module, inputs = example(name)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(answers(compiled, inputs), answers(module, inputs), **FLOAT32)
    larger = example(name, n=14, m=11)[1]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(answers(compiled, larger), answers(module, larger), **FLOAT32)


@each_call_but_quickly("ops.midpoint of weights", "nn.FMGNNConv")
def test_an_exported_program_takes_other_sizes_and_trains(name):
    (module, inputs), larger = example(name, learn_curvature=False), example(name, n=14, m=11)[1]
    dynamic = torch.export.ShapesCollection()
    for x, other in zip(inputs, larger, strict=True):
        axes = [axis for axis in range(x.dim()) if x.shape[axis] != other.shape[axis]]
        dynamic[x] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, inputs, dynamic_shapes=dynamic), file)
    loaded, leaves = torch.export.load(file).module(), [x for x in larger if x.requires_grad]
    assert_close(answers(loaded, larger, leaves), answers(module, larger, leaves), **FLOAT32)


@each_call
def test_a_trace_takes_other_sizes_and_trains(name):
    nodes = 9 if name.endswith("on a graph") else 14  # a `Graph` takes them as a Python number
    (module, inputs), larger = example(name), example(name, n=nodes, m=11)[1]
    traced = torch.jit.trace(module, inputs)
    leaves = leaves_of(module, larger)
    assert_close(answers(traced, larger, leaves), answers(module, larger, leaves), **FLOAT32)


@each_call_but_quickly("lorentz.attention", "nn.LorentzBatchNorm")
def test_make_fx_follows_the_inputs(name):
    module, inputs = example(name)
    recorded, others = make_fx(module)(*inputs), [x.flip(-1) for x in inputs]
    assert_close(recorded(*others), module(*others), **FLOAT32)


@each_call
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.pairwise
def test_autocast(name, half):
    module, inputs = example(name)
    with torch.autocast("cpu", half):
        out = module(*inputs)
    found = answers(lambda *_: out, inputs, leaves_of(module, inputs))
    assert_near(found, answers(module, inputs), 0.05)


@each_call
def test_mixed_precision_with_a_scaler(name):
    """Its inputs are halves, as from a linear layer. Steps that overflow leave no trace."""
    module, inputs = example(name)
    leaves = leaves_of(module, inputs)
    expected = torch.autograd.grad(loss_of(module(*inputs)), leaves, materialize_grads=True)
    optimizer, scaler = torch.optim.SGD(leaves, lr=0), torch.amp.GradScaler("cpu", 2.0**20)
    scales = [None]
    while scaler.get_scale() != scales[-1] and len(scales) < 20:
        scales.append(scaler.get_scale())
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            out = module(*(x.half() if x.is_floating_point() else x for x in inputs))
        scaler.scale(loss_of(out)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() >= 16
    assert_near([torch.zeros_like(x) if x.grad is None else x.grad for x in leaves], expected, 0.02)
    assert module.eval()(*inputs).isfinite().all()


@pytest.mark.parametrize("name", [n for n in OPS if n.endswith(("loss", "distortion"))])
def test_a_loss_is_float32_under_autocast(name):
    module, inputs = example(name)
    halves = as_leaves(inputs, torch.float16)
    with torch.autocast("cpu", torch.float16):
        loss = module(*halves)
    assert loss.dtype == torch.float32
    assert_close(loss, module(*as_leaves(halves, torch.float32)))
    assert module(*halves).dtype == torch.float16


@each_call
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.pairwise
def test_gradient_checkpointing(name, reentrant):
    module, inputs = example(name)
    leaves, (_, *expected) = leaves_of(module, inputs), answers(module, inputs)
    loss_of(checkpoint(module, *inputs, use_reentrant=reentrant)).backward()
    assert_close([torch.zeros_like(x) if x.grad is None else x.grad for x in leaves], expected)


@each_call
@pytest.mark.parametrize("learn_curvature", [False, True])
@pytest.mark.pairwise
def test_training_can_follow_inference_mode(name, learn_curvature):
    module, inputs = example(name, learn_curvature=learn_curvature)
    expected = answers(copy.deepcopy(module), as_leaves(inputs))
    with torch.inference_mode():
        assert_close(module(*inputs), expected[0])
    assert_close(answers(module, inputs), expected)


@each_call
def test_batched_gradients(name):
    function, leaves = as_function(*in_float64(name))
    assert_close(jacobian(function, leaves, vectorize=True), jacobian(function, leaves))


def test_a_sparse_gradient_is_dense_where_torch_needs_that():
    _, (x, *indices) = in_float64("ops.sampled_loss")
    sparse, dense = (
        lambda x, sparse=sparse: ops.sampled_loss(x, *indices, (0, -1, 1), sparse_grad=sparse)
        for sparse in (True, False)
    )
    found = jacobian(sparse, x, vectorize=True), torch.func.jacrev(sparse)(x)
    assert_close(found, (jacobian(dense, x),) * 2)


@each_call_but_quickly("ops.cdist", "lorentz.attention", "nn.HGCNConv")
def test_double_backward(name):
    function, leaves = as_function(*in_float64(name))
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True, check_batched_grad=True)
    of_first = lambda x: loss_of(function(x, *leaves[1:]))  # noqa: E731
    assert_close(
        hessian(of_first, leaves[0], vectorize=True), torch.func.hessian(of_first)(leaves[0])
    )


@each_call_but_quickly("ops.midpoint", "lorentz.attention", "nn.LorentzBatchNorm")
def test_vmap_grad_and_jvp(name):
    module, inputs = in_float64(name)
    function, (first, *rest) = as_function(module, inputs)
    gradient = torch.func.grad(lambda *x: loss_of(function(*x)), tuple(range(1 + len(rest))))
    batch = torch.stack([first.flip(0), first])
    each = torch.vmap(gradient, (0, *[None] * len(rest)))(batch, *rest)
    _, *expected = answers(module, inputs)
    assert_close([x[1] for x in each], expected)
    leaves = first, *rest
    tangents = tuple(map(torch.randn_like, leaves))
    slope = torch.func.jvp(lambda *x: loss_of(function(*x)), leaves, tangents)[1]
    assert_close(slope, sum((g * t).sum() for g, t in zip(expected, tangents, strict=True)))


@pytest.mark.parametrize("name", [name for name in OPS if not name.endswith(("graph", "ranks"))])
@on_stand_in_gpu
def test_an_op_does_not_wait_for_a_gpu(name):
    """test_waits.py has the layers. `ranks` and a new `Graph` wait, to check their indices."""
    module, inputs = example(name)
    expected = answers(module, inputs)
    module, inputs = module.to("cuda:0"), [x.to("cuda:0") for x in inputs]
    answers(module, inputs)
    with counted() as counts:
        found = answers(module, inputs)
    assert not counts.waits + counts.copies, counts
    assert_close([x.cpu() for x in found], expected, **FLOAT32)


@each_layer
def test_copies_pickles_and_sequential(name):
    module, inputs = example(name)
    expected, file = module(*inputs), io.BytesIO()
    torch.save(module, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    random.seed(name)  # PyG draws the name under which it keeps the code of a Sequential
    sequential = Sequential("x, e, w", [(module, f"{', '.join('xew'[: len(inputs)])} -> x")])
    three = (*inputs, None, None)[:3]
    for out in copy.deepcopy(module)(*inputs), loaded(*inputs), sequential(*three):
        assert torch.equal(out, expected)


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


@each_layer
@pytest.mark.parametrize("tool", ["prune", "parametrize"])
@pytest.mark.pairwise
def test_every_parameter_can_be_pruned_or_parametrized(name, tool):
    module, inputs = example(name)
    plain = copy.deepcopy(module)
    for path, parameter in plain.named_parameters():
        owner, _, attribute = path.rpartition(".")
        if tool == "parametrize":
            parametrize.register_parametrization(module.get_submodule(owner), attribute, Doubled())
            parameter.detach().mul_(2)
        elif attribute != "k" and parameter.dim():
            mask = torch.arange(parameter.numel()).view_as(parameter) % 3 != 1
            prune.custom_from_mask(module.get_submodule(owner), attribute, mask)
            parameter.detach().mul_(mask)
    for _ in range(2):  # a pruned weight that is not made anew has lost its graph by then
        found, expected = (answers(m, inputs)[:2] for m in (module, plain))
        assert_close(found, expected, **FLOAT32)


@each_layer
@pytest.mark.parametrize("learn_curvature", [False, True])
@pytest.mark.pairwise
def test_a_layer_built_on_meta_resets_to_an_ordinary_one(name, learn_curvature):
    with torch.device("meta"):
        late = layer(name, learn_curvature)
    assert all(tensor.is_meta for tensor in late.state_dict().values())
    for tensor in late.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    ordinary, inputs = layer(name, learn_curvature), example(name)[1]
    start = copy.deepcopy(dict(ordinary.named_buffers()))
    for module in (late, ordinary):
        torch.manual_seed(1)
        reset(module)
    assert_close(dict(late.named_buffers()), start, atol=0, rtol=0)
    assert torch.equal(late(*inputs), ordinary(*inputs))
