"""One call of `fit` or `embed`: its device, its folder and checkpoints, and its progress bars.

Every kind of run has a loop of its own, and goes through the same calls:

    run = Run(Embedding, out, resume, device, progress)     # checks the arguments
    with run:                                               # locks the folder
        if finished := run.begin(description):              # an earlier call came to its end
            return finished
        run.restore(set_state)                              # calls it if there is a checkpoint
        run.take_steps(title, steps, get_state, total=count)
        return run.finish(result)

A checkpoint lies beside the last finished result, which stays until the new one is whole.
In a run of several processes, all of them make each of these calls.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Generic, NamedTuple, Self

import torch
from torch import Tensor
from tqdm import tqdm

from fmgnn_fast.app.files.folder import Slot, Writable, one_writer
from fmgnn_fast.app.files.tensor_file import Tensors
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.runs import result, shared_folder
from fmgnn_fast.app.runs.result import R, Result
from fmgnn_fast.app.runs.shared_folder import IsDivided, Saved, none_divided

Description = Mapping[str, Any]  # all that decides a run's result: its settings and data's digest

# Between two checkpoints lies this many times the last one's duration, so they cost about 5 %.
_CHECKPOINT_PAUSE = 20

_log = logging.getLogger("fmgnn_fast")


def choose_device(device: str | torch.device) -> torch.device:
    """Returns the device that a `device` argument names. `auto` prefers a GPU."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    chosen, gpus = torch.device(device), torch.cuda.device_count()
    if chosen.type == "cuda" and (chosen.index or 0) >= gpus:
        raise ValueError(f"there is no device {chosen} here: torch finds {gpus} GPUs")
    return chosen


class _Earlier(NamedTuple):
    """What an earlier call has left in the folder: its checkpoint, or else its result."""

    saved: Saved
    is_finished: bool
    kind: str


