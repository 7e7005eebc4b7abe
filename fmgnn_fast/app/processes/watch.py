"""Ends this process when another one of its run has died, or its machine has stopped answering.

A collective's own timeout cannot tell a dead process from one that reads a large file, and does
nothing for a process that is busy. So a thread asks the others, over connections of its own,
whether they are there. The first process asks all, and all ask the first.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache

import torch
import torch.distributed as dist

from fmgnn_fast.app.processes import collectives

# In seconds. A silent machine ends all processes after at most 2 · _PAUSE + _SILENCE + _GRACE.
_PAUSE, _SILENCE, _GRACE = 3.0, 30.0, 8.0
_ANSWERS_AHEAD = 400  # a process may hold the GIL for this many pauses
_ADVICE = "If the run has a folder, repeat its command with --resume"


class _Link:
    """Questions to one other process, and answers to it.

    The answers are posted ahead, so gloo's own thread sends them, even while a long call holds
    the GIL. An answer is the number of questions that its sender has asked, which tells the other
    side how many answers to post anew.
    """

    def __init__(self, peer: int, group: "dist.ProcessGroup") -> None:
        self.peer, self._group = peer, group
        self._asked, self._posted = torch.zeros(1, dtype=torch.long), 0
        self._answers: deque[object] = deque(maxlen=_ANSWERS_AHEAD)
        self._post_answers(0)

    def ask(self) -> None:
        """Raises a RuntimeError if the connection is closed, or if no answer comes."""
        asked_by_peer = torch.empty_like(self._asked)
        question = dist.irecv(asked_by_peer, self.peer, self._group)
        assert question is not None
        question.wait(timedelta(seconds=_SILENCE))
        self._asked += 1
        self._post_answers(int(asked_by_peer))

    def _post_answers(self, taken: int) -> None:
        while self._posted < taken + _ANSWERS_AHEAD:
            self._answers.append(dist.isend(self._asked, self.peer, self._group))
            self._posted += 1


class _Watch:
    def __init__(self) -> None:
        self.is_on = False
        group = dist.new_group(backend="gloo")
        peers = [0] if dist.get_rank() else range(1, dist.get_world_size())
        self._links = [_Link(peer, group) for peer in peers]

    @contextmanager
    def running(self) -> Iterator[None]:
        # A process that is still in its own program posts no answers, and would seem to be dead.
        collectives.reduce(torch.zeros(1))
        stop = threading.Event()
        thread = threading.Thread(target=self._keep_asking, args=[stop], daemon=True)
        self.is_on = True
        thread.start()
        try:
            yield
            # From here on a process may exit, and no other must take that for its death.
            collectives.reduce(torch.zeros(1))
        finally:
            self.is_on = False
            stop.set()
            thread.join()

    def _keep_asking(self, stop: threading.Event) -> None:
        while not stop.wait(_PAUSE):
            for link in self._links:
                try:
                    link.ask()
                except RuntimeError:
                    # An error that all processes share is the better one to end with.
                    if not stop.wait(_GRACE):
                        _end(f"process {link.peer} of the run has ended, or no longer answers")
                    return


@contextmanager
def watching() -> Iterator[None]:
    """Watches the other processes, which must all enter this context. It may be nested.

    Raises:
        ConnectionError: if a collective inside fails because a process is gone.
    """
    watch = _watch_of(dist.group.WORLD)
    if watch.is_on:
        yield
        return
    try:
        with watch.running():
            yield
    except Exception as error:
        if not _is_from_transport(error):
            raise
        cause = "another process of the run has ended, or no longer answers"
        raise ConnectionError(f"{cause}. {_ADVICE}") from error


@lru_cache(maxsize=1)
def _watch_of(world: object) -> _Watch:
    """A program that starts a new default group gets new connections."""
    return _Watch()


def _is_from_transport(error: BaseException | None) -> bool:
    """Gloo has no class for its errors, and names its source file in them."""
    if error is None:
        return False
    is_of_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    is_lost = is_of_gloo or isinstance(error, dist.DistNetworkError)
    return is_lost or _is_from_transport(error.__cause__)


def _end(cause: str) -> None:
    """No exception reaches a thread that waits in a collective, or works in a long call."""
    try:
        print(f"\nError: {cause}. {_ADVICE}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)
