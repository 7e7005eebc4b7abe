"""A whole training step: forward, cross-entropy over all nodes, backward, and fused Adam."""

from itertools import cycle

import pytest
import torch
from harness import graphs, models
from harness.comparison import (
    Comparison,
    Contender,
    faster,
    memory_under,
    memory_within,
    on_backends,
    time_within,
)
from harness.graphs import GPU_SHAPE, Shape
from harness.runner import release_memory
from torch_geometric.nn import GCNConv

from fmgnn_fast.app.experiments.timing import classification_step
from fmgnn_fast.nn import FMGNNConv
from fmgnn_fast.ops import _launch

GRAPH_BYTES_PER_NODE = 3000  # the features, and each contender's own copy of 20 edges


class Step:
    def __init__(self, plan, variant, graph, dropout=None):
        self.plan, self.variant = plan, variant
        self.data, self.about = graphs.load(graph, plan, variant.dtype)
        self.settings = models.step_settings(plan, variant, dropout)
        self.inputs = [self.data.x, self.data.edge_index, self.data.y]

    def ours(self):
        return models.ours(self.data, self.settings, self.plan)

    def baselines(self, *kinds):
        return [models.baseline(self.data, self.settings, self.plan, kind) for kind in kinds]

    def gcns(self):
        return [models.gcn(self.data, self.settings, csr=csr) for csr in (False, True)]

    def comparison(self, rivals, targets):
        data, settings = self.data, self.settings
        about = (
            f"A training step on {self.about}, {data.x.shape[1]} features, {self.variant}, "
            f"K = {settings.coreset_size}, {settings.layers} layers, dropout {settings.dropout}"
        )
        parity = models.model_parity(self.plan, self.variant, sparse=data.x.is_sparse_csr)
        return Comparison(about, parity, [*self.ours(), *rivals], self.inputs, targets)


def gpu_only(plan):
    if not (plan.on_gpu or plan.tiny):
        pytest.skip("a size for GPUs")


@pytest.fixture(params=["dropout", "no dropout"])
def dropout(request, plan):
    return (plan.dropout or 0.5) if request.param == "dropout" else 0.0


@pytest.mark.parametrize("graph", ["Cora", "PubMed"])
def test_citations(compare, plan, graph, dropout):
    step = Step(plan, plan.variants[0], graph, dropout)
    # Compiling the whole model takes minutes.
    rivals = step.baselines("eager", *["compiled"] * plan.large) + step.gcns()
    compare(step.comparison(rivals, plan.either(cpu=[faster(10, "eager")], gpu=[])))


@pytest.mark.headline
def test_dblp(compare, plan, dropout):
    step = Step(plan, plan.variants[0], "DBLP", dropout)
    targets = [memory_under(4), memory_within(1, "GCN on edge_index")]
    if dropout:
        targets += [time_within(0.9, "GCN on CSR")]
    else:
        targets += [time_within(0.8, "GCN on edge_index"), time_within(1.4, "GCN on CSR")]
    # Plain PyTorch takes a minute here, so by default it runs in one of the two cases.
    plain = ["eager"] * bool(dropout or plan.large or plan.on_gpu) + ["compiled"] * plan.large
    targets += [faster(10, "eager")] * bool(plain)
    rivals = step.gcns() + step.baselines(*plain)
    compare(step.comparison(rivals, plan.either(cpu=targets, gpu=[])))


