"""`load`, for the folder of any kind of run."""

from __future__ import annotations

import os
import pkgutil
from typing import TYPE_CHECKING

import torch

from fmgnn_fast.app.files.folder import Slot
from fmgnn_fast.app.processes.division import Division
from fmgnn_fast.app.runs import result
from fmgnn_fast.app.runs.run import choose_device

if TYPE_CHECKING:
    from fmgnn_fast.app.embed.result import Embedding
    from fmgnn_fast.app.embed.triples.result import TripleEmbedding
    from fmgnn_fast.app.train.model import Model

# The class of each kind of result. Only one is imported, so an embedding does not wait for PyG.
_CLASSES = {
    "network": "fmgnn_fast.app.train.model:Model",
    "embedding": "fmgnn_fast.app.embed.result:Embedding",
    "embedding of triples": "fmgnn_fast.app.embed.triples.result:TripleEmbedding",
}


def load(
    folder: str | os.PathLike[str], device: str | torch.device = "auto"
) -> Model | Embedding | TripleEmbedding:
    """Reads the result that a run has saved in a folder, with this release or an earlier one.

    The folder holds only JSON and safetensors, so loading it runs none of its content.

    Args:
        folder: the `out` of `fit` or `embed`, the `--out` of their commands, or a folder that
            `save` wrote.
        device: where the answers are worked out. By default a GPU if there is one. They always
            come back on the CPU.

    Returns:
        The `Model` that `fit` or `fmgnn-fast train` made, or the `Embedding` or
            `TripleEmbedding` that `embed` made.

    Raises:
        ValueError: if the folder is damaged, is of a later release, or holds an unfinished run.

    Examples:
        >>> import tempfile, fmgnn_fast
        >>> pairs = [("cat", "animal"), ("dog", "animal")]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = fmgnn_fast.embed(pairs, "hierarchy", space="H2", epochs=1, out=folder)
        ...     fmgnn_fast.load(folder)
        Embedding(3 nodes in H2)
    """
    if (name := Slot(folder, "model").kind()) not in _CLASSES:
        raise ValueError(
            f"{folder} holds a kind of result ({name}) that this release does not know: "
            "upgrade fmgnn-fast"
        )
    return result.load(pkgutil.resolve_name(_CLASSES[name]), folder, choose_device(device))


def load_shared(
    folder: str | os.PathLike[str], device: torch.device
) -> Model | Embedding | TripleEmbedding | None:
    """As `load`, in all of `torchrun`'s processes, of which only the first needs the folder.

    Each gets its share of a network for nodes or links, or of a knowledge graph's embedding. Any
    other result is the first one's alone.
    """
    division = Division.among_all()
    name = division.from_first(Slot(folder, "model").kind)
    if division.is_alone or name not in ("network", "embedding of triples"):
        return None if division.rank else load(folder, device)
    kind: type[Model | TripleEmbedding] = pkgutil.resolve_name(_CLASSES[name])
    model = kind._opened(result.open_saved(kind, folder, division), device, division)
    return None if division.rank and getattr(model, "task", None) == "graph" else model
