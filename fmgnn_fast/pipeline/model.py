"""A trained model: its answers for a graph, and its folder."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from fmgnn_fast import _checks
from fmgnn_fast.data import spill
from fmgnn_fast.data.dataset import Dataset, as_dataset
from fmgnn_fast.io.folder import Slot
from fmgnn_fast.nn import FermiDiracDecoder
from fmgnn_fast.nn._settings import as_count
from fmgnn_fast.pipeline import inference
from fmgnn_fast.pipeline.learner import distinct
from fmgnn_fast.pipeline.network import Network
from fmgnn_fast.pipeline.new_links import nearest_unlinked
from fmgnn_fast.pipeline.settings import Settings

if TYPE_CHECKING:
    import pyarrow as pa


class Classes(NamedTuple):
    classes: Tensor  # [N]
    confidence: Tensor  # [N]: the probability of that class


class Links(NamedTuple):
    pairs: Tensor  # [2, P]
    scores: Tensor  # [P]


class Model:
    """What `fit` and `load` return. Its answers use every edge, and come back on the CPU.

    A model that was trained with features answers for any graph with such features. One that
    learned embeddings answers for its own nodes, with any edges.
    """

    def __init__(self, network: Network, directed: bool, scores: dict[str, Any]) -> None:
        self._network, self._directed = network, directed
        self.scores = scores  # metric, val, test and the chosen epoch
        self._ids: pa.LargeStringArray | None = None
        self._labels: list[str] | None = None
        self._columns: dict[str, Any] = {}
        self._run: dict[str, Any] | None = None

    @property
    def task(self) -> str:
        return "link" if self._network.classes is None else "node"

    @property
    def ids(self) -> list[str] | None:
        """The id of each node, if the model was trained from files."""
        return None if self._ids is None else self._ids.to_pylist()

    @property
    def labels(self) -> list[str] | None:
        """The name of each class, if the model was trained from files."""
        return self._labels

    def predict(self, data: Data | Dataset) -> Classes:
        """Each node's likeliest class."""
        self._require("node", "predict classes")
        parts = inference.outputs(self._network, self._dataset(data))
        confidence, classes = zip(*(part.softmax(1).max(1) for part in parts), strict=True)
        return Classes(torch.cat(classes).cpu(), torch.cat(confidence).cpu())

    def embed(self, data: Data | Dataset) -> Tensor:
        """`[N, coreset_size]`: what the classes are read from, and links are distances in."""
        return self._embed(self._dataset(data))

    def score(self, data: Data | Dataset, pairs: Tensor) -> Tensor:
        """From 0 to 1 for each of `pairs [2, P]`: how likely a link is, in either direction."""
        self._require("link", "score pairs")
        dataset = self._dataset(data)
        _checks.check_index_pairs("pairs", pairs, "P")
        pairs = _checks.unwrapped(pairs).cpu()
        _checks.check_index_range("pairs", pairs, dataset.num_nodes)
        nodes, rows = distinct(pairs.numpy())
        return _link_scores(self._embed(dataset, nodes), rows)

    def new_links(self, data: Data | Dataset, count: int, nodes: Tensor | None = None) -> Links:
        """For each of `nodes`, or of all, the `count` likeliest links that the graph lacks."""
        self._require("link", "suggest links")
        dataset, count = self._dataset(data), as_count("count", count)
        nodes = torch.arange(dataset.num_nodes) if nodes is None else torch.as_tensor(nodes).cpu()
        if nodes.dim() != 1 or nodes.dtype not in (torch.int32, torch.int64):
            raise ValueError("nodes must be a vector of node numbers")
        _checks.check_index_range("nodes", nodes, dataset.num_nodes)
        embeddings = self._embed(dataset)
        on_device = embeddings.to(self._network.device)
        pairs = nearest_unlinked(on_device, dataset.topology, nodes.long().numpy(), count)
        return Links(pairs, _link_scores(embeddings, pairs))

    def plot(self, data: Data | Dataset, path: str | os.PathLike[str]) -> None:
        """Draw the nodes in each geometry, with its attention weight, as PNG, SVG or PDF."""
        from fmgnn_fast.pipeline import picture

        picture.draw(self._network, self._dataset(data), self._labels, path)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model folder, or replace it atomically."""
        network, tensors = self._network, dict(self._network.state_dict())
        if self._ids is not None:
            _, offsets, text = self._ids.buffers()
            tensors["ids.offsets"] = torch.tensor(np.frombuffer(offsets, np.int64))
            tensors["ids.utf8"] = torch.tensor(np.frombuffer(text, np.uint8))
        content = {
            "settings": asdict(network.settings),
            "nodes": network.nodes,
            "features": network.features,
            "classes": network.classes,
            "directed": self._directed,
            "labels": self._labels,
            "columns": self._columns,
            "scores": self.scores,
            "run": self._run,
        }
        Slot(folder, "model").write(content, tensors)

    def _embed(self, data: Dataset, nodes: np.ndarray | None = None) -> Tensor:
        parts = inference.embeddings(self._network, data, nodes)
        return spill.collect(part.cpu().numpy() for part in parts)

    def _dataset(self, data: Data | Dataset) -> Dataset:
        dataset, network = as_dataset(data, self._directed), self._network
        if dataset.num_features != network.features:
            raise ValueError(
                f"the model takes {network.features or 'no'} features, "
                f"and the graph has {dataset.num_features or 'none'}"
            )
        if network.features is None and dataset.num_nodes != network.nodes:
            raise ValueError(
                f"the model has learned embeddings for {network.nodes} nodes, "
                f"and the graph has {dataset.num_nodes}"
            )
        return dataset

    def _require(self, task: str, action: str) -> None:
        if self.task != task:
            raise ValueError(
                f"a model of the task {self.task} cannot {action}: train one for {task}"
            )


def load(folder: str | os.PathLike[str], device: str | torch.device = "auto") -> Model:
    """The model in a folder that `fit`, `Model.save` or `fmgnn-fast train` wrote."""
    slot = Slot(folder, "model")
    if not slot.exists() and Slot(folder, "checkpoint").exists():
        raise ValueError(f"{folder} holds an unfinished run: repeat its command with --resume")
    return unpack(*slot.read(), choose_device(device))


def unpack(content: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> Model:
    sizes = content["features"], content["nodes"], content["classes"]
    offsets, text = tensors.pop("ids.offsets", None), tensors.pop("ids.utf8", None)
    with torch.random.fork_rng([]):
        network = Network(Settings(**content["settings"]), *sizes)
    network.load_state_dict(tensors)
    model = Model(network.to(device, torch.float32), content["directed"], content["scores"])
    model._labels, model._columns, model._run = (content[k] for k in ("labels", "columns", "run"))
    if offsets is not None and text is not None:
        import pyarrow as pa

        buffers = pa.py_buffer(offsets.numpy()), pa.py_buffer(text.numpy())
        model._ids = pa.LargeStringArray.from_buffers(network.nodes, *buffers)
    return model


def choose_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device(device)


def _link_scores(embeddings: Tensor, pairs: Tensor) -> Tensor:
    return FermiDiracDecoder()(embeddings, pairs).sigmoid()
