"""A warm step never waits for a GPU, and repeats its bits. The stand-in counts."""

import contextlib
import io
import warnings
from unittest import mock

import pytest
import torch
from public_calls import example
from stand_in_gpu import on_stand_in_gpu
from stand_in_gpu.counts import counted
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csc_tensor, to_torch_csr_tensor
from training_helpers import Killed, communities, learner_for, small_fit

from fmgnn_fast import nn
from fmgnn_fast.app.train.learner import Learner, Score
from fmgnn_fast.app.train.loop import Loop
from fmgnn_fast.app.train.settings import HYBRID, RIVALS

GPU, NODES = torch.device("cuda", 0), 30
LEARNED = {"learn_curvature": True}
ON_GRAPHS = {
    "FMGNN": lambda **more: nn.FMGNN(6, 4, 2, 3, coreset_size=5, **more),
    "FMGNN with all": lambda **more: nn.FMGNN(
        6, 4, 2, coreset_size=5, hops=2, self_weight=0.2, edge_attention=True, **LEARNED, **more
    ),
    "FMGNNConv": lambda **more: nn.FMGNNConv(6, 4, hops=2, **more),
    "HGCNConv": lambda **more: nn.HGCNConv(6, 4, **more),
    "HGCNConv with all": lambda **more: nn.HGCNConv(
        6, 4, attention=True, local_aggregation=True, **LEARNED, **more
    ),
}
# Each with the shape of its input.
ON_ROWS = {
    "CoresetReadout": (lambda **more: nn.CoresetReadout(4, 5, **more), (9, 3, 4)),
    "ManifoldFusion": (nn.ManifoldFusion, (9, 3, 4)),
    "HyperbolicMLR": (lambda **more: nn.HyperbolicMLR(4, 3, **more), (9, 4)),
    "PoincareLinear": (lambda **more: nn.PoincareLinear(4, 3, **more), (9, 4)),
    "LorentzLinear": (lambda **more: nn.LorentzLinear(4, 3, **more), (9, 4)),
    "LorentzBatchNorm": (lambda **more: nn.LorentzBatchNorm(4, **more), (9, 4)),
}
ON_IMAGES = [name for name in nn.__all__ if name.endswith(("2d", "ReLU", "Residual"))]
ON_TRIPLES = ("RotH", "AttH", "MuRP")


def graph_inputs(form):
    x, edges, weights = torch.randn(NODES, 6) / 5, torch.randint(NODES, (2, 90)), torch.rand(90)
    edges[:, :3] = 7  # a repeated loop
    return {
        "edge_index": lambda: [x, edges],
        "int32": lambda: [x, edges.int()],
        "EdgeIndex": lambda: [x, edges],
        "weighted": lambda: [x, edges, weights],
        "trained weights": lambda: [x, edges, weights.requires_grad_()],
        "sparse features": lambda: [x.relu().to_sparse_csr(), edges],
        "COO": lambda: [x, to_torch_coo_tensor(edges, weights, NODES)],
        "CSR": lambda: [x, to_torch_csr_tensor(edges, weights, NODES)],
        "CSC": lambda: [x, to_torch_csc_tensor(edges, weights, NODES)],
    }[form]()


def check_layer(layer, inputs, wrap=lambda inputs: inputs):
    """Its second step on the GPU waits for nothing, and gives the CPU's results."""

    def step(inputs):
        out = layer(*inputs)
        leaves = [x for x in (*layer.parameters(), *inputs) if x.requires_grad]
        return [out, *torch.autograd.grad(out.square().sum(), leaves, materialize_grads=True)]

    expected = [step(inputs) for _ in range(2)][-1]
    layer.to(GPU)
    moved = wrap([x.detach().to(GPU).requires_grad_(x.requires_grad) for x in inputs])
    step(moved)
    with counted() as counts:
        found = step(moved)
    assert not counts.waits + counts.copies + counts.unordered_sums, counts
    assert not counts.cache_misses, counts.cache_misses
    assert_close([x.cpu() for x in found], expected, rtol=1e-4, atol=1e-4)


