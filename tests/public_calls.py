"""A call of each public op, layer and manifold method, as a module and its inputs.

The names come from the packages themselves, so a new one fails every test until it has an entry.
An entry has two sizes, n and m, and either may be the length of a sum.
"""

import functools
import importlib.util
import inspect

import torch
import torch.nn.functional as F

from fmgnn_fast import Graph, lorentz, nn, ops

WIDTH = 5


class Inputs:
    """Makes tensors whose rows repeat, so that the roundings of a long sum do not average out."""

    def __init__(self, n, m):
        self.n, self.m = n, m

    def rows(self, count, *shape):
        some = 0.05 + 0.25 * torch.rand(min(count, 16), *shape)
        return some[torch.arange(count) % len(some)]

    def x(self, *shape):
        return self.rows(self.n, *shape, WIDTH)

    def y(self, *shape):
        return -self.rows(self.m, *shape, WIDTH)

    def image(self):
        """One column of n pixels."""
        return self.x().T[None, :, :, None]

    def matrix(self):
        return self.rows(self.m * self.n).view(self.m, self.n)

    def pairs(self):
        """Rows of x and of y. The shorter side's are hubs."""
        steps = torch.arange(self.n + self.m)
        return torch.stack([steps % self.n, (steps + 1) % self.m])

    def edges(self):
        """Among the rows of x. The first few are hubs."""
        steps = torch.arange(self.n + self.m)
        one_way = torch.stack([steps % self.n, (steps + 1) % 2])
        return torch.cat([one_way, one_way.flip(0)], 1)

    def graph(self):
        return self.x(), self.edges()


class Function(torch.nn.Module):
    """`function(*inputs, k)`."""

    def __init__(self, function, k, learn_curvature):
        super().__init__()
        self.function = function
        self.k = torch.nn.Parameter(torch.tensor(k)) if learn_curvature else k

    def forward(self, *inputs):
        return self.function(*inputs, self.k)


def _graph(x, edges):
    return Graph.from_edge_index(edges, x.shape[0])


def _means(name, mean):
    return {
        name: (lambda x, k: mean(x, None, k), lambda i: [i.x()]),
        f"{name} of weights": (mean, lambda i: [i.x(), i.matrix()]),
        f"{name} on a graph": (lambda x, edges, k: mean(x, _graph(x, edges), k), Inputs.graph),
    }


def _one(i):
    return [i.x()]


def _two(i):
    return [i.x(), -i.x()]


def _image(i):
    return [i.image()]


def _of_even_width(count):
    return lambda i: [(-1) ** n * i.rows(i.n, WIDTH + 1) for n in range(count)]


def _all_pairs(i):
    return [i.x(), i.y()]


def _of_three_factors(i):
    return [i.x(3), i.y(3)]


def _matched(i):
    """The work is the square of the count."""
    return [sign * i.rows(min(i.n, 1000), WIDTH) for sign in (1, -1)]


