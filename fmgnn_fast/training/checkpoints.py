"""What a training keeps in its folder, and how it goes on from there."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from fmgnn_fast.data.dataset import Dataset
from fmgnn_fast.io.folder import EMBEDDING, Packed, Slot
from fmgnn_fast.io.run_folder import RunFolder
from fmgnn_fast.training import ranks, saving
from fmgnn_fast.training.loop import Loop
from fmgnn_fast.training.model import Model, pack, to_device, unpack
from fmgnn_fast.training.network import Network
from fmgnn_fast.training.settings import Settings

_log = logging.getLogger("fmgnn_fast")
_WHEN_TO_STOP = ("epochs", "patience")  # these have no bearing on the steps so far


class Checkpoints:
    """Claims the folder. Only the first process touches its files."""

    def __init__(
        self, folder: RunFolder, data: Dataset, task: str, recipe: Sequence[Settings], seeds: int
    ) -> None:
        ranks.from_first(folder.claim)
        *parts, last = map(asdict, recipe)
        parts = [{k: part[k] for k in part if k not in _WHEN_TO_STOP} for part in parts]
        run = {"data": ranks.from_first(data.digest), "task": task, "seeds": seeds, "parts": parts}
        self._folder, self._run = folder, _as_json(last | run)
        self._loop_state: Packed | None = None

    def finished(self, device: torch.device) -> Model | None:
        """This very run's model, if the run came to its end."""
        slot, checkpoint = self._folder.model, self._folder.checkpoint
        packed = ranks.from_first(lambda: None if checkpoint.exists() else _read(slot))
        with slot.parsing():
            if packed is None or _as_json(packed[0]["run"]) != self._run:
                return None
            model = unpack(*packed)
        return to_device(model, device)

    def resume(self, device: torch.device) -> tuple[Model | None, list[Network]]:
        """The best model of the finished seeds, and the finished parts of the present one."""
        slot = self._folder.checkpoint
        if (packed := ranks.from_first(lambda: _read(slot))) is None:
            _log.warning(f"Warning: {slot.folder} holds no checkpoint, so the run starts anew")
            return None, []
        content, tensors = packed
        if content.get("kind") == EMBEDDING:
            raise ValueError(f"the run in {slot.folder} was begun by embed, not train")
        with slot.parsing():
            began = _as_json(content["run"]) | {name: self._run[name] for name in _WHEN_TO_STOP}
            best = content["best"] and unpack(content["best"], saving.inside("seed", tensors))
            parts = saving.unpack_parts(content, tensors)
            self._loop_state = content["progress"], tensors
        self._folder.take_over(began, self._run)
        return to_device(best, device) if best else None, [part.to(device) for part in parts]

    def restore(self, loop: Loop) -> None:
        """The first loop after `resume` is the one that the checkpoint interrupted."""
        state, self._loop_state = self._loop_state, None
        if state:
            with self._folder.checkpoint.parsing():
                loop.restore(*state)

    def save_if_due(self, loop: Loop, best: Model | None, parts: list[Network]) -> None:
        def packed() -> Packed:
            (progress, tensors), (content, of_parts) = loop.state(), saving.pack_parts(parts)
            best_content, of_best = pack(best) if best else (None, {})
            content |= {"run": self._run, "progress": progress, "best": best_content}
            return content, tensors | of_parts | saving.nested("seed", of_best)

        if ranks.is_first():
            self._folder.save_if_due(packed)

    def finish(self, model: Model) -> None:
        model._run = self._run
        ranks.from_first(lambda: self._folder.finish(model.save))


def _read(slot: Slot) -> Packed | None:
    return saving.read(slot) if slot.exists() else None


def _as_json(value: Any) -> Any:
    """As it would come back from a file, with lists for tuples."""
    return json.loads(json.dumps(value))
