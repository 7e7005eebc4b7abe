"""RotH, AttH and MuRP, against their formulas in plain float64 and against PyG's `KGEModel`."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.nn import KGEModel

from fmgnn_fast.nn import AttH, MuRP, RotH

NODES, RELATIONS, WIDTH, QUERIES = 23, 4, 6, 11
GEOMETRIES = {
    "learned": {"learn_curvature": True},
    "fixed": {"curvature": -0.7, "learn_curvature": False},
    "flat": {"curvature": 0},
}
each_model = pytest.mark.parametrize("kind", [RotH, AttH, MuRP], ids=lambda kind: kind.__name__)
each_geometry = pytest.mark.parametrize("geometry", GEOMETRIES)


def model_of(kind, geometry="learned", nodes=NODES, **options):
    """In float64, with every parameter far from its start."""
    model = kind(nodes, RELATIONS, WIDTH, **GEOMETRIES[geometry], **options).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def triples(count=QUERIES, nodes=NODES):
    return tuple(torch.randint(size, (count,)) for size in (nodes, RELATIONS, nodes))


def dot(x, y):
    return (x * y).sum(-1, keepdim=True)


def exp0(v, c):
    length = (c * dot(v, v)).sqrt()
    return length.tanh() / length * v


def mobius_add(x, y, c):
    numerator = (1 + 2 * c * dot(x, y) + c * dot(y, y)) * x + (1 - c * dot(x, x)) * y
    return numerator / (1 + 2 * c * dot(x, y) + c**2 * dot(x, x) * dot(y, y))


def squared_distance(x, y, c):
    gap = 2 * c * dot(x - y, x - y) / ((1 - c * dot(x, x)) * (1 - c * dot(y, y)))
    return (1 + gap).acosh().square() / c


def turned(x, pairs, reflect=False):
    """A coordinate pair is a complex number, and a reflection turns its conjugate."""
    z, turn = (torch.complex(v[..., ::2], v[..., 1::2]) for v in (x, pairs))
    return torch.view_as_real((z.conj() if reflect else z) * turn / turn.abs()).flatten(-2)


def plain_scores(model, heads, relations, tails):
    """The papers' formulas, on no code of the package. The indices broadcast."""
    weights = {name: module.weight for name, module in model.named_children()}
    r = {name[4:]: x[relations] for name, x in weights.items() if name.startswith("rel_")}
    h, t = weights["node_emb"][heads], weights["node_emb"][tails]
    c = F.softplus(r["curvature"]) if "curvature" in r else -model.curvature
    if model.curvature == 0:
        point, add, apart = lambda v: v, torch.add, lambda x, y: 4 * dot(x - y, x - y)
    else:
        point, add, apart = (lambda *x, f=f: f(*x, c) for f in (exp0, mobius_add, squared_distance))
    tail, translation = point(t), point(r["emb"])
    if isinstance(model, RotH):
        query = add(turned(add(point(h), point(r["shift"])), r["rotation"]), translation)
    elif isinstance(model, AttH):
        u = torch.stack([turned(h, r["rotation"]), turned(h, r["reflection"], reflect=True)])
        alpha = (dot(r["attention"], u) / math.sqrt(WIDTH)).softmax(0)
        query = add(point((alpha * u).sum(0)), translation)
    else:
        query, tail = point(r["scale"] * h), add(tail, translation)
    return (weights["head_bias"][heads] + weights["tail_bias"][tails] - apart(query, tail))[..., 0]


def plain_tails(model, heads, relations):
    return plain_scores(model, heads[:, None], relations[:, None], torch.arange(model.num_nodes))


def assert_same_with_gradients(model, found, expected, **tolerances):
    grad, leaves = torch.randn_like(expected), list(model.parameters())
    found, expected = (
        [out, *torch.autograd.grad(out, leaves, grad, materialize_grads=True)]
        for out in (found, expected)
    )
    assert_close([x.to_dense() for x in found], expected, **tolerances)


