"""An experiment's result: tables in Markdown, and a plot."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tabulate import tabulate

from fmgnn_fast.app.experiments.runner import Record
from fmgnn_fast.app.files.replacing import replacing

Scores = Mapping[str, Sequence[float]]  # by row, the test scores of the seeds in %; none if not run

TASK_TITLES = {"node": "nodes", "link": "links"}
_PANELS_ACROSS, _PANEL_WIDTH, _LEAST_WIDTH = 4, 2.4, 6.0


class Report(NamedTuple):
    tables: Sequence[str]
    figure: Figure

    @property
    def text(self) -> str:
        return "\n\n".join(self.tables)

    def write(self, stem: Path) -> None:
        with replacing(stem.with_suffix(".md")) as partial:
            partial.write_text(self.text + "\n", "utf-8")
        # Text stays text, and the same figures give the same file.
        style = rc_context({"svg.fonttype": "none", "svg.hashsalt": "fmgnn"})
        with style, replacing(stem.with_suffix(".svg")) as partial:
            self.figure.savefig(partial, metadata={"Date": None})


def percent(records: Sequence[Record]) -> list[float]:
    return [100 * record.test for record in records]


def summary(scores: Sequence[float]) -> str:
    return f"{statistics.fmean(scores):.1f} ± {statistics.pstdev(scores):.1f}" if scores else ""


def table(corner: str, columns: Mapping[str, Mapping[str, str]]) -> str:
    """Formats the cells, which are given by column and then by row, as a Markdown table."""
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    return tabulate(rows, [corner, *columns], "github", disable_numparse=True)


def score_table(corner: str, columns: Mapping[str, Scores]) -> str:
    cells = {
        title: {name: summary(scores) for name, scores in column.items()}
        for title, column in columns.items()
    }
    return table(corner, cells)


def panels(titles: Sequence[str], height: float, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    across = min(len(titles), _PANELS_ACROSS) or 1
    down = math.ceil(len(titles) / across) or 1
    width = max(_PANEL_WIDTH * across + 1.5, _LEAST_WIDTH)
    figure = Figure(figsize=(width, height * down), layout="constrained")
    grid = list(figure.subplots(down, across, squeeze=False, sharey=sharey).flat)
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(title, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    for unused in grid[len(titles) :]:
        unused.remove()
    return figure, grid[: len(titles)]


def dot_plot(columns: Mapping[str, Scores], kind: str = "test") -> Figure:
    """A panel for each column that has a score, with a dot for each seed and a bar at the mean."""
    columns = {title: column for title, column in columns.items() if any(column.values())}
    names = list(next(iter(columns.values()), ()))
    figure, grid = panels(list(columns), 1 + 0.2 * len(names), sharey=True)
    for axes, column in zip(grid, columns.values(), strict=True):
        for row, scores in enumerate(column.values()):
            if scores:
                axes.plot(scores, [row] * len(scores), ".", color="C0", alpha=0.5)
                axes.plot(statistics.fmean(scores), row, "|", color="C3", markersize=10, mew=2)
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.5, -0.5)
    figure.supxlabel(f"{kind} score (%): each seed, and the mean", fontsize="medium")
    return figure
