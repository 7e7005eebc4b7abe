"""Runs the PTX that Triton compiles, on CPU tensors. docs/ptx.md says what that shows."""

import contextlib
from unittest import mock

from .faults import Divergence, Fault, Misaligned, OutOfBounds, Race, UnknownInstruction

__all__ = [
    "Divergence",
    "Fault",
    "Misaligned",
    "OutOfBounds",
    "Race",
    "UnknownInstruction",
    "executed",
]


@contextlib.contextmanager
def executed(architecture=90, *, assemble=False, last_programs=None):
    """Inside, Triton compiles for sm_80, 89 or 90, and each launch runs in the executor.

    Yields a list, which gains a `launch.Report` for each launch. A kernel's `cubin_file` is empty
    unless `assemble` is set. With `last_programs`, only that many at the end of each grid run.
    """
    from .driver import executing  # imports Triton, which some platforms lack

    with (
        executing(architecture, assemble, last_programs) as reports,
        mock.patch("fmgnn_fast.backends.triton.unavailable_reason", return_value=None),
        # The caller may change how launches are planned, or watch Triton's JIT.
        mock.patch("fmgnn_fast.ops._launch._prepared", {}),
        mock.patch("fmgnn_fast.kernels.launch._found", {}),
    ):
        yield reports
