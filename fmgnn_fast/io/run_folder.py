"""The folder of a run: checkpoints while it lasts, and then its model."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fmgnn_fast.io.folder import Packed, Slot, one_writer

# Between two checkpoints lies this many times the last one's duration, so they cost about 5 %.
_CHECKPOINT_PAUSE = 20


class RunFolder(ExitStack):
    """A checkpoint lies beside the last finished model, which stays until the new one is whole."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.model, self.checkpoint = Slot(path, "model"), Slot(path, "checkpoint")
        self._owns_checkpoint, self._due = False, 0.0

    def claim(self) -> None:
        """Takes the folder's lock, until the `with` block of this object ends."""
        self.enter_context(one_writer(self.model.folder))
        self.model.claim()
        self.checkpoint.claim()

    def take_over(self, began: Mapping[str, Any], run: Mapping[str, Any]) -> None:
        """Makes the checkpoint this run's own, if it began as this one does."""
        if changed := [name for name, value in run.items() if began.get(name) != value]:
            raise ValueError(
                f"cannot resume the run in {self.model.folder}, which began with other "
                f"{' and '.join(changed)}: repeat its command, or leave out --resume to start anew"
            )
        self._owns_checkpoint = True

    def save_if_due(self, pack: Callable[[], Packed]) -> None:
        if (start := time.monotonic()) < self._due:
            return
        if not self._owns_checkpoint and self.checkpoint.exists():
            self.checkpoint.set_aside()
        self.checkpoint.write(*pack())
        self._owns_checkpoint = True
        self._due = start + _CHECKPOINT_PAUSE * (time.monotonic() - start)

    def finish(self, save: Callable[[Path], None]) -> None:
        save(self.model.folder)
        self.checkpoint.remove()
