"""What a training keeps in its folder, and how it goes on from there."""

import json
import logging
import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.files.folder import EMBEDDING, Packed, Slot
from fmgnn_fast.app.runs.run_folder import RunFolder
from fmgnn_fast.app.train import ranks, saving
from fmgnn_fast.app.train.loop import Loop
from fmgnn_fast.app.train.model import Model, pack, to_device, unpack
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.settings import Settings

_log = logging.getLogger("fmgnn_fast")
_WHEN_TO_STOP = ("epochs", "patience")  # these have no bearing on the steps so far


@dataclass
class Done:
    """What a run has finished before its present loop."""

    best: Model | None = None  # of the finished seeds
    guesses: list[list[int]] = field(default_factory=list)  # of this seed's finished folds
    parts: list[Network] = field(default_factory=list)  # of the hybrid that is being trained


class Checkpoints:
    """Claims the folder. Only the first process touches its files."""

    def __init__(
        self, folder: RunFolder, data: Dataset, task: str, recipe: Sequence[Settings], seeds: int
    ) -> None:
        ranks.from_first(folder.claim)
        self._about = {"data": ranks.from_first(data.digest), "task": task, "seeds": seeds}
        # Before format version 3, a run lacks this entry, and is taken to agree.
        self._digits = {"digits of the features": ranks.from_first(data.digits_digest)}
        self._folder, self._run = folder, self._describe(recipe)
        self._loop_state: Packed | None = None

    def adopt(self, recipe: Sequence[Settings]) -> bool:
        """Takes this recipe in place of its own, if the run in the folder began with it."""
        folder, run = self._folder, self._describe(recipe)

        def began_with_it() -> bool:
            is_finished = not folder.checkpoint.exists()
            packed = _read(folder.model if is_finished else folder.checkpoint)
            began = _as_json(packed and packed[0].get("run"))
            free = {} if is_finished else {name: run[name] for name in _WHEN_TO_STOP}
            return isinstance(began, dict) and self._digits | began | free == run

        if is_adopted := ranks.from_first(began_with_it):
            self._run = run
        return is_adopted

    def finished(self, device: torch.device) -> Model | None:
        """This very run's model, if the run came to its end."""
        slot, checkpoint = self._folder.model, self._folder.checkpoint
        packed = ranks.from_first(lambda: None if checkpoint.exists() else _read(slot))
        with slot.parsing():
            if packed is None or self._digits | _as_json(packed[0]["run"] or {}) != self._run:
                return None
            model = unpack(*packed)
        return to_device(model, device)

    def resume(self, device: torch.device) -> Done:
        slot = self._folder.checkpoint
        if (packed := ranks.from_first(lambda: _read(slot))) is None:
            ranks.from_first(lambda: self._folder.refuse_other_model(self._run))
            _log.warning(f"Warning: {slot.folder} holds no checkpoint, so the run starts anew")
            return Done()
        content, tensors = packed
        if content.get("kind") == EMBEDDING:
            raise ValueError(f"the run in {slot.folder} was begun by embed, not train")
        with slot.parsing():
            began = self._digits | _as_json(content["run"])
            began |= {name: self._run[name] for name in _WHEN_TO_STOP}
            best = content["best"] and unpack(content["best"], saving.inside("seed", tensors))
            parts = saving.unpack_parts(content, tensors)
            guesses = [list(map(operator.index, fold)) for fold in content["guesses"]]
            self._loop_state = content["progress"], tensors
        self._folder.take_over(began, self._run)
        parts = [part.to(device) for part in parts]
        return Done(to_device(best, device) if best else None, guesses, parts)

    def restore(self, loop: Loop) -> None:
        """The first loop after `resume` is the one that the checkpoint interrupted."""
        state, self._loop_state = self._loop_state, None
        if state:
            with self._folder.checkpoint.parsing():
                loop.restore(*state)

    def save_if_due(self, loop: Loop, done: Done) -> None:
        def packed() -> Packed:
            (progress, tensors), (content, of_parts) = loop.state(), saving.pack_parts(done.parts)
            best_content, of_best = pack(done.best) if done.best else (None, {})
            content |= {"run": self._run, "progress": progress, "best": best_content}
            content["guesses"] = done.guesses
            return content, tensors | of_parts | saving.nested("seed", of_best)

        if ranks.is_first():
            self._folder.save_if_due(packed)

    def finish(self, model: Model) -> None:
        model._run = self._run
        ranks.from_first(lambda: self._folder.finish(model.save))

    def _describe(self, recipe: Sequence[Settings]) -> Any:
        *parts, last = map(asdict, recipe)
        parts = [{k: part[k] for k in part if k not in _WHEN_TO_STOP} for part in parts]
        return _as_json(last | self._about | self._digits | {"parts": parts})


def _read(slot: Slot) -> Packed | None:
    return saving.read(slot) if slot.exists() else None


def _as_json(value: Any) -> Any:
    """As it would come back from a file, with lists for tuples."""
    return json.loads(json.dumps(value))
