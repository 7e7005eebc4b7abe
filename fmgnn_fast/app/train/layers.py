"""FMGNN's parts as a run takes them: its inputs, its layers whole or in steps, and its head."""

from collections.abc import Sequence
from functools import partial
from itertools import islice, repeat
from typing import cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fmgnn_fast import Graph
from fmgnn_fast.app.files.matrices import to_matrix, to_tensor
from fmgnn_fast.app.train.randomness import Dropout
from fmgnn_fast.app.train.rivals import Step
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.nn import FMGNN, FMGNNConv

SIZE_COLUMNS = 2
FIXED_BY_AXES = ("gnn.readout.coreset", "gnn.head.weight")  # follow from the number of outputs
_AXIS_LENGTH = 0.8  # within the sphere's reach


def sizes_of(x: Tensor, degrees: np.ndarray) -> Tensor:
    """Returns the logarithms of each node's degree and of its number of features that are not 0.

    A mean over the neighbours hides the first, and rows of length 1 hide the second.
    """
    counts = np.column_stack([degrees, (to_matrix(x) != 0).sum(1)])
    return torch.from_numpy(np.log1p(counts, dtype=np.float32))


def with_sizes(x: Tensor, degrees: np.ndarray, sizes: str) -> Tensor:
    """Applies the setting `sizes` to scaled features on the host. Sparse ones stay sparse."""
    if sizes != "added":
        return x if sizes == "none" else sizes_of(x, degrees)
    if x.layout == torch.strided:
        return torch.cat([x, sizes_of(x, degrees)], 1)
    return to_tensor(sparse.hstack([to_matrix(x), sparse.csr_array(sizes_of(x, degrees).numpy())]))


@torch.no_grad()
def read_axes(gnn: FMGNN) -> None:
    """Puts a landmark on either side of each axis, and makes output j read axis j from them.

    Near the origin, a state's distances to the two differ by 4 v_j in every geometry. The head's
    weights stay fixed, so a single layer is a linear model, and starts as one does from 0.
    """
    assert gnn.head is not None
    axes = torch.eye(gnn.hidden_channels)
    gnn.readout.coreset.copy_(_AXIS_LENGTH * torch.cat([axes, -axes]))
    gnn.head.weight.requires_grad_(False).copy_(torch.cat([-axes, axes], 1) / 4)
    gnn.head.bias.zero_()
    cast(FMGNNConv, gnn.convs[-1]).lin.weight.zero_()


def states(
    gnn: FMGNN, settings: Settings, dropout: Dropout, x: Tensor, graph: Graph | Sequence[Graph]
) -> Tensor:
    """Returns the states after the last layer. A list has a block for each hop."""
    if not settings.hops:  # no graph has been prepared
        for step in as_steps(gnn, dropout):
            x = step(x)
        return x
    if not settings.is_plain_stack:
        return gnn.states(x, graph, generator=dropout.generator)
    # Published scores and saved runs depend on the masks that `Dropout` draws for this stack.
    blocks = repeat(graph) if isinstance(graph, Graph) else iter(graph)
    for depth, conv in enumerate(gnn.convs):
        edges = graph if isinstance(graph, Graph) else list(islice(blocks, settings.hops))
        x = conv(_dropped(gnn, dropout, depth, x), edges, relu_first=depth > 0)
    return x


def as_steps(gnn: FMGNN, dropout: Dropout) -> list[Step]:
    """Returns the layers as steps that each act either on single nodes or along the edges.

    A conv is given `[n, M, d]` or, if the layer has a root term or a skip, `[n, 2, M, d]`. The
    first half is then what travels, and the second is to be added to each node's result.
    """
    steps: list[Step] = []
    for depth, conv in enumerate(cast(Sequence[FMGNNConv], gnn.convs)):
        steps += [partial(_before_the_hops, gnn, dropout, depth), *([conv] if conv.hops else [])]
    return steps if gnn.norms is None else [*steps, gnn.norms[-1]]


def halves(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Splits what a conv of `as_steps` is given into what travels, and what stays with its node."""
    if x.dim() < 4:
        return x, None
    start, own = x.unbind(1)
    return start, own


def own_term(own: Tensor, out: Tensor) -> Tensor:
    """Gives the second of the `halves` the axes of the conv's result."""
    return own if out.dim() == 3 else own[:, 0]


def _before_the_hops(gnn: FMGNN, dropout: Dropout, depth: int, x: Tensor) -> Tensor:
    conv, relu = cast(FMGNNConv, gnn.convs[depth]), depth > 0
    inputs = gnn.norms[depth - 1](x) if depth and gnn.norms is not None else x
    inputs = _dropped(gnn, dropout, depth, inputs)
    start = conv.transform(inputs, relu_first=relu)
    if conv.output == "mean" and conv.attention is None:  # attention measures in each manifold
        start = start.mean(1, keepdim=True)
    terms = [] if conv.root is None else [conv.root_term(inputs, relu_first=relu)]
    terms += [x] if gnn.residual and depth else []
    own = sum(term if term.dim() == 3 else term[:, None] for term in terms)
    if not conv.hops:
        return (start + own).squeeze(1) if conv.output == "mean" else start + own
    return torch.stack([start, own.expand_as(start)], 1) if isinstance(own, Tensor) else start


def _dropped(gnn: FMGNN, dropout: Dropout, depth: int, x: Tensor) -> Tensor:
    # Dropout scales by 0 or more, so it may come before the ReLU.
    return dropout(x, None if depth else gnn.input_dropout)