def _samples(i):
    anchors, others = i.edges()
    return [i.x(3), anchors, others, torch.stack([others, anchors], 1) // 2]


def _scored(i):
    """Queries, a table, its biases and the targets. Each query has a share of k of its own."""
    return [i.x(), i.y(), i.rows(i.n, 1), i.rows(i.m), i.pairs()[1, : i.n]]


def _on_entities(function):
    return (
        lambda queries, table, shares, bias, targets, k: function(
            queries, table, shares * k, bias, targets
        ),
        _scored,
    )


def _attention(query, key, value, k):
    return lorentz.attention(query[None, None], key[None, None], value[None, None], k)[0, 0]


def _attention_with_options(query, key, mask, scale, k):
    return lorentz.attention(query, key, key, k, scale=scale, attn_mask=mask, enable_gqa=True)


def _attention_by_distance(query, key, scales, is_real, k):
    by_head = -abs(k) * torch.arange(1, 3, device=key.device)[:, None, None]
    options = {"scale": scales, "attn_mask": is_real, "is_causal": True}
    return lorentz.attention(query, key, key, by_head, score="distance", **options)


# The function, which takes k last, and its other inputs. A name's first word is the public one.
_ON_ONE_MANIFOLD = {
    **{f"ops.{n}": (getattr(ops, n), _one) for n in ("expmap0", "logmap0", "project")},
    **{f"ops.{n}": (getattr(ops, n), _two) for n in ("mobius_add", "dist")},
    "ops.dist with a curvature for each head": (
        lambda x, y, of_heads, k: k * ops.dist(x, y, of_heads),
        lambda i: [i.x(3), -i.x(3), torch.tensor([[1.0], [-0.5], [0.25]])],
    ),
    "ops.givens": (lambda x, pairs, k: k * ops.givens(x, pairs), _of_even_width(2)),
    "ops.rotate_and_translate": (ops.rotate_and_translate, _of_even_width(4)),
    "ops.attend_and_translate with a curvature for each row": (
        lambda v, a, b, c, after, k: ops.attend_and_translate(v, a, b, c, after, k * c[:, :1]),
        _of_even_width(5),
    ),
    "ops.cdist": (ops.cdist, _all_pairs),
    "ops.knn": (lambda x, y, k: ops.knn(x, y, 2, k).distances, _all_pairs),
    "ops.knn with options": (
        lambda x, y, exclude, bias, k: ops.knn(x, y, 1, k, exclude=exclude, bias=bias).distances,
        lambda i: [i.x(), i.y(), i.pairs()[:, : i.n + 1], i.rows(i.m)],
    ),
    "ops.entity_sqdist": (ops.entity_sqdist, _two),
    "ops.entity_scores": _on_entities(lambda q, v, k, b, t: ops.entity_scores(q, v, k, b)),
    "ops.entity_loss": _on_entities(lambda q, v, k, b, t: ops.entity_loss(q, v, k, t, b)),
    "ops.entity_loss with candidates": _on_entities(
        lambda q, v, k, b, t: ops.entity_loss(q, v, k, t, b, candidates=t[:50])
    ),
    "ops.entity_ranks": _on_entities(lambda q, v, k, b, t: ops.entity_ranks(q, v, k, t, b)),
    "ops.top_entities": _on_entities(lambda q, v, k, b, t: ops.top_entities(q, v, k, 2, b).scores),
    "ops.pair_sqdist": (ops.pair_sqdist, Inputs.graph),
    "ops.dist2plane": (ops.dist2plane, lambda i: [i.x(), i.y(), i.y()]),
    **_means("ops.midpoint", ops.midpoint),
    "ops.frechet_mean": (lambda x, k: ops.frechet_mean(x, None, k), _one),
    "ops.frechet_mean with weights": (ops.frechet_mean, lambda i: [i.x(), i.rows(i.n)]),
    "ops.frechet_mean of many sets": (ops.frechet_mean, lambda i: [i.x(3), i.rows(3)]),
    "ops.aggregate on a graph": (
        lambda x, edges, weights, k: k * ops.aggregate(x, _graph(x, edges), weights),
        lambda i: [*i.graph(), i.rows(2 * (i.n + i.m))],
    ),
    **{
        f"lorentz.{n}": (getattr(lorentz, n), _one)
        for n in ("expmap0", "logmap0", "to_ball", "from_ball", "with_time", "half_aperture")
    },
    **{
        f"lorentz.{n}": (getattr(lorentz, n), _two)
        for n in ("translate", "dist", "residual", "exterior_angle")
    },
    "lorentz.cdist": (lorentz.cdist, _all_pairs),
    "lorentz.knn": (lambda x, y, k: lorentz.knn(x, y, 2, k).distances, _all_pairs),
    **_means("lorentz.centroid", lorentz.centroid),
    "lorentz.attention": (_attention, lambda i: [i.x(), i.y(), i.y()]),
    "lorentz.attention with options": (
        _attention_with_options,
        lambda i: [
            i.x(2).transpose(0, 1)[None],
            i.y()[None, None],
            i.matrix().T,
            torch.tensor(0.7),
        ],
    ),
    "lorentz.attention by distance": (
        _attention_by_distance,
        lambda i: [
            i.x(2).transpose(0, 1),
            i.y(2).transpose(0, 1),
            i.rows(2, 1, 1),
            torch.arange(i.m) != 1,
        ],
    ),
    "lorentz.contrastive_loss": (lorentz.contrastive_loss, _matched),
}
_ON_THREE_MANIFOLDS = {
    "ops.fuse": (ops.fuse, lambda i: [i.x(3), i.rows(3, 3)]),
    "ops.fuse_tangent": (
        lambda v, lam, bias, k: ops.fuse_tangent(v, lam, k, bias),
        lambda i: [i.x(3), i.rows(3, 3), i.rows(WIDTH)],
    ),
    "ops.coreset_readout": (ops.coreset_readout, lambda i: [i.x(3), -i.rows(6, WIDTH)]),
    "ops.coreset_pool": (
        lambda v, coreset, batch, k: ops.coreset_pool(v, coreset, k, batch, 3, attention="mean"),
        lambda i: [i.x(3), -i.rows(6, WIDTH), torch.arange(i.n) % 3],
    ),
    "ops.sampled_loss": (ops.sampled_loss, _samples),
    "ops.distortion": (ops.distortion, lambda i: [*_of_three_factors(i), i.matrix().T]),
    "ops.product_cdist": (ops.product_cdist, _of_three_factors),
    "ops.ranks": (
        lambda x, y, pairs, k: ops.ranks(x, y, pairs[:, :4], k, exclude=pairs),
        lambda i: [*_of_three_factors(i), i.pairs()],
    ),
}


def _layer(kind, *sizes, **settings):
    return functools.partial(kind, *sizes, **settings)


class OnTriples(torch.nn.Module):
    """Adds `x [n, 1]` to a method's answers for triples, since the tests want a floating input."""

    def __init__(self, kind, method, learn_curvature):
        super().__init__()
        self.model, self.method = kind(12, 3, 4, learn_curvature=learn_curvature), method

    def forward(self, x, heads, tails):
        return ops.mobius_add(x, self.method(self.model, heads, tails)[:, None], 0.0)


def _triples(i):
    return [i.rows(i.n, 1), torch.arange(i.n) % 3, torch.arange(i.n) % 12]


def _scores(model, heads, tails):
    """A head's number also serves as its relation."""
    return model(heads, heads, tails)


def _softmax_losses(model, heads, tails):
    return model.softmax_loss(heads, heads, tails, reduction="none")


def _sampled_losses(model, heads, tails):
    candidates = torch.arange(1, 6, device=heads.device)
    return model.softmax_loss(heads, heads, tails, candidates=candidates, reduction="none")


# Each takes `learn_curvature`.
_LAYERS = {
    "nn.FMGNN": (_layer(nn.FMGNN, WIDTH, 4, 2, 3, coreset_size=6), Inputs.graph),
    "nn.FMGNNConv": (_layer(nn.FMGNNConv, WIDTH, 4, hops=2, self_weight=0.1), Inputs.graph),
    "nn.FMGNNConv with attention": (
        _layer(nn.FMGNNConv, WIDTH, 4, edge_attention=True),
        Inputs.graph,
    ),
    "nn.HGCNConv with edge weights": (
        _layer(nn.HGCNConv, WIDTH, 4),
        lambda i: [*i.graph(), i.rows(2 * (i.n + i.m))],
    ),
    "nn.HGCNConv": (_layer(nn.HGCNConv, WIDTH, 4), Inputs.graph),
    "nn.HGCNConv with both options": (
        _layer(nn.HGCNConv, WIDTH, 4, attention=True, local_aggregation=True),
        Inputs.graph,
    ),
    **{
        f"nn.HyperbolicMLR {form}": (_layer(nn.HyperbolicMLR, WIDTH, 4, form=form), _one)
        for form in ("hnn", "ganea", "lorentz")
    },
    "nn.PoincareLinear": (_layer(nn.PoincareLinear, WIDTH, 4), _one),
    "nn.LorentzLinear": (_layer(nn.LorentzLinear, WIDTH, 4), _one),
    "nn.LorentzBatchNorm": (_layer(nn.LorentzBatchNorm, WIDTH), _one),
    "nn.LorentzBatchNorm in evaluation": (
        lambda **options: nn.LorentzBatchNorm(WIDTH, **options).eval(),
        _one,
    ),
    **{
        f"nn.{model}{name}": (_layer(getattr(nn, model + name), *sizes), _image)
        for model in ("Poincare", "Lorentz")
        for name, *sizes in [("Conv2d", WIDTH, 4, (2, 1)), ("BatchNorm2d", WIDTH), ("AvgPool2d",)]
    },
    "nn.PoincareMaxPool2d": (_layer(nn.PoincareMaxPool2d, (2, 1), 1), _image),
    "nn.PoincareReLU": (nn.PoincareReLU, lambda i: [i.x() - 0.15]),
    "nn.PoincareResidual": (nn.PoincareResidual, lambda i: [i.x(), -i.x()]),
    "nn.ManifoldFusion": (nn.ManifoldFusion, lambda i: [i.x(3)]),
    "nn.CoresetReadout": (_layer(nn.CoresetReadout, WIDTH, 6), lambda i: [i.x(3)]),
    "nn.RotH": (_layer(OnTriples, nn.RotH, _scores), _triples),
    "nn.RotH by softmax": (_layer(OnTriples, nn.RotH, _softmax_losses), _triples),
    "nn.AttH": (_layer(OnTriples, nn.AttH, _scores), _triples),
    "nn.AttH by sampled softmax": (_layer(OnTriples, nn.AttH, _sampled_losses), _triples),
    "nn.MuRP": (_layer(OnTriples, nn.MuRP, _scores), _triples),
    "nn.FermiDiracDecoder": (lambda learn_curvature: nn.FermiDiracDecoder(), Inputs.graph),
}


class Method(torch.nn.Module):
    """`call(manifold, *inputs)`."""

    def __init__(self, manifold, call):
        super().__init__()
        self.manifold, self.call = manifold, call

    def forward(self, *inputs):
        return self.call(self.manifold, *inputs)


def _own_methods(kind):
    return [name for name, value in vars(kind).items() if callable(value) and name[0] != "_"]


def _geoopt_example(path, inputs, learn_curvature):
    """A method's inputs follow from the names of its parameters."""
    from fmgnn_fast import geoopt

    _, kind, name = path.split(".")
    on_hyperboloid = kind == "Lorentz"
    manifold = getattr(geoopt, kind)(0.8 if on_hyperboloid else -0.8, learnable=learn_curvature)

    def call(manifold, *args):
        """Off the hyperboloid a method is arbitrary, so the inputs are space coordinates."""
        if on_hyperboloid:
            args = [
                lorentz.with_time(x, -1 / manifold.k) if role in "xy" else F.pad(x, (1, 0))
                for role, x in zip(roles, args, strict=True)
            ]
        return getattr(manifold, name)(*args)

    makers = {
        "x": inputs.x,
        "xs": inputs.x,
        "y": lambda: inputs.y() if name == "cdist" else -inputs.x(),
        "u": inputs.x,
        "v": inputs.x,
        "p": lambda: inputs.y(1),
        "a": lambda: inputs.y(1),
        "m": lambda: inputs.rows(4, WIDTH),
        "r": lambda: torch.tensor(0.7),
        "t": lambda: torch.tensor(0.7),
        "weights": lambda: inputs.rows(inputs.n),
    }
    parameters = inspect.signature(getattr(manifold, name)).parameters.values()
    roles = [one.name for one in parameters if one.kind != one.KEYWORD_ONLY]
    return Method(manifold, call), [makers[role]() for role in roles]


def _hypll_example(path, inputs, learn_curvature):
    from hypll.manifolds.poincare_ball import Curvature
    from hypll.tensors import ManifoldTensor, TangentTensor

    from fmgnn_fast.hypll import PoincareBall

    name = path.rpartition(".")[2]

    def of_points(ball, *points):
        return getattr(ball, name)(*(ManifoldTensor(x, ball, 1) for x in points))

    def of_planes(ball, x, normals, offsets):
        return getattr(ball, name)(
            ManifoldTensor(x, ball, 1), ManifoldTensor(normals, ball, 0), offsets
        )

    def of_a_step(ball, x, v, *ends):
        start, *ends = (ManifoldTensor(point, ball, 1) for point in (x, *ends))
        return getattr(ball, name)(TangentTensor(v, start, ball, 1), *ends)

    def around_a_mean(ball, *points):
        return getattr(ball, name)(*(ManifoldTensor(x, ball, 1) for x in points), 0)

    def of_windows(ball, image):
        return ball.unfold(ManifoldTensor(image, ball, 1), (1, 2))

    planes = of_planes, lambda i: [i.x(), i.rows(WIDTH, 4), i.rows(4)]
    call, given = {
        **dict.fromkeys(["project", "midpoint", "frechet_mean"], (of_points, _one)),
        "unfold": (of_windows, lambda i: [i.x(2)[None].permute(0, 3, 1, 2)]),
        **dict.fromkeys(["mobius_add", "logmap", "euc_to_tangent", "dist"], (of_points, _two)),
        **dict.fromkeys(["hyperplane_dists", "fully_connected"], planes),
        "cdist": (of_points, _all_pairs),
        "expmap": (of_a_step, _two),
        "transp": (of_a_step, lambda i: [*_two(i), i.x()]),
        "frechet_variance": (around_a_mean, lambda i: [i.x(), i.rows(1, WIDTH)]),
    }[name]

    def as_tensor(ball, *args):
        out = call(ball, *args)
        return out if isinstance(out, torch.Tensor) else out.tensor

    ball = PoincareBall(Curvature(0.3, requires_grad=learn_curvature))
    return Method(ball, as_tensor), given(inputs)


def _with_variants(package, entries):
    names = [f"{package.__name__.partition('.')[2]}.{name}" for name in package.__all__]
    variants = {name: [one for one in entries if one.split()[0] == name] for name in names}
    return [one for name in names for one in variants[name] or [name]]


def _methods():
    if importlib.util.find_spec("geoopt"):
        from fmgnn_fast.geoopt import Lorentz, Stereographic

        for kind in Stereographic, Lorentz:
            yield from (f"geoopt.{kind.__name__}.{name}" for name in _own_methods(kind))
    if importlib.util.find_spec("hypll"):
        from fmgnn_fast.hypll import PoincareBall

        yield from (f"hypll.PoincareBall.{name}" for name in _own_methods(PoincareBall))


_FUNCTIONS = _ON_ONE_MANIFOLD | _ON_THREE_MANIFOLDS
OPS = [*_with_variants(ops, _FUNCTIONS), *_with_variants(lorentz, _FUNCTIONS)]
LAYERS = _with_variants(nn, _LAYERS)
METHODS = list(_methods())


def layer(name, learn_curvature=True):
    """As it is built."""
    return _LAYERS[name][0](learn_curvature=learn_curvature)


def example(name, n=9, m=7, learn_curvature=True):
    """A module, the same in each call, and its inputs in float32. The floating ones are leaves."""
    torch.manual_seed(0)
    inputs = Inputs(n, m)
    if name in METHODS:
        make = _geoopt_example if name.startswith("geoopt") else _hypll_example
        module, given = make(name, inputs, learn_curvature)
    elif name in LAYERS:
        module = layer(name, learn_curvature)
        for path, parameter in module.named_parameters():
            if not path.endswith("k"):
                torch.nn.init.uniform_(parameter, 0.05, 0.4)
        given = _LAYERS[name][1](inputs)
    else:
        function, make_inputs = _FUNCTIONS[name]
        k = -0.8 if name in _ON_ONE_MANIFOLD else (0.0, -0.8, 0.6)
        module, given = Function(function, k, learn_curvature), make_inputs(inputs)
    return module, as_leaves(given)


def as_leaves(inputs, *to):
    """Copies of the inputs, the floating ones moved by `Tensor.to`."""
    return tuple(
        x.detach().to(*to, copy=True).requires_grad_() if x.is_floating_point() else x
        for x in inputs
    )


def leaves_of(module, inputs):
    return [x for x in (*inputs, *module.parameters()) if getattr(x, "requires_grad", False)]


def loss_of(out):
    """It weighs the entries unevenly, and all with one sign."""
    out = out.to(torch.promote_types(out.dtype, torch.float32))
    return (out + 0.5 * out.tanh()).sum()


def answers(call, inputs, leaves=None, **options):
    """The result, and the gradient in each input and parameter."""
    out = call(*inputs)
    leaves = leaves or leaves_of(call, inputs)
    return out, *torch.autograd.grad(loss_of(out), leaves, materialize_grads=True, **options)
