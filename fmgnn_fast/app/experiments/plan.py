"""What an experiment is asked to cover."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fmgnn_fast.app.data.dataset import DataError
from fmgnn_fast.app.experiments.runner import Job, NotRun, Record, Runner

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    datasets: Sequence[str]
    tasks: Sequence[str]
    models: Sequence[str]
    seeds: int
    runner: Callable[[str, str], Runner]  # for a data set and a task
    on_failure: Callable[[str], None]

    def runners(self) -> Iterable[Runner]:
        for task, dataset in itertools.product(self.tasks, self.datasets):
            yield self.runner(dataset, task)

    def attempt(self, runner: Runner, compute: Callable[[], T]) -> T | None:
        """Returns what `compute` gives, or None if the graph cannot be had or the run diverges.

        Such a failure then costs only its own cell of the table.
        """
        try:
            return compute()
        except NotRun:
            return None
        except (DataError, FloatingPointError) as error:
            self.on_failure(f"{runner.dataset}, {runner.task}: {error}")
            return None

    def records(self, runner: Runner, jobs: Iterable[Job]) -> list[Record]:
        """Returns the records of all the jobs or of none, so that no mean lacks a seed."""
        return self.attempt(runner, lambda: [runner.record(job) for job in jobs]) or []