@each_model
@each_geometry
@pytest.mark.pairwise
def test_scores_are_the_formula(kind, geometry):
    model, (h, r, t) = model_of(kind, geometry), triples()
    everyone, some = torch.arange(NODES), torch.tensor([5, 2, 5, 22])
    for found, indices in [
        (model(h, r, t), (h, r, t)),
        (model(h[0], r[0], t[0]), (h[0], r[0], t[0])),
        (model(h[:, None].int(), r[0].int(), some), (h[:, None], r[0], some)),
        (model.score_tails(h, r), (h[:, None], r[:, None], everyone)),
        (model.score_tails(h, r, candidates=some), (h[:, None], r[:, None], some)),
        (model.score_heads(r, t), (everyone, r[:, None], t[:, None])),
        (model.score_heads(r, t, candidates=some), (some, r[:, None], t[:, None])),
    ]:
        full = torch.broadcast_tensors(*indices)
        assert_same_with_gradients(model, found, plain_scores(model, *full))


@each_model
@pytest.mark.parametrize("length", [1.0, 4.0, 9.0])
@pytest.mark.pairwise
def test_every_method_agrees_on_entities_near_the_rim(kind, length):
    model, (h, r, _) = model_of(kind).float(), triples()
    model.node_emb.weight.data[::2] = length * F.normalize(model.node_emb.weight[::2])
    everyone, loose = torch.arange(NODES), {"rtol": 2e-3, "atol": 1e-3}
    assert_close(model.score_tails(h, r), model(h[:, None], r[:, None], everyone), **loose)
    assert_close(model.score_heads(r, h), model(everyone, r[:, None], h[:, None]), **loose)


@each_model
def test_float32_does_not_shorten_long_vectors(kind):
    model, (h, r, _) = model_of(kind, "fixed"), triples()
    model.node_emb.weight.data[::2] = 5 * F.normalize(model.node_emb.weight[::2])
    expected = plain_tails(model, h, r)
    assert_close(model.float().score_tails(h, r).double(), expected, rtol=1e-3, atol=1e-3)


@each_model
@each_geometry
@pytest.mark.pairwise
def test_the_softmax_loss_is_the_cross_entropy(kind, geometry):
    model, (h, r, t) = model_of(kind, geometry), triples()
    for reduction in "mean", "sum", "none":
        expected = F.cross_entropy(plain_tails(model, h, r), t, reduction=reduction)
        assert_same_with_gradients(
            model, model.softmax_loss(h, r, t, reduction=reduction), expected
        )


@each_model
@each_geometry
@pytest.mark.parametrize("sparse", [False, True])
def test_the_sampled_loss_counts_a_target_once(kind, geometry, sparse):
    model, (h, r, t) = model_of(kind, geometry, sparse=sparse), triples()
    candidates = torch.cat([t[:2], t[:1], torch.tensor([7, 0, 7])])
    scores = plain_tails(model, h, r)
    others = scores[:, candidates].masked_fill(candidates == t[:, None], -math.inf)
    logits = torch.cat([scores.gather(1, t[:, None]), others], 1)
    found = model.softmax_loss(h, r, t, candidates=candidates)
    assert_same_with_gradients(model, found, F.cross_entropy(logits, 0 * t))


@each_model
def test_the_loss_is_logistic_on_the_negatives_of_random_sample(kind):
    model, (h, r, t) = model_of(kind, num_negatives=3), triples()
    model.random_sample = lambda heads, relations, tails: (heads, relations, (tails + 1) % NODES)
    true, false = plain_scores(model, h, r, t), plain_scores(model, h, r, (t + 1) % NODES)
    expected = (F.softplus(-true) + 3 * F.softplus(false)).mean() / 4
    assert_same_with_gradients(model, model.loss(h, r, t), expected)


@each_model
@each_geometry
@pytest.mark.pairwise
def test_filtered_ranks_and_top_tails(kind, geometry):
    model, (h, r, t) = model_of(kind, geometry), triples()
    for table in model.node_emb, model.tail_bias:
        table.weight.data[1] = table.weight[0]
    t[0] = 0  # it ties with entity 1
    is_known = torch.rand(QUERIES, NODES) < 0.3
    is_known[0, :2], is_known[1, t[1]] = False, True
    exclude = is_known.nonzero()[torch.randperm(int(is_known.sum()))].T
    scores = plain_tails(model, h, r).detach()
    scores[:, 1] = scores[:, 0]
    own, rest = scores.gather(1, t[:, None]), scores.masked_fill(is_known, -math.inf)
    others = rest.scatter(1, t[:, None], -math.inf)
    expected = 1 + (others > own).sum(1) + (others == own).sum(1) / 2
    assert model.rank_tails(h, r, t, exclude=exclude).tolist() == expected.tolist()
    best = rest.sort(dim=1, descending=True, stable=True)
    assert_close(tuple(model.top_tails(h, r, 5, exclude=exclude)), tuple(x[:, :5] for x in best))


