"""The debug switch: each kernel call is compared with the reference."""

import contextlib
import math
import os
from collections.abc import Iterator

import torch
from torch import Tensor

# A hundred times the tested bounds, so that ill-conditioned input raises no false alarm.
_VALUE_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 1e-2

# Not one for each thread, since a GPU's backward pass runs on a thread of its own.
enabled = os.environ.get("FMGNN_DEBUG", "0") not in ("", "0")


@contextlib.contextmanager
def debug(on: bool = True) -> Iterator[None]:
    """Check every kernel call, forward and backward, against the reference.

    A wrong result raises a `RuntimeError` that names the op and its first bad row. It is slow, and
    does not look inside `torch.compile`. `FMGNN_DEBUG=1` does the same for a whole program.

    Args:
        on: False turns the checks off within the block.

    Examples:
        >>> with fmgnn_fast.debug():
        ...     ops.dist(torch.zeros(2), torch.tensor([3.0, 4.0]))
        tensor(5.)
    """
    global enabled
    previous, enabled = enabled, on
    try:
        yield
    finally:
        enabled = previous


def compare(what: str, found: Tensor, expected: Tensor, incoming: Tensor | None = None) -> None:
    """Raises an error that names the first row in which `found` is off the reference.

    `incoming` is the gradient that `found` was computed from, if it is one.
    """
    if not found.numel():
        return
    tolerance = _VALUE_TOLERANCE if incoming is None else _GRADIENT_TOLERANCE
    limit = (tolerance + 2 * torch.finfo(found.dtype).eps) * _largest(expected)
    if incoming is not None and incoming.numel():
        # A gradient that cancels to nothing keeps the rounding of its terms.
        terms = max(1, incoming.numel() / found.numel())
        limit += 1e-5 * math.sqrt(terms) * _largest(incoming)
    bad = ~torch.isclose(found, expected, rtol=0, atol=limit, equal_nan=True)
    if bad.any():
        place = tuple(bad.nonzero()[0].tolist())
        raise RuntimeError(
            f"{what} differs from the reference, first in row {place[0]}: "
            f"got {found[place]:.6g}, expected {expected[place]:.6g}"
        )


def _largest(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max())
