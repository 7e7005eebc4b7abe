"""The nodes in each geometry, and how much of the readout's attention it gets."""

import math
import os
from collections.abc import Iterable

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.lines import Line2D
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.runs.picture import MOST_POINTS, Picture, in_a_plane
from fmgnn_fast.app.train import inference
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.targets import Target, parts_of
from fmgnn_fast.nn import FMGNN, CoresetReadout

_MOST_IN_LEGEND = 20
# Of several labels, the first colours the nodes.
_COLORED = {
    "classes": "by predicted class",
    "tags": "by likeliest tag",
    "numbers": "the lighter, the higher the predicted {}",
}


@torch.no_grad()
def draw(
    network: Network, data: Dataset, target: Target | None, path: str | os.PathLike[str]
) -> None:
    nodes = np.random.default_rng(0).permutation(data.num_nodes)[:MOST_POINTS]

    def whole(slices: Iterable[Tensor]) -> Tensor:
        return shares.whole(data.division, torch.cat(list(slices)))

    if isinstance(gnn := network.gnn, FMGNN):
        before_readout = network.steps()[0][:-1]
        states = whole(inference.run(network, before_readout, data, nodes))
        curvatures, weights = (
            list(map(float, gnn.readout.k)),
            attention_weights(states, gnn.readout),
        )
    else:
        states = whole([inference.embeddings(network, data, nodes)])[:, None]
        curvatures, weights = [network.curvature or 0.0], torch.ones(1)
    name, shown = next(iter(parts_of(target).items())) if target else ("", None)
    colored = _COLORED[shown.kind].format(name) if shown else "the lighter, the more links"
    title = f"{len(nodes):,} of {data.num_nodes:,} nodes, {colored}"
    picture = Picture(title.replace("$", r"\$"), len(weights), 4)
    if shown is None:
        colors = np.log1p(data.topology.degrees[nodes])
        colors = colormaps["viridis"](colors / max(colors.max(), 1))
    else:
        slices = inference.class_logits(network, data, nodes)
        colors = _colors(shown, whole(_shown(shown, logits) for logits in slices), picture)
    for vectors, k, weight in zip(states.cpu().unbind(1), curvatures, weights, strict=True):
        points = _lifted(in_a_plane(vectors, spread=vectors - vectors.mean(0)), k)
        note, radius = f"\nattention {weight:.2f}", abs(k or 1) ** -0.5
        picture.add_panel(points, colors, k, note, radius).set_adjustable("datalim")
    data.division.from_first(lambda: picture.save(path))


def _shown(target: Target, logits: Tensor) -> Tensor:
    """Returns each node's scaled number, or its likeliest class or tag."""
    own = logits[:, : target.width].cpu()
    return own[:, 0] if target.kind == "numbers" else target.probabilities(own).argmax(1)


def _colors(target: Target, shown: Tensor, picture: Picture) -> np.ndarray:
    """Returns a colour for each node's prediction, and adds a legend of the classes or tags."""
    if target.kind == "numbers":
        ranks = shown.argsort().argsort()
        return colormaps["viridis"](ranks.numpy() / len(ranks))
    palette = colormaps["tab10" if target.width <= 10 else "tab20"]
    if target.width <= _MOST_IN_LEGEND:
        names = target.output_names
        marks = [Line2D([], [], color=palette(i), marker="o", ls="") for i in range(len(names))]
        for text in picture.figure.legend(marks, names, loc="outside right center").get_texts():
            text.set_parse_math(False)
    return palette(shown.numpy() % palette.N)


def attention_weights(states: Tensor, readout: CoresetReadout) -> Tensor:
    """Returns each manifold's share in the embedding, as a mean over the nodes."""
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


def _lifted(vectors: Tensor, k: float) -> Tensor:
    """Returns the points that the model makes of tangent vectors, whose lengths it limits."""
    # With one manifold and no bias, nothing is fused, and only the limit is applied.
    limited = ops.fuse_tangent(vectors[:, None], vectors.new_zeros(1, 1), [k])[:, 0]
    return ops.expmap0(limited, k)
