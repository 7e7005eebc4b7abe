"""An empty kernel, whose launch shows whether Triton can serve a card."""

import torch
import triton
import triton.language as tl


@triton.jit
def probe_kernel(unused: tl.int32) -> None:
    pass


def probe(index: int) -> None:
    """Raises whatever the compiler, the build of Triton's launcher or the driver raises.

    It makes no tensor and does not wait for the card, so a tracer takes no notice of it.
    """
    with torch.cuda.device(index):
        probe_kernel[(1,)](0)
