"""Adds up the float64 sums that a kernel's programs have each kept, in a fixed order.

One launch serves all of a pass's small gradients, and rounds each to its own dtype.
"""

import triton
import triton.language as tl
from torch import Tensor

from .language import store, total
from .launch import blocks, launch

_ROWS, _COLUMNS = tl.constexpr(256), tl.constexpr(4)


@triton.jit(do_not_specialize=["rows"])
def program_sums_kernel(
    sources: tl.tuple, targets: tl.tuple, rows: tl.int64, SPANS: tl.constexpr
) -> None:
    start = tl.program_id(0) * _COLUMNS
    column = start + tl.arange(0, _COLUMNS)
    for part in tl.static_range(len(targets)):
        # The part's first column, its number of columns, and the length of its source's rows.
        first, count, stride = SPANS[3 * part], SPANS[3 * part + 1], SPANS[3 * part + 2]
        if start < count:
            sums, done = tl.full((_ROWS, _COLUMNS), 0, tl.float64), 0
            while done < rows:
                row = (done + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
                live = (row < rows) & (column < count)[None, :]
                sums += tl.load(
                    sources[part] + row * stride + first + column[None, :], live, other=0
                )
                done += _ROWS
            store(targets[part] + column, total(sums, 0), column < count)


def program_sums(parts: list[tuple[Tensor, int, Tensor]]) -> None:
    """For each `(source, first, target)`, fills `target` with the sums of columns `first` and on.

    The sources are contiguous, with a row for each program.
    """
    if not parts:
        return
    sources, _, targets = zip(*parts, strict=True)
    spans = sum([(first, to.numel(), source.shape[1]) for source, first, to in parts], ())
    programs = blocks(max(spans[1::3]), _COLUMNS.value)
    launch(program_sums_kernel, programs, sources, targets, sources[0].shape[0], spans, warps=4)
