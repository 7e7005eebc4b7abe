"""The step that `train` takes with a named model or with a saved one, for `profile` to measure."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor
from torch_geometric.data import Data

from fmgnn_fast.app.data.dataset import DataError, Dataset, as_dataset
from fmgnn_fast.app.train import fitting, inference
from fmgnn_fast.app.train.defaults import Defaults
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.settings import Settings

_SCALINGS_OF_WORDS = ("words", "binary", "idf", "lsa")
_WORDS = 20  # for each node, where a model of words gets random ones


class Training(NamedTuple):
    step: Callable[[], object]  # one step of each network; only a hybrid has several
    settings: Settings  # of the last network


def of_named_model(data: Data, overrides: Mapping[str, Any], device: torch.device) -> Training:
    """New networks that learn the graph's classes, on the defaults that `fit` chooses for it."""
    dataset = as_dataset(data, directed=False, with_labels=True)
    *of_parts, last = Defaults(dataset, "node", overrides)

    parts = [fitting.prepare(dataset, "node", settings, device).network for settings in of_parts]
    return _training(
        [*parts, fitting.prepare(dataset, "node", last, device, parts).network], dataset
    )


def of_saved_model(data: Data, networks: Sequence[Network]) -> Training:
    """The networks go on learning their own task. `data` is given what they need and it lacks."""
    first, nodes, classes = networks[0], data.num_nodes, networks[-1].classes
    if first.features is None:
        if nodes != first.nodes:
            raise DataError(
                f"the model has learned embeddings for {first.nodes:,} nodes, "
                f"and the graph has {nodes:,}"
            )
        data.x = None
    elif data.x is None or data.x.shape[1] != first.features:
        is_sparse = first.scaling.name in _SCALINGS_OF_WORDS or first.scaling.unit_rows
        data.x = _random_features(nodes, first.features, is_sparse)
    if classes and int(data.y.max()) + 1 != classes:
        if nodes < classes:
            raise DataError(f"the model has {classes:,} classes, and the graph {nodes:,} nodes")
        data.y = torch.arange(nodes) % classes
    return _training(networks, as_dataset(data, directed=False, with_labels=bool(classes)))


def _random_features(nodes: int, width: int, is_sparse: bool) -> Tensor:
    random = Generator().manual_seed(0)
    if not is_sparse:
        return torch.randn(nodes, width, generator=random)
    # One word from each band of the vocabulary, so that a row's words are distinct and in order.
    words = min(_WORDS, width)
    band = width // words
    columns = torch.randint(band, (nodes, words), generator=random) + band * torch.arange(words)
    parts = words * torch.arange(nodes + 1), columns.flatten(), torch.ones(nodes * words)
    return torch.sparse_csr_tensor(*parts, (nodes, width), check_invariants=False)


def _training(networks: Sequence[Network], data: Dataset) -> Training:
    *parts, last = networks
    steps = [_step(part, data) for part in parts]
    steps.append(_step(last, inference.with_embeddings(data, parts)))
    return Training(lambda: [step() for step in steps], last.settings)


def _step(network: Network, data: Dataset) -> Callable[[], object]:
    """An epoch on the whole graph, or one mini-batch together with its sampling."""
    settings, numbers = network.settings, count()
    task = fitting.split(data, "node" if network.classes else "link", settings, network.device)
    generator = Generator().manual_seed(settings.seed)
    learner = Learner(network, task, generator)
    if not settings.batch_size:
        return lambda: list(learner.steps(next(numbers), [slice(None)]))
    learner.begin_epoch(0)
    batch = torch.randperm(task.epoch_size, generator=generator)[: settings.batch_size]
    return lambda: learner.step(batch, 0, next(numbers))
