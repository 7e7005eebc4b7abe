"""`lorentz.attention`: its definition, its masks, and the points on which float32 would fail."""

import math
from functools import partial

import pytest
import torch
from judge import HALVES, each_dtype, heavy, tolerance
from torch.nn.functional import normalize
from torch.testing import assert_close

from fmgnn_fast import lorentz, use_backend
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.measure import track_memory
from fmgnn_fast.op_table.lorentz import SCORES

F32, F64, K = torch.float32, torch.float64, -0.75
pytestmark = [
    pytest.mark.op("lorentz_space_attention"),
    pytest.mark.filterwarnings("ignore:All-NaN slice"),  # the interpreter's, on a flagged query
]
each_score = pytest.mark.parametrize("score", SCORES)
compiled = pytest.mark.compiled(slow=True)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64)


def at(radii, *shape, seed=0):
    """Points in all directions, so many radii from the origin."""
    return normalize(randn(*shape, seed=seed), dim=-1) * math.sinh(radii) / math.sqrt(-K)


def spread(leading=(2,), rows=9, columns=7, width=8, value_width=5):
    shapes = {"query": (rows, width), "key": (columns, width), "value": (columns, value_width)}
    return {n: randn(*leading, *shape, seed=i) for i, (n, shape) in enumerate(shapes.items())}


def by_definition(query, key, value, k, *, score, scale, attn_mask=0, is_causal=False):
    """For one head, from the library's other functions."""
    if score == "minkowski":
        query, key = lorentz.with_time(query, k), lorentz.with_time(key, k)
        scores = query[:, 1:] @ key[:, 1:].T - query[:, :1] * key[:, 0]
    else:
        scores = -(lorentz.cdist(query, key, k) ** (1 if score == "distance" else 2))
    logits = scale * scores + attn_mask + is_causal * torch.full_like(scores, -1e9).triu(1)
    return lorentz.centroid(value, logits.softmax(-1), k)


def answers(attend, arguments, seed=0):
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in arguments.items()
        if torch.is_tensor(x) and x.is_floating_point()
    }
    torch.manual_seed(seed)
    out = attend(**arguments | leaves)
    incoming = randn(*out.shape, seed=9).bfloat16().to(out)
    gradients = torch.autograd.grad(out, list(leaves.values()), incoming)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_right(cell, dtype=F32, **arguments):
    """The result and every gradient agree with the float64 reference, on the same rounded input."""

    def converted(device, dtype, given):
        tensors = {n: x for n, x in given.items() if torch.is_tensor(x)}
        floats = {n for n, x in tensors.items() if x.is_floating_point()} - {"k", "scale"}
        return given | {n: x.to(device, dtype if n in floats else None) for n, x in tensors.items()}

    numbers = {"k": torch.tensor(K, dtype=F64), "scale": torch.tensor(0.5, dtype=F64)}
    rounded = converted(cell.device, dtype, numbers | arguments)
    found = answers(lorentz.attention, rounded)
    with use_backend("reference"):
        expected = answers(lorentz.attention, converted(cell.device, F64, rounded))
    assert found["out"].dtype == dtype
    for name, right in expected.items():
        # As that of k, a gradient is held to 1 at least, since a saturated softmax has none.
        error = parity.errors({"k": found[name]}, {"k": right})["k"]
        bar = tolerance("value" if name == "out" else "gradient", found[name].dtype, dtype)
        assert error <= bar, f"{name}: {error:.2g} > {bar:.2g}"
    return found


@pytest.mark.only("reference", "cpu")
@each_score
@pytest.mark.parametrize("is_causal", [False, True])
def test_each_head_follows_the_definition_with_its_own_curvature_and_scale(cell, score, is_causal):
    numbers = {"k": [[[-0.3]], [[-2.0]]], "scale": [[[0.7]], [[-0.2]]]}
    given = spread() | {n: torch.tensor(x, dtype=F64) for n, x in numbers.items()}
    given["attn_mask"] = randn(2, 9, 7)
    options = {"score": score, "is_causal": is_causal}

    def head_by_head(**tensors):
        heads = [{n: x[head].squeeze() for n, x in tensors.items()} for head in range(2)]
        return torch.stack([by_definition(**head, **options) for head in heads])

    assert_close(
        answers(partial(lorentz.attention, **options), given), answers(head_by_head, given)
    )


