"""What an experiment is asked to cover."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fmgnn_fast.data.datasets import DataError
from fmgnn_fast.experiments.lab import Job, Lab, NotRun, Record

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    datasets: Sequence[str]
    tasks: Sequence[str]
    models: Sequence[str]
    seeds: int
    lab: Callable[[str, str], Lab]  # for a data set and a task
    on_failure: Callable[[str], None]

    def labs(self) -> Iterable[Lab]:
        for task, dataset in itertools.product(self.tasks, self.datasets):
            yield self.lab(dataset, task)

    def attempt(self, lab: Lab, compute: Callable[[], T]) -> T | None:
        """One graph that cannot be had, or one run that diverges, costs only its own cell."""
        try:
            return compute()
        except NotRun:
            return None
        except (DataError, FloatingPointError) as error:
            self.on_failure(f"{lab.dataset}, {lab.task}: {error}")
            return None

    def records(self, lab: Lab, jobs: Iterable[Job]) -> list[Record]:
        """Of all the jobs or of none, so that no mean is over fewer seeds than it says."""
        return self.attempt(lab, lambda: [lab.record(job) for job in jobs]) or []