def test_every_layer_is_counted():
    assert {*ON_GRAPHS, *ON_ROWS, *ON_IMAGES, *ON_TRIPLES, "FermiDiracDecoder"} >= set(nn.__all__)


@pytest.mark.parametrize("name", ON_GRAPHS)
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        "edge_index",
        "int32",
        "EdgeIndex",
        "weighted",
        "trained weights",
        "sparse features",
        "COO",
        "CSR",
        "CSC",
    ],
)
@on_stand_in_gpu
def test_a_layer_on_a_graph_does_not_wait(name, cached, form):
    def wrap(inputs):
        return [inputs[0], EdgeIndex(inputs[1])] if form == "EdgeIndex" else inputs

    check_layer(ON_GRAPHS[name](cached=cached), graph_inputs(form), wrap)


@pytest.mark.parametrize("name", ON_ROWS)
@pytest.mark.parametrize("learn_curvature", [False, True])
@on_stand_in_gpu
def test_a_layer_on_rows_does_not_wait(name, learn_curvature):
    make, shape = ON_ROWS[name]
    check_layer(make(learn_curvature=learn_curvature), [(torch.randn(shape) / 5).requires_grad_()])


@pytest.mark.parametrize("name", ON_IMAGES)
@pytest.mark.parametrize("learn_curvature", [False, True])
@on_stand_in_gpu
def test_a_layer_on_images_does_not_wait(name, learn_curvature):
    check_layer(*example(f"nn.{name}", learn_curvature=learn_curvature))


@pytest.mark.parametrize("name", ON_TRIPLES)
@on_stand_in_gpu
def test_a_model_of_triples_does_not_wait(name):
    check_layer(*example(f"nn.{name}"))


@on_stand_in_gpu
def test_a_bipartite_layer_and_the_decoder_do_not_wait():
    class Bipartite(nn.FMGNNConv):
        def forward(self, x, edges, weights):
            return super().forward((x, x[:10]), edges, weights)

    x, edges, weights = graph_inputs("trained weights")
    check_layer(nn.FermiDiracDecoder(), [x.requires_grad_(), edges])
    check_layer(Bipartite(6, 4), [x, torch.stack([edges[0], edges[1] % 10]), weights])


@pytest.mark.slow
@on_stand_in_gpu
def test_a_compiled_layer_does_not_wait():
    layer = nn.HGCNConv(6, 4).to(GPU)
    x, edges, weights = (part.to(GPU) for part in graph_inputs("weighted"))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(x, edges, weights)
    with counted() as counts:
        out = compiled(x, edges, weights)
        out.sum().backward()
    assert not counts.waits + counts.unordered_sums, counts
    assert_close(out, layer(x, edges, weights))
    assert compiled(x, edges - 1, weights).isnan().all()


@pytest.mark.parametrize(("row", "index"), [(0, -1), (1, NODES), (1, 2**32)])
@on_stand_in_gpu
def test_a_bad_edge_is_an_error_in_the_first_call_and_nan_everywhere_later(row, index):
    x, edges = (part.to(GPU) for part in graph_inputs("edge_index"))
    bad = edges.clone()
    bad[row, 5] = index
    for make in ON_GRAPHS.values():
        layer = make().to(GPU)
        with pytest.raises(IndexError, match=f"edge_index must hold .* got {index}"):
            layer(x, bad)
        assert layer(x, edges).isfinite().all()
        # The CPU kernels behind the stand-in raise on any index that is out of range.
        assert layer(x, bad).isnan().all()


@on_stand_in_gpu
def test_an_adjacency_with_bad_offsets_gives_nan():
    layer, x = nn.HGCNConv(6, 4).to(GPU), torch.rand(3, 6).to(GPU)
    for offsets, is_bad in ([0, 1, 2, 3], False), ([0, 10**7, 2, 3], True), ([0, 1, 2, 2], True):
        parts = (torch.tensor(part, device=GPU) for part in (offsets, [1, 2, 0], [1.0] * 3))
        matrix = torch.sparse_csr_tensor(*parts, (3, 3), device=GPU, check_invariants=False)
        assert layer(x, matrix).isnan().tolist() == [[is_bad] * 4] * 3, offsets


