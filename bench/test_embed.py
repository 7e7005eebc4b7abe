"""Training a hierarchy against geoopt and gensim, and ranks and distortion against matmuls."""

import importlib.util
from functools import partial

import numpy as np
import pytest
import torch
from harness.comparison import Comparison, Contender, faster, on_backends

from fmgnn_fast import ops, optim
from fmgnn_fast.app.embed.closure import Closure
from fmgnn_fast.diagnostics import parity

WIDTH, NEGATIVES = 10, 50


def checker(op, plan):
    def check_parity():
        case = parity.build(op, rows=5 if plan.tiny else 150, width=WIDTH)
        errors = parity.errors(parity.evaluate(case.on(plan.device)), parity.expect(case))
        assert max(errors.values()) < 1e-10, errors

    return check_parity


def in_ball(plan, *shape):
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(shape, generator=generator, dtype=torch.float64)
    return ops.expmap0(vectors.to(plan.device) / shape[-1] ** 0.5, -1.0)


def hierarchy(plan):
    """WordNet's nouns if --root has them, or else a random tree of as many nodes."""
    if plan.root and (file := plan.root / "WordNet/nouns_direct.tsv").exists() and not plan.tiny:
        names, links = np.unique(np.loadtxt(file, str, comments=None), return_inverse=True)
        return Closure(links.reshape(-1, 2).T, len(names), str), "WordNet's nouns"
    children = np.arange(1, 60 if plan.tiny else 82_115)
    links = np.stack([children, np.random.default_rng(0).integers(children)])
    return Closure(links, len(children) + 1, str), f"a random tree of {len(children) + 1:,} nodes"


@pytest.mark.parametrize("batch", [1024, 8192])
def test_sampled_pairs(compare, plan, batch):
    """A step of Nickel and Kiela's loop, on negatives that were drawn beforehand."""
    geoopt = pytest.importorskip("geoopt")
    closure, about = hierarchy(plan)
    batch, random = 10 if plan.tiny else batch, np.random.default_rng(0)
    all_pairs = np.stack(closure.ancestors(np.arange(closure.count)))
    pairs = random.permutation(all_pairs, axis=1)[:, :batch]
    negatives = (
        pairs[0, :, None] + random.integers(1, closure.count, (batch, NEGATIVES))
    ) % closure.count
    rows = torch.from_numpy(np.column_stack([*pairs, negatives])).to(plan.device)
    indices = [part.contiguous() for part in (rows[:, 0], rows[:, 1], rows[:, 2:])]
    start, ball = (
        in_ball(plan, closure.count, WIDTH),
        geoopt.PoincareBall().to(plan.device).double(),
    )

    def ours(x):
        return ops.sampled_loss(x, *indices, -1.0, sparse_grad=True).mean()

    def in_geoopt(x):
        points = torch.nn.functional.embedding(rows, x, sparse=True)
        return -(-ball.dist(points[:, :1], points[:, 1:])).log_softmax(1)[:, 0].mean()

    def stepper(loss_of, optimizer_type):
        x = geoopt.ManifoldParameter(start.clone(), ball)
        optimizer = optimizer_type([x], 1e-3)

        def step():
            optimizer.zero_grad()
            (loss := loss_of(x)).backward()
            optimizer.step()
            return loss.detach()

        return step

    def in_gensim():
        """With its defaults: batches of 10, and only 10 negatives, which it draws as it goes.

        It draws all of them again until none is an ancestor, which with 50 takes many times longer.
        """
        from gensim.models.poincare import PoincareModel

        # gensim copies its counts for each new node that it reads, so it is given the nodes first.
        model = PoincareModel([(0, 1)], size=WIDTH, burn_in=0)
        model.kv.index_to_key = nodes = list(range(closure.count))
        model.kv.key_to_index = dict(zip(nodes, nodes, strict=True))
        model.kv.expandos["count"] = np.bincount(all_pairs.flatten())
        model.build_vocab(all_pairs[:, np.isin(all_pairs[0], pairs[0])].T.tolist())
        model.all_relations = [*map(tuple, pairs.T.tolist())]
        return lambda: model.train(epochs=1) or start

    contenders = [
        *on_backends(plan.backends("sampled_loss"), partial(stepper, ours, optim.RiemannianAdam)),
        Contender(
            "geoopt", "geoopt", partial(stepper, in_geoopt, geoopt.optim.SparseRiemannianAdam)
        ),
    ]
    targets = [faster(20, "geoopt")]
    if importlib.util.find_spec("gensim") and not plan.tiny and not plan.on_gpu and batch == 1024:
        contenders.append(Contender("gensim", "eager", in_gensim, same=False))
        targets.append(faster(100, "gensim"))
    about = f"a step on {batch:,} pairs of {about}, {NEGATIVES} negatives, float64, d = {WIDTH}"
    compare(Comparison(about, checker("sampled_loss", plan), contenders, [start], targets))


def test_ranks(compare, plan):
    count, queries = (40, 5) if plan.tiny else (82_115, 256)
    y = in_ball(plan, count, WIDTH)
    targets = torch.randint(count, (queries, 9), device=plan.device)
    rows = torch.arange(queries, device=plan.device).repeat_interleave(9)
    ours = partial(ops.ranks, y[:queries], y, torch.stack([rows, targets.flatten()]), -1.0)

    def by_matmul():
        """Keys in the order of the distances, from one product. It excludes nothing either."""
        squares = y.square().sum(1)
        keys = torch.addmm(squares[:queries, None] + squares, y[:queries], y.T, alpha=-2)
        keys /= 1 - squares
        closer = [(keys < own[:, None]).sum(1) for own in keys.gather(1, targets).T]
        return 1.0 + torch.stack(closer, 1).flatten().double()

    contenders = [
        *on_backends(plan.backends("ranks"), lambda: ours),
        Contender("eager", "eager", lambda: by_matmul),
    ]
    about = (
        f"`ranks` of 9 targets for each of {queries} points among {count:,}, float64, d = {WIDTH}"
    )
    compare(Comparison(about, checker("ranks", plan), contenders, [y]))


def test_distortion(compare, plan):
    rows, columns = (12, 5) if plan.tiny else (4941, 256)
    points, k = in_ball(plan, rows + columns, 2, WIDTH // 2), (-1.0, 1.0)
    lengths = torch.randint(1, 9, (rows, columns), device=plan.device).double()

    def with_gradient(loss_of):
        x = points.clone().requires_grad_()
        return lambda: (loss := loss_of(x[:rows], x[rows:]), *torch.autograd.grad(loss, x))

    def ours(x, y):
        return ops.distortion(x, y, lengths, k).sum()

    def by_matmul(x, y):
        squares = 0
        for a, b, sign, arc in zip(
            x.unbind(1), y.unbind(1), k, (torch.asinh, torch.asin), strict=True
        ):
            denoms = torch.outer(*(1 + sign * side.square().sum(1) for side in (a, b)))
            squares = squares + 4 * arc(torch.cdist(a, b) * denoms.rsqrt()).square()
        return (squares.sqrt() / lengths - 1).abs().sum()

    contenders = [
        *on_backends(plan.backends("distortion"), partial(with_gradient, ours)),
        Contender("eager", "eager", partial(with_gradient, by_matmul)),
    ]
    about = f"`distortion` forward and backward, {rows:,} × {columns} pairs in H5 × S5, float64"
    compare(Comparison(about, checker("distortion", plan), contenders, [points, lengths]))