@pytest.mark.headline
def test_autocast(compare, plan):
    """Under autocast the states take half the bytes, but the features and the graph do not."""
    step = Step(plan, plan.variants[0], "DBLP", plan.dropout or 0.5)
    on_csr = models.gcn(step.data, step.settings, csr=True)
    in_float32 = step.ours()[0]._replace(name="ours in float32")
    contenders = [
        *models.ours(step.data, step.settings, plan, autocast=True),
        in_float32,
        on_csr._replace(name="GCN on CSR in float32"),
    ]
    # A CPU has no product with CSR in bfloat16, and on `edge_index` the GCN is slower than above.
    if plan.on_gpu or plan.size != "default":
        contenders.append(models.gcn(step.data, step.settings, csr=plan.on_gpu, autocast=True))
    targets = [
        time_within(0.9, "pyg"),
        time_within(0.8, in_float32.name),
        memory_within(0.6, in_float32.name),
    ]
    comparison = step.comparison([], plan.either(cpu=targets, gpu=[]))
    about = f"{comparison.about}, under autocast to bfloat16"
    compare(comparison._replace(about=about, contenders=contenders))


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.headline
@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("between", ["mean", "stack"])
@pytest.mark.parametrize("count", [32, 128])
def test_small_graphs(compare, plan, count, between):
    """`between` is the layers' output: one state for each node, or one in each manifold."""
    dtype, width = variant = plan.variants[0]
    settings, layers = models.step_settings(plan, variant), 3
    batches = graphs.batches(2 if plan.tiny else count, width, plan, dtype)

    def ever_new():
        """Real batches seldom repeat a shape, so no prepared launch may serve a second step."""
        for batch in cycle(batches):
            _launch._prepared.clear()
            yield batch

    def step(*convs):
        model = models.GraphClassifier(convs, width, graphs.BATCH_CLASSES).to(plan.device, dtype)
        return classification_step(model, (ever_new(),), batches[0].y, settings)

    def fused():
        outputs = [between] * (layers - 1) + ["mean"]
        return step(*(FMGNNConv(width, width, output=output) for output in outputs))

    def gcn():
        return step(*(GCNConv(width, width) for _ in range(layers)))

    contenders = [*on_backends(plan.backends(), fused), Contender("GCNConv", "pyg", gcn)]
    about = (
        f"A training step on a new batch of {count} graphs of {graphs.BATCH_NODES} nodes, "
        f'{layers} layers with output="{between}", {variant}, one thread'
    )
    compare(
        Comparison(
            about,
            models.model_parity(plan, variant, sparse=False),
            [contender._replace(same=False) for contender in contenders],
            [batches[0].x, batches[0].edge_index],
            plan.either(cpu=[time_within(1.25, "GCNConv")], gpu=[]),
        )
    )


def test_tenfold(compare, plan):
    nodes = 200_000 if plan.large or plan.on_gpu else 100_000
    small, large = (Step(plan, plan.variants[0], Shape(n, 10 * n)) for n in (nodes, 10 * nodes))
    name = "a tenth of the graph"
    tenth = small.ours()[0]._replace(name=name, same=False, inputs=small.inputs)
    targets = plan.either(cpu=[time_within(13, name), memory_within(11, name)], gpu=[])
    compare(large.comparison([tenth], targets))


def test_two_million(compare, plan, variant):
    gpu_only(plan)
    step = Step(plan, variant, GPU_SHAPE)
    on_csr = [contender for contender in step.gcns() if "CSR" in contender.name]
    compare(step.comparison(on_csr, [time_within(2.5, "GCN on CSR")]))


def test_largest_for_baseline(compare, plan, variant):
    gpu_only(plan)
    if variant.width != plan.variants[0].width and not plan.large:
        pytest.skip("each variant compiles for a minute or more: use --size=large")
    step = largest_step(plan, variant)
    targets = [faster(3, "compiled"), memory_within(0.25, "compiled")]
    compare(step.comparison(step.baselines("compiled"), targets))


def largest_step(plan, variant):
    """Finds the largest step that the baseline fits.

    Each size tried costs a compilation, so it starts from an estimate, and only goes down.
    """
    nodes = GPU_SHAPE.nodes
    if plan.on_gpu:
        per_node = models.ROWS_PER_NODE["compiled"] * variant.width * variant.dtype.itemsize
        free, _ = torch.cuda.mem_get_info(plan.device)
        nodes = round(int(0.8 * free / (per_node + GRAPH_BYTES_PER_NODE)), -4)
    while True:
        step = Step(plan, variant, Shape(nodes, GPU_SHAPE.edges // GPU_SHAPE.nodes * nodes))
        try:
            if plan.wants("compiled", "compiled"):
                step.baselines("compiled")[0].build()()
            return step
        except torch.OutOfMemoryError:
            nodes = nodes * 3 // 4
        del step
        release_memory()