class Run(ExitStack, Generic[R]):
    """A context in which gradients are on, and in which no other run can write to the folder.

    Args:
        kind: the class of the result.
        out: the folder. With None, nothing is saved.
        resume: go on from what the folder holds.
        device: a device, or `"auto"`.
        progress: show bars on standard error.
        is_shared: all the processes that `torchrun` started make this run together. Only the first
            then touches the folder, and shows bars.

    Attributes:
        division: among the processes of the run.
    """

    def __init__(
        self,
        kind: type[R],
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        device: str | torch.device = "auto",
        progress: bool = False,
        is_shared: bool = False,
    ) -> None:
        super().__init__()
        if resume and out is None:
            raise ValueError("resume needs out, the folder of the run")
        self._kind, self._out, self._resume = kind, out, resume
        self.device = ranks.join(choose_device(device)) if is_shared else choose_device(device)
        self.division = Division.among_all() if is_shared else ALONE
        self._is_first = self.division.rank == 0
        self._shows_progress = progress and self._is_first
        self._model, self._checkpoint = (Slot(out or "", name) for name in ("model", "checkpoint"))
        self._description: dict[str, Any] = {}
        self._earlier: _Earlier | None = None
        self._owns_checkpoint, self._checkpoint_due = False, 0.0

    @property
    def has_folder(self) -> bool:
        """Without a folder, a run's description is never used, so its digests can be spared."""
        return self._out is not None

    @property
    def has_earlier(self) -> bool:
        """Whether the folder holds a run that is to be resumed."""
        return self._earlier is not None

    @property
    def description(self) -> dict[str, Any] | None:
        """What `begin` was told, as the result keeps it."""
        return self._description or None

    def __enter__(self) -> Self:
        try:
            self.enter_context(torch.inference_mode(False))
            self.enter_context(torch.enable_grad())
            self.enter_context(self.division.watching())
            if self.has_folder:
                self._earlier = self._open_folder()
        except BaseException:
            self.close()
            raise
        return self

    def began_as(self, description: Description, may_change: Collection[str] = ()) -> bool:
        """Whether there is a run to resume, which `begin` would accept with these arguments."""
        return self.has_earlier and self._changes(description, may_change) == []

    def lacks(self, name: str) -> bool:
        """Whether the run to resume is of an earlier release, which did not describe this."""
        return self._earlier is not None and name not in self._began(self._earlier)

    def begin(self, description: Description, may_change: Collection[str] = ()) -> R | None:
        """As `describe`, but returns the result if the run to resume has come to its end."""
        if (finished := self.describe(description, may_change)) is None:
            return None
        packed = finished.read()
        with finished.slot.parsing():
            return result.unpack(self._kind, packed, self.device)

    def describe(self, description: Description, may_change: Collection[str] = ()) -> Saved | None:
        """Says what this run is, and refuses to resume any other.

        Args:
            description: is saved with each checkpoint and with the result, so it must suit JSON.
            may_change: the entries in which an unfinished run may differ, such as when to stop.

        Returns:
            The saved result, still unread, if the run to resume has come to its end.
        """
        self._description, folder = _as_json(description), self._model.folder
        if (earlier := self._earlier) is None:
            if self._resume and self._is_first:
                _log.warning(f"Warning: {folder} holds no checkpoint, so the run starts anew")
            return None
        if (changes := self._changes(description, may_change)) != []:
            other = f" with other {' and '.join(changes)}" if changes else ""
            if earlier.is_finished:
                raise ValueError(
                    f"there is no run to resume in {folder}, which holds a finished {earlier.kind}"
                    f"{other}: choose another folder, or leave out --resume to replace it"
                )
            cause = f"began{other}" if changes else f"makes another kind of result ({earlier.kind})"
            raise ValueError(
                f"cannot resume the run in {folder}, which {cause}: repeat its command, or leave "
                "out --resume to start anew"
            )
        if not earlier.is_finished:
            self._owns_checkpoint = True
            return None
        return earlier.saved

    def restore(
        self,
        set_state: Callable[[dict[str, Any], dict[str, Tensor]], object],
        is_divided: IsDivided = none_divided,
    ) -> None:
        """Calls `set_state` with the checkpoint's content and tensors, once, if there is one.

        Of a tensor whose name `is_divided` it gets the shard, however many processes wrote it.
        """
        earlier, self._earlier = self._earlier, None
        if earlier is not None:
            packed = earlier.saved.read(is_divided)
            with self.parsing_checkpoint():
                set_state(*packed)

    def parsing_checkpoint(self) -> AbstractContextManager[None]:
        """Reports an error inside as damage to the checkpoint, for state that is restored late."""
        return self._checkpoint.parsing()

    def take_steps(
        self,
        title: str,
        steps: Iterable[object],
        get_state: Callable[[], Writable],
        *,
        total: int,
        done: int = 0,
        figures: Callable[[], Mapping[str, str]] = dict,
        save_every: int = 1,
    ) -> None:
        """Runs a loop to its end, under a progress bar and with checkpoints.

        Args:
            title: stands before the bar.
            steps: yields after each step, at a point from which the run could go on.
            get_state: returns what a checkpoint holds, which `restore` later hands back. A divided
                table stands there as `Division.sliced` gives it.
            total: the most steps that the loop can have.
            done: how many of them were taken before it was resumed.
            figures: returns what stands after the bar, such as the loss.
            save_every: a checkpoint can only follow a step whose number is a multiple of this.
        """
        style: dict[str, Any] = {"unit": "step", "mininterval": 0.3}
        with tqdm(
            None, title, total, initial=done, disable=not self._shows_progress, **style
        ) as bar:
            for number, _ in enumerate(steps, done + 1):
                if self.has_folder and number % save_every == 0:
                    self.save_if_due(get_state)
                if self._shows_progress:
                    bar.set_postfix(figures(), refresh=False)
                bar.update()

    def save_if_due(self, get_state: Callable[[], Writable]) -> None:
        """Writes a checkpoint, unless the last one is recent. Another run's is moved aside."""
        start = time.monotonic()
        if not self.division.total(torch.tensor(start >= self._checkpoint_due).long(), "min"):
            return
        content, tensors = get_state()

        def save() -> None:
            if not self._owns_checkpoint and self._checkpoint.exists():
                self._checkpoint.set_aside()
            about = {"kind": self._kind.kind, "run": self._description}
            self._checkpoint.write(about | content, tensors)

        shared_folder.write(self.division, tensors, save)
        self._owns_checkpoint = True
        self._checkpoint_due = start + _CHECKPOINT_PAUSE * (time.monotonic() - start)

    def finish(self, finished: R) -> R:
        """Saves the result in the place of the checkpoint, and returns it."""
        finished.description = self.description
        if self.has_folder:
            self.save_result(*finished._pack())
        return finished

    def save_result(self, content: dict[str, Any], tensors: Tensors) -> None:
        """As `finish`, for a result that stays divided. It comes as its `_pack` would give it."""

        def save() -> None:
            self._model.write(result.headed(self._kind, content, self.description), tensors)
            self._checkpoint.remove()

        shared_folder.write(self.division, tensors, save)

    def _open_folder(self) -> _Earlier | None:
        def claim() -> tuple[bool, str] | None:
            self.enter_context(one_writer(self._model.folder))
            self._model.claim()
            self._checkpoint.claim()
            slot = self._checkpoint if self._checkpoint.exists() else self._model
            return (slot is self._model, slot.kind()) if self._resume and slot.exists() else None

        if (found := self.division.from_first(claim)) is None:
            return None
        is_finished, kind = found
        upgrade = (self._kind if kind == self._kind.kind else Result)._upgrade
        saved = Saved(self._model if is_finished else self._checkpoint, self.division, upgrade)
        return _Earlier(saved, is_finished, kind)

    def _changes(self, description: Description, may_change: Collection[str]) -> list[str] | None:
        """Names the entries in which the earlier run differs. None if it cannot be compared."""
        assert self._earlier is not None
        if self._earlier.kind != self._kind.kind or not (began := self._began(self._earlier)):
            return None
        free = () if self._earlier.is_finished else may_change
        wanted = _as_json(description).items()
        return [name for name, value in wanted if name not in free and began.get(name) != value]

    @staticmethod
    def _began(earlier: _Earlier) -> dict[str, Any]:
        with earlier.saved.slot.parsing():
            return dict(_as_json(earlier.saved.content.get("run") or {}))


def _as_json(value: Any) -> Any:
    """Returns the value as it would come back from a file, with lists in place of tuples."""
    return json.loads(json.dumps(value))