@each_score
@each_dtype(F32, heavy(F64), heavy(torch.bfloat16))
def test_several_tiles_with_numbers_by_head(cell, score, dtype):
    k, scale = torch.tensor([[-1.0, 0.0], [0.3, 1.1]], dtype=F64)[..., None, None]
    assert_right(cell, dtype, **spread(rows=70, columns=75), k=k, scale=scale, score=score)


@pytest.mark.only("cpu")
@each_dtype(F32, torch.bfloat16)
def test_several_tasks_share_one_long_head(cell, dtype):
    """The crowded values take the later panels to float64, so a task adds sums of both kinds."""
    points = spread((), 400, 400, 13, 13)
    points["value"][300:] = around(6, 1, 100, seed=1)
    assert_right(cell, dtype, **points, score="distance", is_causal=True)


def padding(lengths, columns):
    return (torch.arange(columns) < torch.tensor(lengths)[:, None])[:, None, None]


ROWS, COLUMNS = 131, 141
BAND = (torch.arange(ROWS)[:, None] - torch.arange(COLUMNS)).abs() < 3
MASKS = {
    "causal": {"is_causal": True},
    "padding": {"attn_mask": padding([0, 70], COLUMNS)},
    "causal, padded on the left": {"attn_mask": ~padding([5, 66], COLUMNS), "is_causal": True},
    "a band": {"attn_mask": BAND},
    "whole queries": {"attn_mask": torch.arange(ROWS)[:, None] % 3 > 0},
    "the lowest float": {"attn_mask": (~padding([9, 70], COLUMNS) * torch.finfo(F32).min).double()},
    "a bias for each key": {"attn_mask": randn(2, 1, 1, COLUMNS)},
    "a bias for each head": {"attn_mask": randn(2, ROWS, COLUMNS).where(BAND, -math.inf)},
    "dropout": {"dropout_p": 0.4, "is_causal": True},
}


@pytest.mark.parametrize(
    "mask",
    [m if m.startswith(("causal,", "dropout", "a bias for each k")) else heavy(m) for m in MASKS],
)
def test_masks(cell, mask):
    heads = 1 if cell.backend == "triton" and "head" not in mask else 2  # the interpreter is slow
    assert_right(cell, **spread((2, heads), ROWS, COLUMNS, 4, 4), score="distance", **MASKS[mask])


@pytest.mark.parametrize("how", ["mask", "dropout", "no keys"])
def test_a_query_that_sees_no_key_gives_the_origin(cell, how):
    given = spread(columns=0 if how == "no keys" else 7)
    options = {"mask": {"attn_mask": torch.tensor(False)}, "dropout": {"dropout_p": 1}}
    found = assert_right(cell, **given, score="distance", **options.get(how, {}))
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize(("corner", "shift"), [("upper_left", 0), ("lower_right", 2)])
def test_torchs_causal_biases(corner, shift):
    from torch.nn.attention import bias  # which loads the compiler

    attend = partial(lorentz.attention, **spread(rows=3, columns=5), k=K)
    expected = attend(attn_mask=torch.ones(3, 5, dtype=torch.bool).tril(shift))
    assert_close(attend(attn_mask=getattr(bias, f"causal_{corner}")(3, 5)), expected)
    with pytest.raises(ValueError, match=r"attn_mask must be made for the lengths \(3, 5\)"):
        attend(attn_mask=getattr(bias, f"causal_{corner}")(3, 4))


