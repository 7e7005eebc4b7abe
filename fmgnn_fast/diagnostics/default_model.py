"""A step of the default model, compared with the reference.

Triton compiles a kernel anew for each width, dtype and set of needed gradients, and a compiler's
fault may show in one variant alone. No variant depends on the number of nodes, so a small graph
meets the very kernels that training runs.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast.backends import use_backend
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.nn import FMGNN, FermiDiracDecoder

_NODES, _FEATURES, _CLASSES = 70, 16, 3
_HUB_EDGES = 300  # more than a GPU sums in one piece
# Each layer rounds to bfloat16, and a rounding that falls the other way can flip a ReLU.
AUTOCAST_TOLERANCE = 5e-2


class Variant(NamedTuple):
    hidden: int
    landmarks: int
    autocast: bool = False  # to bfloat16

    def __str__(self) -> str:
        return f"model, d = {self.hidden}, K = {self.landmarks}{', autocast' * self.autocast}"

    @property
    def tolerances(self) -> tuple[float, float]:
        """The largest errors that pass, for values and for gradients."""
        usual = parity.VALUE_TOLERANCE, parity.GRADIENT_TOLERANCE
        return (AUTOCAST_TOLERANCE, AUTOCAST_TOLERANCE) if self.autocast else usual


# The default sizes for a data set, and then for a graph in files.
VARIANTS = (Variant(64, 100), Variant(64, 100, autocast=True), Variant(32, 64))


class SmallTask(torch.nn.Module):
    """The model with its own seeded graph, and a loss on both classes and links."""

    x: Tensor
    edge_index: Tensor
    labels: Tensor

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self.variant = variant
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.model = FMGNN(
                _FEATURES, variant.hidden, 2, coreset_size=variant.landmarks, cached=True
            )
            self.head = torch.nn.Linear(variant.landmarks, _CLASSES)
            self.decoder = FermiDiracDecoder()
            for parameter in self.parameters():  # a bias of zero would leave its terms untested
                parameter.detach().add_(0.05 * torch.randn_like(parameter))
            edges = torch.randint(_NODES, (2, 3 * _NODES + _HUB_EDGES))
            edges[0, :_HUB_EDGES] = 0
            self.register_buffer("edge_index", torch.cat([edges, edges.flip(0)], 1))
            self.register_buffer("x", torch.randn(_NODES, _FEATURES))
            self.register_buffer("labels", torch.randint(_CLASSES, (_NODES,)))

    def forward(self) -> tuple[Tensor, Tensor]:
        """The embedding and the loss."""
        with torch.autocast(self.x.device.type, torch.bfloat16, self.variant.autocast):
            embedding = self.model(self.x, self.edge_index)
            classes, links = self.head(embedding), self.decoder(embedding, self.edge_index)
        dtype = self.x.dtype
        loss = (
            F.cross_entropy(classes.to(dtype), self.labels) - F.logsigmoid(links.to(dtype)).mean()
        )
        return embedding, loss


def step_errors(variant: Variant, backend: str, device: torch.device) -> tuple[float, float]:
    """The error of the embedding, and the largest among the parameters' gradients.

    They are against the reference in float64, or under autocast against the reference there.
    """
    task = SmallTask(variant)
    expected = _step(task.to(device) if variant.autocast else task.double(), "reference")
    errors = parity.errors(_step(SmallTask(variant).to(device), backend), expected)
    return errors.pop("value"), max(errors.values())


def _step(task: SmallTask, backend: str) -> parity.Result:
    with use_backend(backend):
        embedding, loss = task()
    loss.backward()
    results = {"value": embedding, **{name: p.grad for name, p in task.named_parameters()}}
    return {name: x.detach().cpu().double() for name, x in results.items() if x is not None}