def with_words(data):
    data.x = (torch.rand(data.num_nodes, 70) < 0.1).float().to_sparse_csr()


def with_weights(data):
    data.edge_index = data.edge_index[:, ::2]
    data.edge_weight = 0.5 + torch.arange(data.num_edges) % 3


SAMPLED = {"batch_size": 32, "max_batches": 2}
RUNS = {
    "nodes": ("node", None, {}),
    "words": ("node", with_words, {"scaling": "words", "consistency": 1, "class_weights": True}),
    "attention": ("node", with_weights, {"edge_attention": True, "learn_curvature": True}),
    "no features": ("node", lambda data: data.pop("x"), {}),
    "deep": ("node", None, {"root_weight": True, "residual": True, "norm": "batch"}),
    "links": ("link", None, {"mask_links": 0.2}),
    "all negatives": ("link", None, {"negatives": "all", "links_per_step": 50}),
    "weighted links": (
        "link",
        with_weights,
        {"directed": True, "mask_links": 0.2, "degree_features": True},
    ),
    "sampled nodes": ("node", None, SAMPLED | {"consistency": 1, "class_weights": True}),
    "sampled words": ("node", with_words, SAMPLED | {"scaling": "words"}),
    "sampled links": ("link", lambda data: data.pop("x"), SAMPLED | {"mask_links": 0.2}),
}
RUNS |= {name: ("node", None, {"model": name}) for name in RIVALS if name != HYBRID}


def learner_on(device, name, **more):
    task, change, options = RUNS[name]
    torch.manual_seed(0)
    data = communities(nodes=300)
    if change:
        change(data)
    return learner_for(data, task, device=device, **options | more)


def losses_of(learner):
    return torch.stack(list(Loop(learner).run())).tolist()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in RIVALS)) for name in RUNS]
)
@on_stand_in_gpu
def test_fit_waits_once_in_five_epochs(name):
    loop = Loop(learner_on(GPU, name, epochs=11))
    steps = loop.run()
    with warnings.catch_warnings(), counted() as first:
        warnings.simplefilter("error", RuntimeWarning)
        while loop.progress.epoch < 5:
            next(steps)
    with counted() as counts:
        while loop.progress.epoch < 10:
            next(steps)
    assert [event.split(" at ")[-1].split(":")[0] for event in counts.waits.elements()] == [
        "fmgnn_fast.app.train.best_epoch"
    ], counts
    assert not first.unordered_sums, first
    if "batch_size" in RUNS[name][2]:
        assert counts.cache_misses.total() <= counts.triton_launches.total() / 50, (
            counts.cache_misses
        )
    else:  # a graph for the step and one for the score, and no launch of ours beside them
        assert counts.replays.total() == 2 * 5, counts
        assert not counts.triton_launches + counts.copies, counts


@on_stand_in_gpu
def test_fit_sorts_its_sparse_features_once():
    learner = learner_on(GPU, "words")
    learner.step(slice(None), 0, 0)
    with counted() as counts:
        learner.step(slice(None), 1, 0)
    assert not [event for event in counts.torch_launches if event.startswith("sort")], counts


@pytest.mark.parametrize("name", ["words", "weighted links", "no features", "deep"])
@on_stand_in_gpu
def test_replayed_epochs_are_the_eager_ones(name):
    replayed, eager = (learner_on(GPU, name, epochs=7) for _ in range(2))
    eager.can_replay = False
    assert losses_of(replayed) == losses_of(eager)
    assert_close(replayed.network.state_dict(), eager.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["nodes", "words", "sampled nodes", "sampled links"])
@on_stand_in_gpu
def test_a_gpu_takes_the_steps_and_chooses_the_epoch_of_the_cpu(name):
    """Without dropout, which draws other numbers there."""
    loops = [
        Loop(learner_on(device, name, epochs=12, patience=3, dropout=0, lr=0.05))
        for device in (torch.device("cpu"), GPU)
    ]
    expected, found = (torch.stack(list(loop.run())).cpu() for loop in loops)
    assert_close(found[: len(expected)], expected, rtol=1e-3, atol=0)
    on_cpu, on_gpu = (loop.progress for loop in loops)
    assert (on_gpu.best_epoch, on_gpu.best_val) == (on_cpu.best_epoch, on_cpu.best_val), loops


