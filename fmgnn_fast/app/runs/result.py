"""What a finished run leaves: a result that can be saved in a folder, and loaded from it."""

import os
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from fmgnn_fast.app.files.folder import Packed, Slot, Writable
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.runs.shared_folder import Saved

MOST_RESULTS = 100_000_000


class Result(ABC):
    """The base of `Model`, `Embedding` and `TripleEmbedding`.

    A new kind of run gives its result a `kind`, a `_pack` and an `_unpack`, and lists it in
    `app/loading.py`. `Run` and `load` then handle its folder.
    """

    kind: ClassVar[str]  # what the JSON of its folder calls it
    # The settings and data of the run that made it, if that run had a folder.
    description: dict[str, Any] | None = None

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes this result into a folder, from which `load` reads it.

        An earlier result there is replaced in one step, so a crash leaves one of the two whole.

        Args:
            folder: is made if it is missing. Other programs' files in it are left alone.

        Examples:
            >>> import os, tempfile, fmgnn_fast
            >>> pairs = [("cat", "animal"), ("dog", "animal")]
            >>> embedding = fmgnn_fast.embed(pairs, "hierarchy", space="H2", epochs=1)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     embedding.save(folder)
            ...     "model.json" in os.listdir(folder)
            True
        """
        Slot(folder, "model").write(*pack(self))

    @abstractmethod
    def _pack(self) -> Writable:
        """Returns the entries of the folder's JSON, and the tensors."""

    @classmethod
    @abstractmethod
    def _unpack(
        cls, content: dict[str, Any], tensors: dict[str, Tensor], device: torch.device
    ) -> Self:
        """Undoes `_pack`, and raises on any content that `_pack` cannot have made."""

    @staticmethod
    def _upgrade(content: dict[str, Any], tensors: dict[str, Tensor]) -> Packed:
        """Brings a result or a checkpoint of an earlier release into the present format.

        It is also called with no tensors, for the content alone.
        """
        return content, tensors


R = TypeVar("R", bound=Result)


def pack(result: Result) -> Writable:
    content, tensors = result._pack()
    return headed(type(result), content, result.description), tensors


def headed(
    kind: type[Result], content: dict[str, Any], description: dict[str, Any] | None
) -> dict[str, Any]:
    return {"kind": kind.kind, **content, "run": description}


def unpack(kind: type[R], packed: Packed, device: torch.device) -> R:
    result = kind._unpack(*packed, device)
    result.description = packed[0]["run"]
    return result


def load(kind: type[R], folder: str | os.PathLike[str], device: torch.device) -> R:
    """Returns the finished result in a folder, which must be of this kind."""
    saved = open_saved(kind, folder, ALONE)
    packed = saved.read()
    with saved.slot.parsing():
        return unpack(kind, packed, device)


def open_saved(kind: type[Result], folder: str | os.PathLike[str], division: Division) -> Saved:
    """As `load`, but reads no tensor yet. Only the first process needs the folder."""
    slot = Slot(folder, "model")

    def find_kind() -> str:
        if not slot.exists() and Slot(folder, "checkpoint").exists():
            raise ValueError(f"{folder} holds an unfinished run: repeat its command with --resume")
        return slot.kind()

    found = division.from_first(find_kind)
    # This comes first, so that a missing or damaged folder is named as that.
    saved = Saved(slot, division, (kind if found == kind.kind else Result)._upgrade)
    check_kind(str(folder), found, kind)
    return saved


def check_kind(name: str, found: str, kind: type[Result]) -> None:
    if found != kind.kind:
        raise ValueError(
            f"{name} is another kind of result ({found}) than this run makes ({kind.kind}), so the "
            "run cannot start from it"
        )


def nodes_to_search(nodes: Tensor | None, total: int, count: int) -> Tensor:
    """Checks a request for `count` answers for each of `nodes`, or for each of all `total` nodes.

    Returns the numbers of those nodes, on the CPU.
    """
    nodes = torch.arange(total) if nodes is None else torch.as_tensor(nodes).cpu()
    if nodes.dim() != 1 or nodes.dtype not in (torch.int32, torch.int64):
        raise ValueError("nodes must be a vector of node numbers")
    if len(outside := nodes[(nodes < 0) | (nodes >= total)]):
        raise IndexError(f"nodes must hold indices in the range [0, {total}), got {outside[0]}")
    if len(nodes) * count > MOST_RESULTS:
        raise ValueError(
            f"{count:,} results for each of {len(nodes):,} nodes are over the limit of "
            f"{MOST_RESULTS:,} rows of output: ask for fewer (--top), or for fewer nodes (--only)"
        )
    return nodes.long()
