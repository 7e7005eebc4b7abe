"""The labels of whole graphs. They are split, learned and scored as those of nodes are."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy import sparse

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.data.structure import with_structure
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.files.matrices import to_matrix
from fmgnn_fast.app.train import baselines
from fmgnn_fast.app.train.graph_defaults import scaling_for
from fmgnn_fast.app.train.graph_network import GraphNetwork, linear_inputs, size_scales
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.app.train.tasks import NodeTask

_MOST_BASELINE_CELLS = 2**27
_LEAST_TRIED, _MOST_TRIED = 30, 3000  # labels
_NEARLY_LINEAR = 0.2  # the linear model's error, over that of a constant


class GraphTask(NodeTask):
    """An example's one "node" is the number of a graph, and the network has a row for each."""

    def __init__(
        self,
        data: Dataset,
        settings: Settings,
        seed: int,
        device: torch.device,
        fold: int | None = None,
    ) -> None:
        self._scaling = scaling_for(data)
        super().__init__(with_structure(data), settings, seed, device, fold)

    def baseline_inputs(self) -> dict[str, baselines.Input]:
        """The baseline sees a graph's nodes and their degrees, but not who links to whom."""
        data, scaling = self.data, Scaling.fitted(self._scaling, self.data)
        width = scaling.width(data.num_features or 0)
        if data.num_rows * width > _MOST_BASELINE_CELLS:
            return {}

        def rows(graphs: np.ndarray, outputs: int) -> Iterator[list[Any]]:
            if "pooled" not in data.cache:
                data.cache["pooled"] = _pooled(data, scaling, width)
            parts = spill.split_by_work(graphs, np.full(len(graphs), max(width, outputs)))
            return ([data.cache["pooled"][part]] for part in parts)

        return {"sums": rows}

    def start_if_linear(self, network: GraphNetwork) -> None:
        """Starts the network from the linear baseline, if that already tells most of the label.

        Layers only come near a plain sum over the nodes, such as a mass. Two thirds of the
        training labels are learned, and the rest show whether the label is of that kind.
        """
        is_same = network.scaling is Scaling.fitted(self._scaling, self.data)
        is_possible = is_same and self.inputs and not network.settings.degree_features
        if not is_possible or self.train.size < _LEAST_TRIED:
            return
        order = torch.from_numpy(np.random.default_rng(0).permutation(self.train.size))
        tried = order[:_MOST_TRIED].tensor_split([min(len(order), _MOST_TRIED) // 3])
        held_out, train = map(self.train.take, tried)
        found = baselines.guesses(
            self.target, self.inputs, train.rows, train.answers, held_out.rows
        )
        constant, *linear = (1 - self.merit(x.double(), held_out.answers) for x in found.values())
        if linear and linear[0] < _NEARLY_LINEAR * constant:
            given = self.target, self.train.rows, self.train.answers
            network.start_from(*baselines.regression_on(self.data.cache["pooled"], *given))


def _pooled(data: Dataset, scaling: Scaling, width: int) -> np.ndarray:
    sizes = data.graph_sizes
    graph_of, means = np.repeat(np.arange(len(sizes)), sizes), np.zeros((len(sizes), width))
    for nodes in spill.split_by_work(np.arange(data.num_nodes), np.full(data.num_nodes, width)):
        graphs = graph_of[nodes]
        shares = sparse.csr_array((1 / sizes[graphs], (graphs - graphs[0], nodes - nodes[0])))
        part = shares @ to_matrix(scaling.apply(data, nodes))
        means[graphs[0] : graphs[-1] + 1] += part.toarray() if sparse.issparse(part) else part
    given = torch.from_numpy(means), torch.from_numpy(sizes), size_scales(sizes)
    return linear_inputs(*given).float().numpy()
