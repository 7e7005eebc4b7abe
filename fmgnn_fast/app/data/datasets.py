"""The public graphs, and a generated one, by name."""

from http.client import HTTPException
from pathlib import Path

import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from fmgnn_fast.app.data.dataset import DataError, Dataset, Published, as_dataset
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.app.data.sources import LINK_SOURCES, OF_THE_PAPER, SOURCES

PUBLIC = tuple(OF_THE_PAPER)
GENERATED = "generated"
NAMES = (*SOURCES, GENERATED)
WITH_MASKS = ("Cora", "CiteSeer", "PubMed", GENERATED)  # their split of the nodes is fixed


def canonical_name(name: str) -> str:
    for known in NAMES:
        if known.lower() == name.lower():
            return known
    raise DataError(f"unknown dataset {name!r}: choose one of {', '.join(NAMES)}")


def load(name: str, root: Path, task: str = "node") -> Data:
    """A graph with features and labels, downloaded if `root` lacks it.

    Words come as sparse rows of unit length, and other features dense, as they are. A public
    split comes as three masks; without one, `split` is the rule that draws it.
    """
    name = canonical_name(name)
    if name == GENERATED:
        return _generated()
    source = (LINK_SOURCES if task == "link" else SOURCES)[name]
    raw = root / source.folder / "raw"
    remedy = f"The folder {raw} must hold {', '.join(source.files)} from {source.url}"
    try:
        source.fetch(raw)
    except (OSError, HTTPException) as error:
        raise DataError(f"cannot download {name} ({error}). {remedy}") from error
    try:
        return source.read(raw)
    # A damaged pickle or archive can raise nearly anything.
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise DataError(f"cannot read {name} ({cause}). {remedy}") from error


def for_training(data: Data) -> Dataset:
    """Converts what `load` gave, so that it is split and scored as in the papers."""
    dataset = as_dataset(data, directed=False, with_labels=True)
    metric = data.get("node_metric", "accuracy")
    dataset.published = Published(data.edge_index, data.get("split"), metric)
    return dataset


def _generated() -> Data:
    data = generate(4000, 32_000, features=512, classes=8, words=20)
    data.edge_index = to_undirected(data.edge_index)
    ids = torch.arange(data.num_nodes)
    data.train_mask, data.test_mask = ids < 400, ids >= 1000
    data.val_mask = ~(data.train_mask | data.test_mask)
    return data
