"""The contenders in a training step, and the parity of the model."""

import copy
from collections.abc import Callable, Iterator
from functools import cache, partial

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCN, global_mean_pool
from torch_geometric.utils import to_torch_csr_tensor

from fmgnn_fast import use_backend
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.app.experiments import timing
from fmgnn_fast.app.train.settings import Settings
from harness.comparison import Call, Contender, on_backends
from harness.plan import Plan, Variant

# The peak of the baseline's step for each node, in rows of the hidden width.
ROWS_PER_NODE = {"eager": 110, "compiled": 50}


class GraphClassifier(torch.nn.Module):
    """Convs with ReLU between them, the mean over each graph's nodes, and a linear head."""

    def __init__(self, convs: list[torch.nn.Module], width: int, classes: int) -> None:
        super().__init__()
        self.convs, self.head = torch.nn.ModuleList(convs), torch.nn.Linear(width, classes)

    def forward(self, batches: Iterator[Batch]) -> Tensor:
        batch = next(batches)
        x = self.convs[0](batch.x, batch.edge_index)
        for conv in self.convs[1:]:
            x = conv(x.relu(), batch.edge_index)
        return self.head(global_mean_pool(x, batch.batch, batch.num_graphs))


def step_settings(plan: Plan, variant: Variant, dropout: float | None = None) -> Settings:
    dropout = plan.dropout if dropout is None else dropout
    return Settings(variant.width, coreset_size=5 if plan.tiny else 100, dropout=dropout)


def ours(data: Data, settings: Settings, plan: Plan, autocast: bool = False) -> list[Contender]:
    contenders = on_backends(plan.backends(), partial(timing.fused_step, data, settings, autocast))
    return [contender._replace(same=not (settings.dropout or autocast)) for contender in contenders]


def baseline(data: Data, settings: Settings, plan: Plan, kind: str) -> Contender:
    def build() -> Call:
        # A GPU raises when it is full, but a host would swap or kill the whole run.
        needed = data.num_nodes * ROWS_PER_NODE[kind] * settings.hidden * data.x.dtype.itemsize
        if not plan.on_gpu and needed > psutil.virtual_memory().available:
            raise MemoryError(f"it needs about {needed / 1e9:.0f} GB")
        compiler = "eager" if plan.tiny else "inductor"
        return timing.plain_step(data, settings, compiler if kind == "compiled" else None)

    return Contender(kind, kind, build, same=not settings.dropout)


def gcn(data: Data, settings: Settings, *, csr: bool, autocast: bool = False) -> Contender:
    """PyG's own model. It drops only hidden states, where FMGNN drops the features too."""

    def build() -> Call:
        x = data.x.to_dense()
        sizes = x.shape[1], settings.hidden, settings.layers, int(data.y.max()) + 1
        model = GCN(*sizes, dropout=settings.dropout, cached=True).to(x.device, x.dtype)
        edges = transposed_csr(data) if csr else data.edge_index
        return timing.classification_step(model, (x, edges), data.y, settings, autocast)

    name = f"GCN on {'CSR' if csr else 'edge_index'}"
    return Contender(name, "pyg", build, same=False)


def transposed_csr(data: Data) -> Tensor:
    return to_torch_csr_tensor(data.edge_index.flip(0), size=data.num_nodes).to(data.x.dtype)


@cache
def model_parity(plan: Plan, variant: Variant, sparse: bool) -> Callable[[], None]:
    """Checks the logits and all gradients of a model as wide as the timed one, on a small graph."""

    def results(model: torch.nn.Module, data: Data, dtype: torch.dtype) -> list[Tensor]:
        logits = model.to(dtype)(data.x.to(dtype), data.edge_index)
        gradients = torch.autograd.grad(F.cross_entropy(logits, data.y), list(model.parameters()))
        return [logits.double(), torch.cat([gradient.double().flatten() for gradient in gradients])]

    def check() -> None:
        nodes = 8 if plan.tiny else 200
        data = generate(nodes, 4 * nodes, features=9, classes=3, words=3 if sparse else None)
        data = data.to(plan.device)
        data.x = data.x.to(variant.dtype)
        model = timing.seeded_model(data, step_settings(plan, variant)).eval()
        with use_backend("reference"):
            expected = results(copy.deepcopy(model), data, torch.float64)
        # In a half dtype every layer's result is rounded, and a rounding can flip a ReLU.
        limit = 1e-4 if variant.dtype == torch.float32 else 0.1
        for found, right in zip(results(model, data, variant.dtype), expected, strict=True):
            error = float((found - right).detach().norm() / right.detach().norm())
            if not error <= limit:
                raise AssertionError(f"the model is off the reference by {error:.1e}")

    return check
