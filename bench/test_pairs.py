"""`cdist` and `knn` on points as users have them, in the ball and on the hyperboloid."""

from functools import cache, partial

import pytest
import torch
from harness.comparison import Comparison, Contender, on_backends, time_within
from harness.points import KINDS, TREE_WIDTH, points_in_ball

from fmgnn_fast import lorentz, ops, use_backend
from fmgnn_fast.diagnostics import parity

K, NEIGHBORS = -1.0, 10
MODULES = {"ball": ops, "lorentz": lorentz}
CDIST_OPS = {"ball": "cdist", "lorentz": "lorentz_space_cdist"}
each_space = pytest.mark.parametrize("space", MODULES)


def points(plan, space, kind, rows, columns, width):
    """`x` and `y`, which share their clusters. A tree has its own width."""
    both = points_in_ball(kind, rows + columns, TREE_WIDTH if kind == "tree" else width)
    if space == "lorentz":
        with use_backend("cpu"):
            both = lorentz.from_ball(both, K)
    return both.to(plan.device).split([rows, columns])


def sample(plan, x, y):
    """Few enough for the reference."""
    rows, columns = (5, 12) if plan.tiny else (150, 400)
    return x[:rows], y[:columns]


def cdist_call(space, x, y, incoming):
    """The forward pass or, with the incoming gradient, the backward pass alone."""
    if incoming is None:
        return partial(MODULES[space].cdist, x, y, K)
    leaves = [point.detach().requires_grad_() for point in (x, y)]
    # The forward pass waits for the first call, which runs on the contender's back end.
    once = cache(partial(MODULES[space].cdist, *leaves, K))
    return lambda: torch.autograd.grad(once(), leaves, incoming, retain_graph=True)


@pytest.mark.parametrize("passes", ["forward", "backward"])
@each_space
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "spread"])
def test_real_cdist(compare, plan, kind, space, passes):
    """Against the same call on spread points, of which no two are close."""
    rows, columns = plan.pick(tiny=(12, 12), cpu=(4096, 1024), gpu=(32_768, 2048))
    x, y = points(plan, space, kind, rows, columns, plan.variants[0].width)
    spread = points(plan, space, "spread", rows, columns, x.shape[1])
    incoming = x.new_empty(rows, columns).normal_() if passes == "backward" else None

    def check():
        case = parity.Case(CDIST_OPS[space], dict(zip("xy", sample(plan, x, y), strict=True), k=K))
        errors = parity.errors(parity.evaluate(case), parity.expect(case))
        assert errors.pop("value") <= parity.VALUE_TOLERANCE
        assert max(errors.values()) <= parity.GRADIENT_TOLERANCE

    names = plan.backends(CDIST_OPS[space])
    on_spread = on_backends(names[:1], partial(cdist_call, space, *spread, incoming))[0]
    contenders = [
        *on_backends(names, partial(cdist_call, space, x, y, incoming)),
        Contender("spread points", "floor", on_spread.build, same=False),
    ]
    about = f"{space} `cdist` {passes} on {kind}, N = {rows:,}, K = {columns:,}, d = {x.shape[1]}"
    inputs = [x, y, *([] if incoming is None else [incoming])]
    compare(Comparison(about, check, contenders, inputs, [time_within(1.5, "spread points")]))


def knn_cases():
    for kind in KINDS:
        for space in MODULES:
            is_usual = kind in ("spread", "clusters") and space == "ball"
            yield pytest.param(kind, space, marks=[] if is_usual else [pytest.mark.long])


@pytest.mark.parametrize("queries", ["one", "many"])
@pytest.mark.parametrize(("kind", "space"), knn_cases())
def test_knn(compare, plan, kind, space, queries):
    """Against a flat search by inner products, which finds other neighbours."""
    rows = 1 if queries == "one" else plan.pick(tiny=5, cpu=256, gpu=4096)
    columns = 30 if plan.tiny else 400_000
    x, y = points(plan, space, kind, rows, columns, 32)

    def check():
        some = sample(plan, x, y)
        found = MODULES[space].knn(*some, NEIGHBORS, K).distances
        with use_backend("reference"):
            expected = MODULES[space].knn(*some, NEIGHBORS, K).distances
        torch.testing.assert_close(found, expected, rtol=parity.VALUE_TOLERANCE, atol=0)

    def ours():
        return MODULES[space].knn(x, y, NEIGHBORS, K).distances

    def flat():
        return (x @ y.T).topk(NEIGHBORS).values

    contenders = [
        *on_backends(plan.backends("nearest"), lambda: ours),
        Contender("matmul and topk", "torch", lambda: flat, same=False),
    ]
    about = f"{space} `knn` on {kind}, {NEIGHBORS} of {columns:,} for {rows:,}, d = {x.shape[1]}"
    targets = [time_within(1.25 if queries == "one" else 0.5, "matmul and topk")]
    compare(Comparison(about, check, contenders, [x, y], targets))
