"""The folder of a run: checkpoints while it lasts, and then its model."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fmgnn_fast.app.files.folder import EMBEDDING, Packed, Slot, one_writer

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
        if changed := _differences(began, run):
            raise ValueError(
                f"cannot resume the run in {self.model.folder}, which began with other "
                f"{changed}: repeat its command, or leave out --resume to start anew"
            )
        self._owns_checkpoint = True

    def refuse_other_model(self, run: Mapping[str, Any], kind: str | None = None) -> None:
        """For a run that is to be resumed, and finds neither a checkpoint nor its own model.

        It may start anew, but not in the place of a finished model. `kind` is that of its own.
        """
        if not self.model.exists():
            return
        content = self.model.read()[0]
        found = "a finished " + ("embedding" if content.get("kind") == EMBEDDING else "network")
        if content.get("kind") == kind and isinstance(began := content.get("run"), dict):
            saved = {name: value for name, value in run.items() if name in began}
            found += f" with other {_differences(began, saved) or 'settings'}"
        raise ValueError(
            f"there is no run to resume in {self.model.folder}, which holds {found}: "
            "choose another folder, or leave out --resume to replace it"
        )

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


def _differences(began: Mapping[str, Any], run: Mapping[str, Any]) -> str:
    return " and ".join(name for name, value in run.items() if began.get(name) != value)
