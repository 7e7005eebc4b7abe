"""`lorentz.attention` against torch's flat attention, forward and backward."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import lorentz_baselines
from harness.comparison import (
    Comparison,
    Contender,
    arithmetic,
    memory_within,
    on_backends,
    time_within,
)

from fmgnn_fast import lorentz, use_backend
from fmgnn_fast.diagnostics import parity

K, FLAT = -1.0, "flat attention"
# [batches, heads, tokens, width] on a CPU. A GPU takes eight times the batches.
SHAPES = {"long": (1, 8, 2048, 64), "short": (128, 8, 32, 64)}


def inputs_of(kind, shape):
    """The queries, the keys and the values. Those of `spread` are Gaussian, as after a norm."""
    points = torch.randn(3, *shape)
    shared = torch.randn(3, 1, shape[1], 1, shape[3])
    if kind == "direction":  # a head's points have a mean cosine of 0.8
        points = 0.8**0.5 * shared + 0.2**0.5 * points
    if kind == "itself":  # a token is its own nearest key
        points[1] = points[0]
    if kind == "far":  # five radii from the origin
        points = math.sinh(5) * F.normalize(points, dim=-1)
    if kind == "crowded":  # all within a few radii of each other, and far from the origin
        points = 10 * shared[:1] + 0.1 * points
    return points.unbind()


@pytest.mark.parametrize(
    ("length", "kind", "score", "is_causal"),
    [
        pytest.param("long", "spread", "distance", False, marks=pytest.mark.headline),
        ("long", "spread", "distance", True),
        ("short", "spread", "distance", False),
        ("long", "spread", "squared_distance", False),
        ("long", "spread", "minkowski", False),
        ("long", "direction", "distance", False),
        ("long", "itself", "distance", False),
        ("long", "far", "minkowski", False),
        ("long", "crowded", "distance", False),
    ],
)
def test_attention(compare, plan, length, kind, score, is_causal):
    torch.manual_seed(0)
    batches, *others = SHAPES[length]
    shape = plan.pick(tiny=(1, 2, 6, 8), cpu=(batches, *others), gpu=(8 * batches, *others))
    inputs = [x.to(plan.device).requires_grad_() for x in inputs_of(kind, shape)]
    incoming = torch.randn(shape, device=plan.device)
    # At a scale of 3 a token gives itself nearly all its weight.
    options = {"score": score, "scale": 3.0 if kind == "itself" else None, "is_causal": is_causal}
    ours = partial(lorentz.attention, k=K, **options)

    def check():
        some = [x.detach()[:1, :2, :256] for x in inputs]
        with use_backend("reference"):
            expected = ours(*(x.double() for x in some))
        assert (ours(*some) - expected).norm() <= parity.VALUE_TOLERANCE * expected.norm()

    def both_passes(attend):
        return lambda: (out := attend(*inputs), *torch.autograd.grad(out, inputs, incoming))

    flat = partial(F.scaled_dot_product_attention, is_causal=is_causal)
    contenders = [
        *on_backends(plan.backends("lorentz_space_attention"), partial(both_passes, ours)),
        Contender(FLAT, "torch", partial(both_passes, flat), same=False),
    ]
    if (kind, score, is_causal) == ("spread", "distance", False):
        # Flat attention keeps torch's own BLAS, so its seven products are timed on the fastest too.
        contenders.append(arithmetic(7 * 2 * math.prod(shape) * shape[2], plan.device))
        plain = partial(lorentz_baselines.attention, k=K)
        contenders.append(Contender("eager", "eager", partial(both_passes, plain)))
    targets = [time_within(1.5, FLAT), memory_within(1.5, FLAT)]
    about = f"`lorentz.attention` by {score} on {list(shape)}, {kind}{', causal' * is_causal}"
    compare(Comparison(about, check, contenders, [*inputs, incoming], targets))
