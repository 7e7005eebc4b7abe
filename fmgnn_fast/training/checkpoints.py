"""The folder of a run: checkpoints while it lasts, and then its model."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch

from fmgnn_fast.data.dataset import Dataset
from fmgnn_fast.io.folder import CHECKPOINT_PAUSE, EMBEDDING, Slot, one_writer
from fmgnn_fast.training import ranks, saving
from fmgnn_fast.training.loop import Loop
from fmgnn_fast.training.model import Model, pack, to_device, unpack
from fmgnn_fast.training.network import Network
from fmgnn_fast.training.settings import Settings

_WHEN_TO_STOP = ("epochs", "patience")  # these have no bearing on the steps so far


class RunFolder(ExitStack):
    """Holds the folder's lock while it is entered. Only the first process touches the files.

    A checkpoint lies beside the last finished model, which stays until the new one is whole.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self._model, self._checkpoint = Slot(path, "model"), Slot(path, "checkpoint")
        self._loop_state: saving.Packed | None = None
        self._owns_checkpoint, self._due = False, 0.0

    def claim(self, data: Dataset, task: str, recipe: Sequence[Settings], seeds: int) -> None:
        def claim_and_describe() -> dict[str, Any]:
            self.enter_context(one_writer(self._model.folder))
            self._model.claim()
            self._checkpoint.claim()
            *parts, last = map(asdict, recipe)
            parts = [{k: part[k] for k in part if k not in _WHEN_TO_STOP} for part in parts]
            return last | {"data": data.digest(), "task": task, "seeds": seeds, "parts": parts}

        self._run = _as_json(ranks.from_first(claim_and_describe))

    def finished(self, device: torch.device) -> Model | None:
        """This very run's model, if the run came to its end."""
        packed = ranks.from_first(lambda: None if self._checkpoint.exists() else _read(self._model))
        with self._model.parsing():
            if packed is None or _as_json(packed[0]["run"]) != self._run:
                return None
            model = unpack(*packed)
        return to_device(model, device)

    def resume(self, device: torch.device) -> tuple[Model | None, list[Network]]:
        """The best model of the finished seeds, and the finished parts of the present one."""
        if (packed := ranks.from_first(lambda: _read(self._checkpoint))) is None:
            return None, []
        content, tensors = packed
        if content.get("kind") == EMBEDDING:
            raise ValueError(f"the run in {self._checkpoint.folder} was begun by embed, not train")
        with self._checkpoint.parsing():
            began = _as_json(content["run"]) | {name: self._run[name] for name in _WHEN_TO_STOP}
            best = content["best"] and unpack(content["best"], saving.inside("seed", tensors))
            parts = saving.unpack_parts(content, tensors)
            self._loop_state, self._owns_checkpoint = (content["progress"], tensors), True
        if changed := [name for name, value in self._run.items() if began.get(name) != value]:
            raise ValueError(
                f"cannot resume the run in {self._checkpoint.folder}, which began with other "
                f"{' and '.join(changed)}: repeat its command, or leave out --resume to start anew"
            )
        return to_device(best, device) if best else None, [part.to(device) for part in parts]

    def restore(self, loop: Loop) -> None:
        """The first loop after `resume` is the one that the checkpoint interrupted."""
        state, self._loop_state = self._loop_state, None
        if state:
            with self._checkpoint.parsing():
                loop.restore(*state)

    def save_if_due(self, loop: Loop, best: Model | None, parts: list[Network]) -> None:
        start = time.monotonic()
        if not ranks.is_first() or start < self._due:
            return
        if not self._owns_checkpoint and self._checkpoint.exists():
            self._checkpoint.set_aside()
        (progress, tensors), (content, of_parts) = loop.state(), saving.pack_parts(parts)
        best_content, of_best = pack(best) if best else (None, {})
        content |= {"run": self._run, "progress": progress, "best": best_content}
        self._checkpoint.write(content, tensors | of_parts | saving.nested("seed", of_best))
        self._owns_checkpoint = True
        self._due = start + CHECKPOINT_PAUSE * (time.monotonic() - start)

    def finish(self, model: Model) -> None:
        def save() -> None:
            model.save(self._model.folder)
            self._checkpoint.remove()

        model._run = self._run
        ranks.from_first(save)


def _read(slot: Slot) -> saving.Packed | None:
    return saving.read(slot) if slot.exists() else None


def _as_json(value: Any) -> Any:
    """As it would come back from a file, with lists for tuples."""
    return json.loads(json.dumps(value))
