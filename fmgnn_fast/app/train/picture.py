"""The nodes in each geometry, and how much of the readout's attention it gets."""

import math
import os

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.train import inference
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.backends.reference import formulas
from fmgnn_fast.nn import FMGNN, CoresetReadout

_MOST_POINTS = 5000
_MOST_IN_LEGEND = 20


@torch.no_grad()
def draw(
    network: Network, data: Dataset, labels: list[str] | None, path: str | os.PathLike[str]
) -> None:
    nodes = np.random.default_rng(0).permutation(data.num_nodes)[:_MOST_POINTS]
    if isinstance(gnn := network.gnn, FMGNN):
        before_readout = network.steps()[0][:-1]
        states = torch.cat(list(inference.run(network, before_readout, data, nodes)))
        curvatures, weights = (
            list(map(float, gnn.readout.k)),
            attention_weights(states, gnn.readout),
        )
    else:
        states = inference.embeddings(network, data, nodes)[:, None]
        curvatures, weights = [network.curvature or 0.0], torch.ones(1)
    figure = Figure((4 * len(weights) + 1.5, 4.6), layout="constrained")
    shown = f"{len(nodes):,} of {data.num_nodes:,} nodes"
    if network.classes is None:
        colors = np.log1p(data.topology.degrees[nodes])
        colors = colormaps["viridis"](colors / max(colors.max(), 1))
        figure.suptitle(f"{shown}; the lighter, the more links")
    else:
        palette = colormaps["tab10" if network.classes <= 10 else "tab20"]
        guesses = [logits.argmax(1) for logits in inference.class_logits(network, data, nodes)]
        colors = palette(torch.cat(guesses).cpu().numpy() % palette.N)
        figure.suptitle(f"{shown}, by predicted class")
        if network.classes <= _MOST_IN_LEGEND:
            names = labels or [str(number) for number in range(network.classes)]
            marks = [Line2D([], [], color=palette(i), marker="o", ls="") for i in range(len(names))]
            for text in figure.legend(marks, names, loc="outside right center").get_texts():
                text.set_parse_math(False)

    panels = figure.subplots(1, len(weights), squeeze=False)[0]
    for m, (axes, k) in enumerate(zip(panels, curvatures, strict=True)):
        points = formulas.lift(_flatten(states[:, m].cpu()), torch.tensor(k))
        axes.scatter(*points.T.numpy(), c=colors, s=min(30, 2 + 6000 / len(nodes)), linewidths=0)
        name = "Poincaré ball" if k < 0 else "Sphere, projected" if k > 0 else "Euclidean"
        axes.set(title=f"{name} (k = {k:g})\nattention {weights[m]:.2f}")
        axes.set_aspect("equal", adjustable="datalim")
        if k:  # the ball's boundary, or the sphere's equator
            axes.add_patch(Circle((0, 0), abs(k) ** -0.5, fill=False, color="gray"))
    figure.savefig(path, dpi=150)


def attention_weights(states: Tensor, readout: CoresetReadout) -> Tensor:
    """Each manifold's share in the embedding, as a mean over the nodes."""
    rows = [
        ops.coreset_readout(states[:, m, None], readout.coreset, [float(k)], "mean")
        for m, k in enumerate(readout.k)
    ]
    if readout.attention == "mean":
        return torch.full((len(rows),), 1 / len(rows))
    distances = torch.stack(rows, 1)
    if readout.attention == "centered":
        distances = distances - distances.mean(-1, keepdim=True)
    return (distances @ distances.mT / math.sqrt(readout.coreset_size)).softmax(-1).mean((0, 1))


def _flatten(vectors: Tensor) -> Tensor:
    """Each vector's direction in the two principal axes, at its full length.

    Its distance from the origin, which is what the curvature acts on, is thus the true one.
    """
    padded = torch.nn.functional.pad(vectors, (0, 1))  # a width of 1 has only one axis
    centered = padded - padded.mean(0)
    axes = torch.linalg.eigh(centered.T @ centered).eigenvectors[:, [-1, -2]]
    return torch.nn.functional.normalize(padded @ axes) * vectors.norm(dim=1, keepdim=True)