@pytest.mark.parametrize(
    ("settings", "best", "last"),
    [
        ({"patience": 2}, 2, 5),  # the better fifth epoch comes after the CPU has stopped
        ({"patience": 2, "break_ties": True}, 5, 10),
        ({"patience": 7}, 5, 12),  # on time, though the look would be due at 10
        ({"patience": 4, "score_every": 3}, 6, 12),
    ],
)
@on_stand_in_gpu
def test_epochs_after_the_stall_do_not_count(settings, best, last):
    scores = [(0.1, 9), (0.5, 9), (0.5, 8), (0.4, 1), (0.6, 9), (0.6, 9), (0.1, 1)]
    scores += [(0.9, torch.nan) if settings["patience"] == 2 else (0.1, 1)] * 9
    values = iter(torch.tensor(scores, dtype=torch.float64, device=GPU))
    learner = learner_on(GPU, "nodes", **{"epochs": 99, "break_ties": False} | settings)
    learner.can_replay, learner.validate = False, lambda: Score(*next(values))
    loop, bias = Loop(learner), learner.network.gnn.head.bias
    biases = [bias.tolist() for _ in loop.run()]
    assert (loop.progress.best_epoch, loop.progress.epoch) == (best, last), loop.progress
    assert bias.tolist() == biases[best - 1]


@on_stand_in_gpu
def test_a_run_that_diverges_is_stopped_at_the_next_look():
    loop = Loop(learner_on(GPU, "nodes", epochs=99, lr=1e30))
    with pytest.raises(FloatingPointError, match="diverged"):
        list(loop.run())
    assert loop.progress.epoch == 5, loop.progress


@on_stand_in_gpu
def test_fit_goes_on_eagerly_if_the_capture_fails_half_way():
    def waiting(learner, *args):
        loss = backward(learner, *args)
        return loss + 0 * loss.item()

    expected, backward = losses_of(learner_on(GPU, "links", epochs=5)), Learner.backward
    with mock.patch.object(Learner, "backward", waiting), pytest.warns(RuntimeWarning) as warned:
        found = [losses_of(learner_on(GPU, "links", epochs=5)) for _ in range(2)]
    assert found == [expected] * 2
    assert ["could not be captured" in str(warning.message) for warning in warned] == [True]


@pytest.mark.slow
@on_stand_in_gpu
def test_the_progress_bar_adds_no_wait():
    def waits(epochs):
        with counted() as counts, contextlib.redirect_stderr(io.StringIO()):
            small_fit(communities(), device="cuda", progress=True, epochs=epochs)
        return counts.waits.total()

    assert waits(20) - waits(10) <= 2


@pytest.mark.parametrize(
    ("task", "options", "last_device"),
    [
        ("node", {"dropout": 0}, "cpu"),
        pytest.param("link", {}, "cuda", marks=pytest.mark.slow),
        pytest.param("link", SAMPLED, "cuda", marks=pytest.mark.slow),
    ],
)
@on_stand_in_gpu
def test_a_run_resumes_from_between_two_looks(tmp_path, task, options, last_device):
    def dying(loop):
        if loop.progress.epoch == 8:
            raise Killed
        return state(loop)

    data, options, state = communities(False, 300), options | {"epochs": 12}, Loop.state
    whole = small_fit(data, task, device="cuda", **options)
    with (
        mock.patch("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0),
        mock.patch.object(Loop, "state", dying),
        pytest.raises(Killed),
    ):
        small_fit(data, task, device="cuda", out=tmp_path, **options)
    resumed = small_fit(data, task, device=last_device, out=tmp_path, resume=True, **options)
    assert resumed.scores == whole.scores, (resumed.scores, whole.scores)
    tolerance = 0 if last_device == "cuda" else 1e-3
    assert_close(resumed.embed(data), whole.embed(data), rtol=0, atol=tolerance)
