"""The registered ops under opcheck and `debug`, and the compiler on each form of a graph.

test_with_torch.py holds every public name to the rest of PyTorch.
"""

import subprocess
import sys

import pytest
import torch
from judge import every_op_and_method
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric import EdgeIndex

import fmgnn_fast
from fmgnn_fast import Graph, backends
from fmgnn_fast.backends.kernel import Kernel
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.nn import FMGNN, FMGNNConv, HGCNConv

MODULES = {
    "FMGNN": lambda **options: FMGNN(5, 4, 2, 3, coreset_size=6, **options),
    "FMGNNConv": lambda **options: FMGNNConv(5, 4, hops=2, self_weight=0.1, **options),
    "HGCNConv": lambda **options: HGCNConv(5, 4, learn_curvature=True, **options),
}
each_module = pytest.mark.parametrize("name", MODULES)


def one_quick(parameter, values, quick):
    """Tracing takes seconds, so all values but one are marked slow."""
    cases = [pytest.param(value, marks=[pytest.mark.slow] * (value != quick)) for value in values]
    return pytest.mark.parametrize(parameter, cases)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def module_named(name, **options):
    torch.manual_seed(0)
    module = MODULES[name](**options)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return module


def graph_of(nodes):
    return torch.randn(nodes, 5), torch.randint(nodes, (2, 3 * nodes + 1))


def with_gradients(out, leaves):
    return out, torch.autograd.grad(out.float().sin().sum(), list(leaves))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fmgnn_fast":
            self.calls.append((op, [a.detach() if torch.is_tensor(a) else a for a in args]))
        return op(*args, **kwargs or {})


@one_quick("op", every_op_and_method.args[1], "cdist")
def test_opcheck(op):
    with Recorder() as recorder:
        parity.evaluate(parity.build(op, rows=5, width=3, columns=4).rounded(torch.float32))
    assert len(recorder.calls) == 2
    for overload, args in recorder.calls:
        assert set(torch.library.opcheck(overload, args).values()) == {"SUCCESS"}


def test_an_op_of_two_arguments_compiles_with_no_gradient():
    function = torch.compile(fmgnn_fast.ops.expmap0, fullgraph=True, backend="eager")
    v = torch.randn(5, 3)
    assert_close(function(v, -1.0), fmgnn_fast.ops.expmap0(v, -1.0))


def test_an_op_that_gets_one_tensor_several_times_compiles():
    def attend(x):
        return fmgnn_fast.lorentz.attention(x, x, x, -1.0, score="squared_distance")

    x = torch.randn(1, 2, 5, 3, requires_grad=True)
    outs = torch.compile(attend, fullgraph=True, backend="aot_eager")(x), attend(x)
    assert_close(*(with_gradients(out, [x]) for out in outs))


@pytest.mark.parametrize(
    ("name", "compiler"),
    [("FMGNNConv", "aot_eager"), pytest.param("FMGNN", "inductor", marks=pytest.mark.slow)],
)
def test_a_compiled_layer_checks_its_edges(name, compiler):
    module = module_named(name)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=compiler)
    for nodes, stance in ((9, "default"), (14, "fail_on_recompile")):
        x, edges = graph_of(nodes)
        with torch.compiler.set_stance(stance):
            outs = compiled(x, edges), module(x, edges)
        assert_close(*(with_gradients(out, module.parameters()) for out in outs))
    with pytest.raises(IndexError, match="edge_index"):
        compiled(x, edges + 1000)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["cached", "Graph", "EdgeIndex", "weighted", "attention"])
def test_other_forms_compile(form):
    module = module_named("FMGNNConv", cached=form == "cached", edge_attention=form == "attention")
    x, edges = graph_of(9)
    rest = {
        "Graph": (Graph.from_edge_index(edges, 9),),
        "EdgeIndex": (EdgeIndex(edges),),
        "weighted": (edges, torch.rand(edges.shape[1])),
    }.get(form, (edges,))
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for _ in range(2):
        outs = compiled(x, *rest), module(x, *rest)
        assert_close(*(with_gradients(out, module.parameters()) for out in outs))


@each_module
def test_a_conv_gives_a_half_under_autocast(name):
    with torch.autocast("cpu", torch.bfloat16):
        assert module_named(name)(*graph_of(9)).dtype == torch.bfloat16


@every_op_and_method
def test_debug_passes_right_kernels(op):
    case = parity.build(op).rounded(torch.float32)
    with fmgnn_fast.debug():
        checked = parity.evaluate(case)
    assert_close(checked, parity.evaluate(case), rtol=0, atol=0)


@pytest.mark.parametrize(("wrong", "what"), [(0, "result of logmap0"), (1, "logmap0's x")])
@pytest.mark.parametrize("error", [0.1, torch.nan])
def test_debug_names_the_op_and_the_first_bad_row(wrong, what, error, monkeypatch):
    kernel = backends.kernel("cpu", "logmap0")
    passes = [kernel.forward, kernel.backward]
    right = passes[wrong]

    def spoiled(*args):
        result = right(*args)
        (result[0] if wrong else result)[7::4, 2] += 5 * error
        return result

    passes[wrong] = spoiled
    monkeypatch.setattr(backends, "kernel", lambda *names: Kernel(*passes))
    parity.evaluate(parity.build("logmap0"))
    with fmgnn_fast.debug(), pytest.raises(RuntimeError, match=f"{what} on cpu .* row 7:"):
        parity.evaluate(parity.build("logmap0"))


@pytest.mark.slow
def test_without_the_extension_the_reference_runs_and_says_so_once():
    program = (
        "import sys, warnings; sys.modules['fmgnn_fast._C'] = None\n"
        "import torch, fmgnn_fast; warnings.simplefilter('always')\n"
        "for _ in range(2): x = fmgnn_fast.ops.project(torch.ones(1), 1.0)\n"
        "print(fmgnn_fast.backend_for(x), x.item())"
    )
    run = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert run.stdout.split() == ["reference", "1.0"], run.stderr
    assert run.stderr.count("no C++ compiler") == 1