@each_model
@each_geometry
def test_the_metrics_are_those_of_pygs_own_loop(kind, geometry, capsys):
    model, batch = model_of(kind, geometry), triples()
    expected = KGEModel.test(model, *batch, batch_size=NODES, k=7, log=False)
    assert model.test(*batch, batch_size=4, k=7, log=False) == pytest.approx(expected)
    assert not capsys.readouterr().err
    model.test(*batch, batch_size=4)
    assert "3/3" in capsys.readouterr().err


@each_model
@each_geometry
def test_it_learns_in_the_loop_of_pygs_example(kind, geometry):
    """The relations lead to a node's parent and to its grandparent."""
    nodes = torch.arange(4, 100)
    batch = (
        nodes.repeat(2),
        torch.arange(2).repeat_interleave(96),
        torch.cat([nodes // 2, nodes // 4]),
    )
    model = kind(num_nodes=100, num_relations=2, hidden_channels=50, **GEOMETRIES[geometry])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(40):
        for some in model.loader(*batch, batch_size=64, shuffle=True):
            optimizer.zero_grad()
            model.loss(*some).backward()
            optimizer.step()
    assert model.test(*batch, batch_size=20_000, log=False)[1] > 0.7


@each_model
def test_sparse_makes_every_gradient_sparse(kind):
    model, batch = model_of(kind, sparse=True), triples()
    optimizer, start = torch.optim.SparseAdam(model.parameters()), copy.deepcopy(model)
    (model.loss(*batch) + model.softmax_loss(*batch, candidates=batch[0])).backward()
    optimizer.step()
    for now, before in zip(model.parameters(), start.parameters(), strict=True):
        assert now.grad.is_sparse
        assert not torch.equal(now, before)


@each_model
def test_what_is_kept_is_far_smaller_than_all_scores(kind):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            tensors = out if isinstance(out, tuple | list) else [out]
            self.size = max([self.size, *(x.numel() for x in tensors if torch.is_tensor(x))])
            return out

    model, (h, r, t), saved = model_of(kind, nodes=1000).float(), triples(200), {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.setdefault((x.data_ptr(), x.shape), x), lambda x: x
    ):
        model.softmax_loss(h, r, t)
    assert sum(len(x) == 1000 and x.numel() > 1000 for x in saved.values() if x.dim()) <= 1
    with Largest() as largest:
        model.softmax_loss(h, r, t).backward()
        model.rank_tails(h, r, t)
        model.top_tails(h, r, 3)
    assert largest.size == 1000 * WIDTH


@each_model
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_model_computes_in_float32(kind, half):
    model, (h, r, t) = model_of(kind).to(half), triples()
    wide = copy.deepcopy(model).float()
    for call in (
        lambda model: model(h, r, t),
        lambda model: model.score_tails(h, r),
        lambda model: model.score_heads(r, t),
    ):
        assert_close(call(model), call(wide).to(half))
        call(model).sum().backward()
    for candidates in None, h:
        losses = [one.softmax_loss(h, r, t, candidates=candidates) for one in (model, wide)]
        assert_close(*losses)
        losses[0].backward()
    assert all(x.grad.isfinite().all() for x in model.parameters())
    assert_close(model.top_tails(h, r, 2)[1], wide.top_tails(h, r, 2)[1])
    assert torch.equal(model.rank_tails(h, r, t), wide.rank_tails(h, r, t))


@pytest.mark.slow
@each_model
def test_the_losses_and_ranks_compile(kind):
    model, batch = model_of(kind), triples()
    for call in (
        model.loss,
        model.softmax_loss,
        lambda h, r, t: model.softmax_loss(h, r, t, candidates=h),
        model.rank_tails,
    ):
        torch.compiler.reset()
        is_whole = kind is not MuRP or call == model.loss
        compiled, results = torch.compile(call, fullgraph=is_whole, backend="aot_eager"), []
        for one in compiled, call:
            torch.manual_seed(0)
            results.append(one(*batch))
        assert_close(*results)
        if results[0].requires_grad:
            assert_same_with_gradients(model, *results)


@each_model
def test_a_batch_may_be_empty(kind):
    model, (h, r, t) = model_of(kind), triples(0)
    assert model(h, r, t).shape == model.rank_tails(h, r, t).shape == (0,)
    assert model.score_tails(h, r).shape == model.score_heads(r, t).shape == (0, NODES)
    assert model.top_tails(h, r, 2)[1].shape == (0, 2)
    assert model.softmax_loss(h, r, t, reduction="sum") == 0


@each_model
@each_geometry
def test_the_start(kind, geometry):
    model = model_of(kind, geometry, nodes=1000, init_std=0.02)
    model.reset_parameters()
    assert model.curvatures().tolist() == pytest.approx([model.curvature] * RELATIONS)
    assert model.node_emb.weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert not model.head_bias.weight.any()
    assert not model.tail_bias.weight.any()
    assert repr(model) == f"{kind.__name__}(1000, num_relations=4, hidden_channels=6)"


def test_a_state_dict_of_another_geometry_is_refused():
    state = model_of(RotH, "fixed").state_dict()
    with (
        pytest.warns(UserWarning, match="other fixed"),
        pytest.raises(RuntimeError, match=r"-0\.7"),
    ):
        model_of(RotH, "flat").load_state_dict(state)
    with pytest.raises(RuntimeError, match="rel_curvature"):
        model_of(RotH).load_state_dict(state)


ONE, PAST = torch.tensor([1]), torch.tensor([NODES])


@each_model
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: m(PAST, ONE, ONE), IndexError, r"head_index .* \[0, 23\), got 23"),
        (lambda m: m(ONE, 4 * ONE, ONE), IndexError, r"rel_type .* \[0, 4\), got 4"),
        (lambda m: m.loss(ONE, ONE, -ONE), IndexError, "tail_index .* got -1"),
        (lambda m: m.rank_tails(ONE, ONE, PAST), IndexError, "tail_index .* got 23"),
        (lambda m: m.score_tails(ONE, ONE, candidates=PAST), IndexError, "candidates .* got 23"),
        (lambda m: m.softmax_loss(ONE, ONE, ONE, candidates=-ONE), IndexError, "candidates"),
        (lambda m: m.top_tails(ONE, ONE, 1, exclude=ONE.expand(2, 1)), IndexError, "exclude"),
        (lambda m: m.top_tails(ONE, ONE, 24), ValueError, "count must be"),
        (lambda m: m(ONE.float(), ONE, ONE), TypeError, "head_index must have dtype int64"),
        (lambda m: m.score_heads([1], ONE), TypeError, "rel_type must be a tensor"),
        (lambda m: m(ONE, ONE, ONE.to("meta")), ValueError, "tail_index must be on the device"),
        (lambda m: m(ONE.repeat(2), ONE, ONE.repeat(3)), ValueError, r"\[2\], \[1\], \[3\]"),
        (lambda m: m.loss(ONE, ONE.repeat(2), ONE), ValueError, r"rel_type .* shape \[1\]"),
        (lambda m: m.score_tails(ONE[None], ONE), ValueError, "head_index must have shape"),
        (lambda m: m.softmax_loss(ONE, ONE, ONE, reduction="max"), ValueError, "reduction"),
        (lambda m: m.test(*triples(0), batch_size=1), ValueError, "at least one triple"),
        (lambda m: m.test(*triples(), batch_size=0), ValueError, "batch_size"),
        (lambda m: type(m)(0, 1, 2), ValueError, "num_nodes must be at least 1"),
        (lambda m: type(m)(1, 1, 10**6), ValueError, "hidden_channels must be at most"),
        (lambda m: type(m)(1, 1, 2, curvature=1), ValueError, "curvature must be at most 0"),
        (lambda m: type(m)(1, 1, 2, init_std=0), ValueError, "init_std"),
        (lambda m: AttH(1, 1, 3), ValueError, "hidden_channels must be even"),
    ],
)
def test_bad_input_is_named(kind, call, error, words):
    with pytest.raises(error, match=words):
        call(model_of(kind))
