"""What the searches for nearest nodes share: an index that reports, and the time that they take."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from torch import Tensor
from tqdm import tqdm

from fmgnn_fast import Index

NODES_AT_ONCE = 2048  # few enough for the pace of an exact search to be known early

_SECONDS_TO_JUDGE, _LONG_SECONDS = 2, 30
# To add a point to an index takes as long as to measure its distance from about this many nodes.
_NODES_THAT_REPAY_AN_INDEX = 100_000

_log = logging.getLogger("fmgnn_fast")


def reported_index(points: Tensor | list[Tensor], k: float | Sequence[float] | None) -> Index:
    index = Index(points, k)
    _log.info(f"On a sample, the index finds {index.recall:.1%} of each node's ten nearest.")
    return index


@contextmanager
def progress(
    nodes: int, is_exact: bool, has_option: bool = True
) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts the nodes done. A long exact search says how long it will take.

    `has_option` says whether the search could also have been approximate.
    """
    start, done, is_judged = monotonic(), 0, not is_exact

    def advance(more: int) -> None:
        nonlocal done, is_judged
        done += more
        bar.update(more)
        if is_judged or (elapsed := monotonic() - start) < _SECONDS_TO_JUDGE:
            return
        is_judged = True
        if (seconds := elapsed * nodes / done) >= _LONG_SECONDS:
            advice = (
                " --approximate searches an index instead, which misses a few neighbours, and is "
                f"faster from about {_NODES_THAT_REPAY_AN_INDEX:,} nodes on."
            )
            _log.info(
                f"The exact search will take about {_in_words(seconds)}.{advice * has_option}"
            )

    with tqdm(total=nodes, unit="node", delay=5, disable=None) as bar:  # on a terminal, if slow
        yield advance


def _in_words(seconds: float) -> str:
    for unit, length in ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