@pytest.mark.only("cpu")
def test_dropout_drops_its_share(cell):
    points = torch.zeros(64, 1), torch.zeros(100, 1), torch.eye(100)
    assert abs((lorentz.attention(*points, K, dropout_p=0.3) == 0).float().mean() - 0.3) < 0.03


def around(radii, step, count, seed):
    """Points within a step of one center."""
    return lorentz.translate(at(radii, 13), step * at(1, count, 13, seed=seed), K)


def hard_points(kind, count=70):
    far = {n: at(5, count, 13, seed=i) for i, n in enumerate(("query", "key", "value"))}
    usual = spread((), count, count, 13, 13)
    return {
        "a token with itself": usual | {"key": usual["query"], "scale": 3.0},
        "repeated tokens": {n: x[torch.arange(count) % 5] for n, x in usual.items()},
        "nearly itself": usual | {"key": usual["query"] + 1e-4 * usual["key"]},
        "far apart": far,
        "far and with itself": far | {"key": far["query"]},
        "a shared direction": {n: x + 3 for n, x in usual.items()},
        "far neighbours": {n: around(7, 1, count, seed) for seed, n in enumerate(usual, 1)},
        "a tight cluster": {n: around(1, 1e-3, count, seed) for seed, n in enumerate(usual, 1)},
        "a few crowded values": usual
        | {"value": torch.cat([around(6, 1, 3, 1), usual["value"][3:]])},
        "the origin": {n: x * (torch.arange(count) % 2)[:, None] for n, x in usual.items()},
    }[kind]


HARD = ["a token with itself", "far apart", "far neighbours"]
HARDER = ["repeated tokens", "nearly itself", "far and with itself", "a shared direction"]
HARDER += ["a tight cluster", "a few crowded values", "the origin"]


@compiled
@pytest.mark.parametrize("score", ["distance", heavy("squared_distance"), "minkowski"])
@pytest.mark.parametrize("kind", [*HARD, *map(heavy, HARDER)])
def test_points_on_which_float32_cancels(cell, score, kind):
    # With a mask and this width, the distance takes the kernels that the parity suite compiles.
    mask = {"attn_mask": randn(70, 70)} if score == "distance" else {}
    assert_right(cell, **hard_points(kind), **mask, score=score, is_causal=True)


@pytest.mark.parametrize("radii", [3.5, 20, *map(heavy, [0.5, 5, 12, 15, 40])])
@each_dtype(F32, heavy(torch.bfloat16))
def test_the_mean_of_one_point_is_that_point(cell, radii, dtype):
    x = at(radii, 1, 3, 1, 64).to(cell.device, dtype).requires_grad_()
    with torch.autocast(cell.device.type):
        means = lorentz.attention(x, x, x, K), lorentz.centroid(x, x.new_full((1, 1), 3), K)
    for mean in means:
        assert_close(mean, x, rtol=2e-4, atol=0)
        assert torch.autograd.grad(mean.sum(), x)[0].isfinite().all()


@each_dtype(*HALVES)
@pytest.mark.parametrize("given_halves", [False, True])
def test_it_keeps_its_digits_under_autocast(dtype, given_halves):
    points, mask = (2 * randn(3, 30, 64)).to(dtype if given_halves else F32), randn(30, 30).float()
    with torch.autocast("cpu", dtype):
        found = lorentz.attention(*points, K, attn_mask=mask)
    right = by_definition(*points.double(), K, score="minkowski", scale=1 / 8, attn_mask=mask)
    assert found.dtype == points.dtype
    errors = (found - right).norm(dim=-1) / right.norm(dim=-1)
    assert errors.max() < max(1e-4, torch.finfo(found.dtype).eps)


@each_dtype(F64, F32, torch.bfloat16)
def test_it_computes_in_a_given_dtype(dtype):
    points = {name: 0.3 * x.float() for name, x in spread(width=4).items()}
    options = {"attn_mask": torch.arange(7) != 2, "is_causal": True}
    options |= {"k": torch.tensor([-0.5, -1.0])[:, None, None], "scale": torch.tensor(0.7)}
    right = lorentz.attention(**{name: x.double() for name, x in points.items()}, **options)
    error = lorentz.attention(**points, **options, compute_dtype=dtype) - right
    assert torch.finfo(dtype).eps / 100 < error.abs().max() < max(torch.finfo(dtype).eps, 2e-7)


