"""The ops on a knowledge graph's entities, at the size of WN18RR and a batch of 500."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from harness.comparison import (
    Comparison,
    Contender,
    arithmetic,
    faster,
    memory_under,
    on_backends,
)
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.diagnostics import parity

WIDTH, CANDIDATES, TOP = 32, 1000, 10
FLAT = "flat model"
# WN18RR has 11 relations, and each has an inverse. In `many relations` no two queries share a k.
RELATIONS = {"random": 22, "trained": 22, "many relations": 2**24}
each_kind = pytest.mark.parametrize("kind", ["random", "trained"])


class Batch(NamedTuple):
    queries: Tensor
    table: Tensor
    k: Tensor
    bias: Tensor
    targets: Tensor


def batch_of(plan, kind):
    """Random vectors are short, as at the start of training. Trained ones are long, lie in nested
    clusters, and each query is near its target.
    """
    torch.manual_seed(0)
    rows, entities = (5, 30) if plan.tiny else (500, 40_943)
    k = -(0.7 + torch.rand(rows, 1).mul(RELATIONS[kind]).floor() / RELATIONS[kind])
    targets = torch.randint(entities, (rows,))
    table, near = torch.randn(entities, WIDTH) / 10, torch.randn(rows, WIDTH) / 10
    if kind != "random":
        for clusters, size in (20, 0.2), (400, 0.2), (8000, 0.15):
            table += (
                size * torch.randn(clusters, WIDTH)[torch.arange(entities) * clusters // entities]
            )
        table = table[torch.randperm(entities)]
        near = table[targets] + 1.5 * near
    root = (-k).sqrt() * near.norm(dim=1, keepdim=True)
    made = near * root.tanh() / root, table, k, torch.randn(entities), targets
    return Batch(*(x.to(plan.device) for x in made))


def plain_scores(queries, table, k, bias):
    """The hyperbolic law of cosines, with one matmul."""
    root, length = (-k).sqrt(), table.norm(dim=1)
    factor = 2 / (1 + k * queries.square().sum(1, keepdim=True))
    angle, along = 2 * root * length, (root * factor * queries) @ (table / length[:, None]).T
    cosh = (factor - 1) * angle.cosh() - angle.sinh() * along
    return bias + cosh.clamp_min(1 + 1e-7).acosh().square() / k


def flat_scores(queries, table, k, bias):
    return F.linear(queries, table, bias)


def plain_loss(scores_of, queries, table, k, bias, targets, candidates=None):
    if candidates is None:
        return F.cross_entropy(scores_of(queries, table, k, bias), targets)
    rows = torch.cat([targets, candidates])
    vectors, biases = (F.embedding(rows, x) for x in (table, bias[:, None]))
    sizes = len(targets), len(candidates)
    (own, others), (own_bias, other_bias) = vectors.split(sizes), biases.split(sizes)
    matched = torch.vmap(scores_of)(queries[:, None], own[:, None], k[:, None], own_bias)[:, 0]
    scores = scores_of(queries, others, k, other_bias[:, 0])
    scores = scores.masked_fill(targets[:, None] == candidates, -torch.inf)
    return -torch.cat([matched, scores], 1).log_softmax(1)[:, 0].mean()


def our_loss(queries, table, k, bias, targets, candidates=None):
    return ops.entity_loss(queries, table, k, targets, bias, candidates=candidates)


def both_passes(loss, batch, **more):
    leaves = [x.detach().requires_grad_() for x in batch[:-1]]

    def call():
        out = loss(*leaves, batch.targets, **more)
        return out, *torch.autograd.grad(out, leaves, materialize_grads=True)

    return call


def checker(op, batch):
    """On the timed queries that are first, and the first entities along with their targets."""

    def check():
        rows, entities = batch.targets[:40], torch.arange(len(batch.table))[:300]
        chosen = torch.cat([rows, entities.to(rows.device)])
        case = parity.build(op, rows=len(rows), columns=len(chosen), width=WIDTH).on(rows.device)
        given = {"queries": batch.queries[:40], "k": batch.k[:40].double()}
        given |= {"table": batch.table[chosen], "bias": batch.bias[chosen]}
        case = case.replace(**given)
        errors = parity.errors(parity.evaluate(case), parity.expect(case))
        assert errors.pop("value") <= parity.VALUE_TOLERANCE
        assert max(errors.values()) <= parity.GRADIENT_TOLERANCE

    return check


def about(batch, kind):
    return f"{kind}, Q = {len(batch.queries):,}, N = {len(batch.table):,}, d = {WIDTH}"


def compare_losses(compare, plan, kind, op, targets, **more):
    batch = batch_of(plan, kind)
    plain = partial(plain_loss, plain_scores)
    backend = "eager" if plan.tiny else "inductor"
    compiled = partial(torch.compile, plain, fullgraph=True, dynamic=False, backend=backend)
    columns = len(more.get("candidates", batch.table))
    flat = partial(both_passes, partial(plain_loss, flat_scores), batch, **more)
    contenders = [
        *on_backends(plan.backends(op), partial(both_passes, our_loss, batch, **more)),
        Contender("eager", "eager", partial(both_passes, plain, batch, **more)),
        Contender("compiled", "compiled", lambda: both_passes(compiled(), batch, **more)),
        Contender(FLAT, "torch", flat, same=False),
        # Backward forms the scores again, so there are four matrix products.
        arithmetic(8 * batch.queries.numel() * columns, plan.device),
    ]
    text = f"`entity_loss` over {columns:,} entities, forward and backward, {about(batch, kind)}"
    compare(Comparison(text, checker(op, batch), contenders, batch, targets, ["arithmetic"]))


@pytest.mark.parametrize("kind", RELATIONS)
def test_loss_over_all_entities(compare, plan, kind):
    targets = [faster(15, "eager"), faster(1, FLAT), memory_under(0.05)]
    compare_losses(compare, plan, kind, "entity_loss", targets)


@each_kind
def test_loss_over_sampled_entities(compare, plan, kind):
    torch.manual_seed(1)
    entities, count = (30, 7) if plan.tiny else (40_943, CANDIDATES)
    candidates = torch.randint(entities, (count,), device=plan.device)
    targets = [faster(1, FLAT)]
    compare_losses(compare, plan, kind, "sampled_entity_loss", targets, candidates=candidates)


def ranks_from(scores, targets):
    return 1 + (scores > scores.gather(1, targets[:, None])).sum(1, dtype=torch.float32)


@each_kind
@pytest.mark.parametrize("op", ["entity_scores", "entity_ranks", "top_entities"])
def test_evaluation(compare, plan, op, kind):
    queries, table, k, bias, targets = batch = batch_of(plan, kind)
    ours, from_scores = {
        "entity_scores": (partial(ops.entity_scores, *batch[:-1]), lambda scores: scores),
        "entity_ranks": (
            partial(ops.entity_ranks, queries, table, k, targets, bias),
            partial(ranks_from, targets=targets),
        ),
        "top_entities": (
            lambda: ops.top_entities(queries, table, k, TOP, bias).scores,
            lambda scores: scores.topk(TOP).values,
        ),
    }[op]

    def plain(scores_of):
        return lambda: from_scores(scores_of(*batch[:-1]))

    contenders = [
        *on_backends(plan.backends(op), lambda: ours),
        Contender("eager", "eager", partial(plain, plain_scores)),
        Contender(FLAT, "torch", partial(plain, flat_scores), same=False),
    ]
    compare(Comparison(f"`{op}`, {about(batch, kind)}", checker(op, batch), contenders, batch))
