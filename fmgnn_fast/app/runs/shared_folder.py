"""A folder that only the first process touches, with tables that pass through it in slices.

So the machines need no common disk, and the files do not depend on the number of processes.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from fmgnn_fast.app.files import spill, tensor_file
from fmgnn_fast.app.files.folder import Packed, Slot
from fmgnn_fast.app.files.tensor_file import Stored, Tensors
from fmgnn_fast.app.processes.division import Division
from fmgnn_fast.app.processes.sliced import Sliced, spans

IsDivided = Callable[[str], bool]  # of a tensor's name
Upgrade = Callable[[dict[str, Any], dict[str, Tensor]], Packed]


def none_divided(name: str) -> bool:
    return False


def write(division: Division, tensors: Tensors, save: Callable[[], object]) -> None:
    """Calls `save`, which writes these tensors, in the first process, and serves their slices.

    If it fails half way, as on a full disk, all processes raise its error.
    """

    def save_and_serve() -> None:
        try:
            if division.rank == 0:
                save()
        except (OSError, ValueError):
            _skip_slices(tensors)
            raise
        _skip_slices(tensors)

    division.each(save_and_serve)


def _skip_slices(tensors: Tensors) -> None:
    for _, x in tensor_file.in_file_order(tensors):
        if isinstance(x, Sliced):
            x.skip()


def whole(division: Division, table: Tensor | Sliced) -> Tensor:
    """Gives every process the whole table. A large one is mapped from a file of its own."""
    if isinstance(table, Tensor):
        return table

    def everywhere() -> Iterator[Any]:
        yield torch.empty(0, dtype=table.dtype).numpy()
        yield from (division.joined(part.reshape(-1)).numpy() for part in table.slices)

    return spill.collect(everywhere()).view(table.shape)


class Saved:
    """A result or a checkpoint, in the present format. All processes open it together.

    Attributes:
        content: what its JSON holds. The tensors stay in their file until they are asked for.
    """

    def __init__(self, slot: Slot, division: Division, upgrade: Upgrade) -> None:
        self.slot, self._division, self._upgrade = slot, division, upgrade
        self._as_written, self._file = division.from_first(slot.read_content)
        self.content = self._upgraded({})[0]

    def read(
        self, is_divided: IsDivided = none_divided, by_columns: Collection[str] = ()
    ) -> Packed:
        """Returns the content and the tensors. Of a divided table that is this process's shard.

        Of the tables that are named in `by_columns`, it gets its share of the columns.
        """
        if (division := self._division).is_alone:
            with self.slot.parsing():
                tensors = load_file(self._file)
            return self._upgraded(tensors)
        tensors = {}
        for name, stored in division.from_first(self._header).items():
            if name in by_columns and len(stored.shape) == 2 and (rows := stored.rows()):
                tensors[name] = torch.stack([division.shard_of(self._sliced(row)) for row in rows])
            elif is_divided(name) and stored.shape:
                tensors[name] = division.shard_of(self._sliced(stored))
            else:
                tensors[name] = whole(division, self._sliced(stored))
        return self._upgraded(tensors)

    def _sliced(self, stored: Stored) -> Sliced:
        return Sliced(stored.shape, stored.dtype, _slices(stored, self._file, self._division))

    def _header(self) -> dict[str, Stored]:
        with self.slot.parsing():
            return tensor_file.read_header(self._file)

    def _upgraded(self, tensors: dict[str, Tensor]) -> Packed:
        with self.slot.parsing():
            return self._upgrade(copy.deepcopy(self._as_written), tensors)


def _slices(stored: Stored, file: Path, division: Division) -> Iterator[Tensor]:
    if division.rank == 0:
        return stored.slices(file)
    nothing = torch.empty(0, *stored.shape[1:], dtype=stored.dtype)
    return (nothing for _ in spans(stored.shape or (1,), stored.dtype))
