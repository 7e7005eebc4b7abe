"""`cdist` and `knn` on points as users have them, in the ball and on the hyperboloid."""

from functools import cache, partial

import pytest
import torch
from harness.comparison import Comparison, Contender, arithmetic, on_backends, time_within
from harness.points import KINDS, TREE_WIDTH, points_in_ball

from fmgnn_fast import lorentz, ops, use_backend
from fmgnn_fast.diagnostics import parity

K, NEIGHBORS = -1.0, 10
FLAT_SEARCH = "matmul and topk"
QUERIES_AT_ONCE = 64  # in a flat search on the CPU, which holds their scores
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
    """Takes few enough points for the reference to check them."""
    rows, columns = (5, 12) if plan.tiny else (150, 400)
    return x[:rows], y[:columns]


def floor(name, backends, build):
    """Another call of ours, which this one should come close to."""
    return Contender(name, "floor", on_backends(backends[:1], build)[0].build, same=False)


def check_cdist(plan, space, x, y):
    case = parity.Case(CDIST_OPS[space], dict(zip("xy", sample(plan, x, y), strict=True), k=K))
    errors = parity.errors(parity.evaluate(case), parity.expect(case))
    assert errors.pop("value") <= parity.VALUE_TOLERANCE
    assert max(errors.values()) <= parity.GRADIENT_TOLERANCE


def cdist_call(space, x, y, incoming, to_y=True):
    """The forward pass or, with the incoming gradient, the backward pass alone."""
    if incoming is None:
        return partial(MODULES[space].cdist, x, y, K)
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_(to_y)
    leaves = [x, y] if to_y else [x]
    # The forward pass waits for the first call, which runs on the contender's back end.
    once = cache(partial(MODULES[space].cdist, x, y, K))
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
    check = partial(check_cdist, plan, space, x, y)
    names = plan.backends(CDIST_OPS[space])
    contenders = [
        *on_backends(names, partial(cdist_call, space, x, y, incoming)),
        floor("spread points", names, partial(cdist_call, space, *spread, incoming)),
    ]
    about = f"{space} `cdist` {passes} on {kind}, N = {rows:,}, K = {columns:,}, d = {x.shape[1]}"
    inputs = [x, y, *([] if incoming is None else [incoming])]
    compare(Comparison(about, check, contenders, inputs, [time_within(1.5, "spread points")]))


def test_cdist_backward_to_both(compare, plan):
    """Against the gradient of `x` alone, which takes two of the three matrix products."""
    rows, columns = plan.pick(tiny=(12, 12), cpu=(4096, 1024), gpu=(32_768, 2048))
    x, y = points(plan, "ball", "spread", rows, columns, plan.variants[0].width)
    incoming = x.new_empty(rows, columns).normal_()
    names, build = plan.backends("cdist"), partial(cdist_call, "ball", x, y, incoming)
    contenders = [*on_backends(names, build), floor("x alone", names, partial(build, to_y=False))]
    about = f"`cdist` backward to both points, N = {rows:,}, K = {columns:,}, d = {x.shape[1]}"
    check = partial(check_cdist, plan, "ball", x, y)
    compare(Comparison(about, check, contenders, [x, y, incoming], [time_within(2, "x alone")]))


def knn_cases():
    for kind in KINDS:
        for space in MODULES:
            is_headline = (kind, space) in (("spread", "ball"), ("direction", "lorentz"))
            mark = pytest.mark.headline if is_headline else pytest.mark.long
            yield pytest.param(kind, space, marks=mark)


@pytest.mark.parametrize("queries", ["one", "many"])
@pytest.mark.parametrize(("kind", "space"), list(knn_cases()))
def test_knn(compare, plan, kind, space, queries):
    """Against a flat search by inner products, which finds other neighbours."""
    rows = 1 if queries == "one" else plan.pick(tiny=5, cpu=1000, gpu=4096)
    columns = 30 if plan.tiny else 400_000
    x, y = points(plan, space, kind, rows, columns, 32)

    def check():
        some = sample(plan, x, y)
        found = MODULES[space].knn(*some, NEIGHBORS, K).distances
        with use_backend("reference"):
            expected = MODULES[space].knn(*some, NEIGHBORS, K).distances
        torch.testing.assert_close(found, expected, rtol=parity.VALUE_TOLERANCE, atol=0)

    def search(space, x, y):
        return lambda: MODULES[space].knn(x, y, NEIGHBORS, K).distances

    def flat():
        blocks = x.split(rows if plan.on_gpu else QUERIES_AT_ONCE)
        return torch.cat([(block @ y.T).topk(NEIGHBORS).values for block in blocks])

    names = plan.backends("nearest")
    contenders = [
        *on_backends(names, partial(search, space, x, y)),
        Contender(FLAT_SEARCH, "torch", lambda: flat, same=False),
        Contender("reading y", "floor", lambda: y.sum, same=False)
        if queries == "one"
        else arithmetic(2 * rows * y.numel(), plan.device),
    ]
    bounds = [contenders[-1].name]
    targets = [time_within(1.25 if queries == "one" else 0.5, FLAT_SEARCH)]
    if space == "lorentz":
        in_ball = points(plan, "ball", kind, rows, columns, 32)
        contenders.append(floor("`ops.knn`", names, partial(search, "ball", *in_ball)))
        targets.append(time_within(1.2, "`ops.knn`"))
    about = f"{space} `knn` on {kind}, {NEIGHBORS} of {columns:,} for {rows:,}, d = {x.shape[1]}"
    compare(Comparison(about, check, contenders, [x, y], targets, bounds))
