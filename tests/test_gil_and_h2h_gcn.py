"""GIL and H2H-GCN against the formulas of docs/rivals.md, written densely and in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.utils import to_dense_adj
from training_helpers import communities, learner_for, small_fit

NODES = 60


def perturbed(task, name):
    """A network with no parameter at 0, its output, the features and the normalised adjacency."""
    learner = learner_for(communities(nodes=NODES), task, model=name, hidden=16)
    network, (x, graph) = learner.network.double().eval(), learner._all_edges
    random = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=random)
    weights = graph.edge_weight().double()
    adjacency = to_dense_adj(graph.edge_index(), edge_attr=weights)[0].T
    return network, network(x.double(), graph), x.double(), adjacency


def all_pairs():
    return torch.ones(NODES, NODES).triu(1).nonzero().T


def softmax_over(linked, logits):
    return logits.masked_fill(~linked[:, :, None], -torch.inf).softmax(1)


def attended(conv, t, linked, factors=1):
    heads = t.unflatten(1, conv.att_src.shape[1:])
    logits = (heads * conv.att_dst).sum(2)[:, None] + (heads * conv.att_src).sum(2)
    shares = softmax_over(linked, F.leaky_relu(factors * logits, 0.2))
    return torch.einsum("ijh,jhd->ihd", shares, heads).flatten(1) + conv.offset


@pytest.mark.parametrize("task", ["node", "link"])
def test_gil_follows_its_formulas(task):
    geoopt = pytest.importorskip("geoopt", reason="geoopt is an extra")
    network, out, x, adjacency = perturbed(task, "gil")
    gil, linked = network.gnn, adjacency > 0
    ball = geoopt.PoincareBall(torch.tensor(1.0).double())
    h, e = ball.expmap0(x), x
    for depth, conv in enumerate(gil.convs):
        z = ball.mobius_matvec(conv.ball.lin.weight, h)
        z = ball.mobius_add(z, ball.expmap0(conv.ball.shift))
        factors = softmax_over(linked, ball.dist(z[:, None], z)[:, :, None])
        h = ball.expmap0(F.elu(attended(conv.ball, ball.logmap0(z), linked, factors)))
        e = attended(conv, e @ conv.lin.weight.T + conv.shift, linked)
        for fusion in gil.fusions[depth : depth + 1]:
            e = F.elu(e)
            pull = fusion.to_ball * ball.dist(h, ball.expmap0(e), keepdim=True)
            h = ball.mobius_add(h, ball.mobius_scalar_mul(pull, ball.expmap0(e)))
            t = ball.logmap0(h)
            e = e + fusion.to_flat * (t - e).square().sum(1, keepdim=True) * t
    halves = list(zip(gil.decoder.gates, (ball.logmap0(h), e), strict=True))
    if task == "node":
        planes = gil.decoder.planes
        distances = ball.dist2plane(
            h[:, None], ball.expmap0(planes.anchors), planes.normals, signed=True
        )
        w_h, w_e = (gate(half).sigmoid() for gate, half in halves)
        found, l_h, l_e = out, planes.log_scales.exp() * distances, e
    else:
        u, v = pairs = all_pairs()
        w_h, w_e = (gate(half[u] + half[v])[:, 0].sigmoid() for gate, half in halves)
        l_h, l_e = ((2 - (half[u] - half[v]).norm(dim=1)).sigmoid() for _, half in halves)
        found = network.logits(out, pairs).sigmoid()
    torch.testing.assert_close(found, (w_h * l_h + w_e * l_e) / (w_h + w_e), atol=1e-5, rtol=0)


def test_gils_score_of_a_pair_depends_on_no_other_pair_nor_on_its_direction():
    (network, out, *_), pairs = perturbed("link", "gil"), all_pairs()
    together = network.logits(out, pairs)
    torch.testing.assert_close(network.logits(out, pairs[:, :7].flip(0)), together[:7])


@pytest.mark.parametrize("name", ["gil", "h2h-gcn"])
def test_new_links_are_those_that_score_highest(name):
    data = communities(nodes=NODES)
    model = small_fit(data, "link", model=name)
    others = torch.tensor([n for n in range(1, NODES) if [0, n] not in data.edge_index.T.tolist()])
    best = model.score(data, torch.stack([0 * others, others])).topk(3)
    pairs, scores = model.new_links(data, 3, nodes=torch.tensor([0]))
    assert torch.equal(pairs[1], others[best.indices])
    assert scores.numpy() == pytest.approx(best.values.numpy())


def lifted(space):
    return torch.cat([(1 + space.square().sum(1, keepdim=True)).sqrt(), space], 1)


def near_origin(v):
    return lifted(v.norm(dim=1, keepdim=True).clamp_max(1).sinh() * F.normalize(v))


def lorentz_factor(klein):
    return (1 - klein.square().sum(1, keepdim=True).clamp_max(0.9)).rsqrt()


def hyperboloid_distances(x, y):
    return (x[:, :1] * y[:, 0] - x[:, 1:] @ y[:, 1:].T).acosh()


@pytest.mark.parametrize("task", ["node", "link"])
def test_h2h_gcn_follows_its_formulas_on_the_hyperboloid(task):
    network, out, x, adjacency = perturbed(task, "h2h-gcn")
    model, rotation = network.gnn, network.gnn.conv.rotation
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(16).double(), atol=1e-5, rtol=0)
    h = near_origin(F.selu(x @ model.input.lin.weight.T + model.input.offset))
    for _ in range(2):
        klein = h[:, 1:] @ rotation.T / h[:, :1]
        weights = adjacency * lorentz_factor(klein).T
        midpoint = weights @ klein / weights.sum(1, keepdim=True)
        h = F.pad(midpoint, (1, 0), value=1) * lorentz_factor(midpoint)
        p = F.selu(h[:, 1:] / (h[:, :1] + 1))
        h = lifted(2 * p / (1 - p.square().sum(1, keepdim=True)))
    if task == "node":
        expected = model.head.lin(hyperboloid_distances(h, near_origin(model.head.centroids)))
    else:
        out = network.logits(out, all_pairs())
        expected = 2 - hyperboloid_distances(h, h)[tuple(all_pairs())].square()
    torch.testing.assert_close(out, expected, atol=1e-5, rtol=0)