def test_torchs_attention_has_second_derivatives_too():
    x = (0.3 * randn(2, 5, 4)).float()

    def hessian(dtype):
        attend = partial(lorentz.attention, key=x, value=x, k=K, compute_dtype=dtype)
        return torch.autograd.functional.hessian(lambda q: attend(q).sin().sum(), x)

    assert_close(hessian(F32), hessian(None))


@pytest.mark.parametrize(
    ("of_query", "of_key", "of_mask"),
    [((), (), ()), ((2, 1), (3,), (2, 1)), ((2, 3, 2), (3, 1), (3, 1)), ((0, 2), (2,), ())],
    ids=str,
)
def test_leading_dimensions_broadcast(of_query, of_key, of_mask):
    given = spread(of_key) | {"query": randn(*of_query, 9, 8), "attn_mask": randn(*of_mask, 9, 7)}
    leading = torch.broadcast_shapes(of_query, of_key)
    flat = {n: x.expand(*leading, -1, -1).reshape(-1, *x.shape[-2:]) for n, x in given.items()}
    assert_close(
        lorentz.attention(**given, k=K), lorentz.attention(**flat, k=K).view(*leading, 9, 5)
    )


def test_a_head_of_keys_serves_a_run_of_heads():
    given, query = spread((2, 2)), randn(2, 6, 9, 8)
    found = lorentz.attention(**given | {"query": query}, k=K, enable_gqa=True)
    last = lorentz.attention(query[:, 3:], given["key"][:, 1:], given["value"][:, 1:], K)
    assert_close(found[:, 3:], last)


@pytest.mark.only("cpu")
def test_nothing_of_the_size_of_all_pairs_is_allocated(cell):
    x = torch.randn(1, 1, 1024, 8, requires_grad=True)
    mask = padding([1000], 1024).expand(1, 1, 1024, 1024)
    with track_memory(cell.device) as memory:
        lorentz.attention(x, x, x, K, score="distance", attn_mask=mask).sum().backward()
    assert memory.peak < 8 * x.nbytes


X = torch.zeros(2, 4, 3)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"key": X.mT}, ValueError, "key must have shape"),
        ({"value": X[:, :3]}, ValueError, r"value must have shape \[..., 4, d_v\]"),
        ({"query": torch.zeros(4, 4, 3)}, ValueError, "enable_gqa=True"),
        ({"query": torch.zeros(3, 4, 3), "enable_gqa": True}, ValueError, "G that divides 3"),
        ({"score": "dot"}, ValueError, "score must be one of"),
        ({"k": torch.tensor([-1.0, -2.0])}, ValueError, r"k must have shape \[\], or \[H, 1, 1\]"),
        ({"k": torch.ones(2, 1, 1)}, ValueError, "k must be at most 0"),
        ({"scale": torch.ones(3, 1, 1)}, ValueError, "scale must have shape"),
        ({"scale": torch.full((2, 1, 1), math.inf)}, ValueError, "scale must be finite"),
        ({"attn_mask": torch.ones(2, 4)}, ValueError, "attn_mask must have shape that broadcasts"),
        ({"attn_mask": torch.ones(4, 4).long()}, TypeError, "attn_mask must have dtype bool"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be a number from 0 to 1"),
        ({"compute_dtype": "half"}, TypeError, "compute_dtype"),
        ({"compute_dtype": F32, "score": "distance"}, ValueError, "needs score='minkowski'"),
    ],
)
def test_bad_input_is_named(given, error, words):
    with pytest.raises(error, match=words):
        lorentz.attention(**{"query": X, "key": X, "value": X, "k": K} | given)
