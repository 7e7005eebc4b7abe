"""What a program of attention does for its own points, with either kind of `AttentionTile`.

`attend` keeps a running softmax. A sum's squared length cancels by the centroid's cosh², which is
large where one far value has most of the weight. So the *pivot*, a query's best key so far, has
the weight 1 and stays out of the running sums. It joins them at the end, in float64.

With (d_s, d_t, d_m) the gradient of a query's sums of weight × (value, its cosh, 1), that of a
pair's logit is weight × (<d_s, value> + d_t cosh(value) + d_m). The softmax adds no term of its
own, since a centroid does not change with its weights' scale.

`rows` is what `attend` leaves of each query for the other two passes: (d_s as points, with the
table below; the pivots; a flag for each query that needs an exact tile, and then one for the head).
"""

import triton.language as tl

from .attention_tile import (
    FIELDS,
    has_any_pair,
    inner_products,
    load_field,
    load_rows,
    open_pairs,
    pair_costs,
    through_rises,
    value_terms,
    weighted_sums,
)
from .formulas.elementary import at_most
from .formulas.lorentz_attention import centroid_adjoint, centroid_of_sum
from .language import accumulate, condition, inline, largest, or_nan, store, total
from .log_sum_exp import NO_LOGIT
from .split_product import size_bound

_QUERIES, _KEYS = tl.constexpr(0), tl.constexpr(1)
# After the bound of d_s: the two parts of the pivot's logit, gradients, and the centroid's factor.
_HIGH, _REST, _D_TIME, _D_MASS, _D_PIVOT, _D_K, _FACTOR = map(tl.constexpr, range(1, 8))
_NO_PIVOT, _OTHER_TILE = tl.constexpr(-1), tl.constexpr(-2)
# A fast tile serves a query up to this cancellation of the sum without its pivot, and in backward
# up to this cosh² of the centroid, by which the gradient of the pivot's value cancels.
_MOST_CANCELLATION, _MOST_COSH2 = tl.constexpr(16), tl.constexpr(1024)


@inline
def is_flagged(rows: tl.tuple, query: tl.tensor) -> tl.tensor:
    return tl.load(rows[2] + query, query < rows[0][2], other=0) != 0


@inline
def _end_of_keys(head: tl.tuple, first: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.minimum(first + TILE.own + head[6], head[1][2])


@inline
def _weights(
    logit: tl.tuple, of_pivot: tl.tuple, scale: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """A logit is (high, rest), and stands for rest - scale × high."""
    exponent = logit[1] - of_pivot[1]
    if TILE.splits_costs:
        exponent -= scale * (logit[0] - of_pivot[0])
    return tl.exp(at_most(exponent, 1))  # a huge logit may round otherwise than the pivot's did


@inline
def _take_keys(
    state: tl.tuple,
    head: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    pairs: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tuple:
    peak, old_logit, old_pivot, mass, time, sums = state
    is_open, bias = pairs
    values, k, scale = head[2], head[3], head[4]
    costs = pair_costs(head, query, key, _QUERIES, TILE)
    # A pair that does not fit spoils its query's sums, which then get a flag.
    high, rest = costs[1], tl.where(is_open, or_nan(costs[0], bias - scale * costs[2]), NO_LOGIT)
    logits = tl.where(is_open, rest - scale * high, NO_LOGIT) if TILE.splits_costs else rest
    top = largest(logits, 1)
    is_better = top > peak
    best = largest(tl.where(logits == top[:, None], key[None, :], _NO_PIVOT), 1)
    pivot = tl.where(is_better, best, old_pivot)
    is_pivot = key[None, :] == pivot[:, None]
    logit = old_logit[0], tl.where(is_better, top, old_logit[1])
    if TILE.splits_costs:
        logit = (
            tl.where(is_better, total(tl.where(is_pivot, high, 0.0), 1), old_logit[0]),
            tl.where(is_better, total(tl.where(is_pivot, rest, 0.0), 1), old_logit[1]),
        )
    weights = _weights((high, rest), (logit[0][:, None], logit[1][:, None]), scale, TILE)
    weights = tl.where(is_open & ~is_pivot, weights, 0.0)

    # A pivot that has been passed joins the sums, whose weights then shrink.
    passed, shrink = (
        tl.where(is_better, old_pivot, _NO_PIVOT),
        _weights(old_logit, logit, scale, TILE),
    )
    cosh = value_terms(values, tl.maximum(passed, 0), k, TILE)[0]
    mass = (mass + tl.where(passed < 0, 0.0, 1.0)) * shrink + total(weights, 1)
    time = (time + tl.where(passed < 0, 0.0, cosh)) * shrink
    time += total(weights * value_terms(values, key, k, TILE)[0][None, :], 1)
    sums = (sums + load_rows(values, passed, TILE.values)) * shrink[:, None]
    sums += weighted_sums(weights, values, key, TILE.values, TILE)
    return tl.where(is_better, top, peak), logit, pivot, mass, time, sums


@inline
def _store_rows(
    data: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    ADDS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    element = tl.arange(0, KIND.padded)[None, :]
    pointers = data + index.to(tl.int64)[:, None] * KIND.width + element
    if ADDS:
        accumulate(pointers, rows, live[:, None] & (element < KIND.width))
    else:
        store(pointers, rows, live[:, None] & (element < KIND.width))


@inline
def _dots(of_pivot: tl.tensor, rest: tl.tensor, grad: tl.tensor) -> tl.tuple:
    """<p, p>, <s, s>, <s, p>, <g, s> and <g, p> in float64, for the pivot p and s = p + rest."""
    p, g = of_pivot.to(tl.float64), grad.to(tl.float64)
    s = p + rest
    return total(p * p, 1), total(s * s, 1), total(s * p, 1), total(g * s, 1), total(g * p, 1)


@inline
def attend(
    head: tl.tuple,
    rows: tl.tuple,
    result: tl.tensor,  # it is written in forward, and holds its gradient in backward
    first: tl.tensor,
    is_backward: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    values, k, query = head[2], head[3], first + tl.arange(0, TILE.own)
    zero, no_sum = tl.full((TILE.own,), 0, TILE.dtype), tl.full((TILE.own,), 0, TILE.sum_dtype)
    sums = tl.full((TILE.own, TILE.values.padded), 0, TILE.sum_dtype)
    pivot = tl.full((TILE.own,), _NO_PIVOT, tl.int32)
    state = zero + NO_LOGIT, (zero, zero), pivot, no_sum, no_sum, sums
    start, end = tl.full((), 0, tl.int32), _end_of_keys(head, first, TILE)
    while condition(start < end, disable_licm=True):
        key = start + tl.arange(0, TILE.others)
        pairs = open_pairs(head, query[:, None], key[None, :], TILE)
        if not TILE.has_mask or has_any_pair(pairs[0]):
            state = _take_keys(state, head, query, key, pairs, TILE)
        start += TILE.others

    peak, pivot_logit, pivot, rest_mass, rest_time, sums = state
    inside = query < head[0][2]
    of_pivot = load_rows(values, pivot, TILE.values)
    # Forward has no gradient to read, so it counts none of its rows. They have no table.
    grad = load_rows(
        (result, result, tl.where(is_backward == 0, 0, head[0][2])), query, TILE.values
    )
    pivot_norm2, space2, with_pivot, grad_space, grad_pivot = _dots(of_pivot, sums, grad)
    space, pivot_cosh = of_pivot + sums, tl.sqrt(1 - k * pivot_norm2)
    mass = rest_mass.to(tl.float64) + tl.where(pivot < 0, 0.0, 1.0)
    time = rest_time + tl.where(pivot < 0, 0.0, pivot_cosh)
    centroid = centroid_of_sum(mass, time, space2, k)
    inverse, cosh = centroid[0], time * centroid[0]

    if TILE.exact:
        is_own = is_flagged(rows, query)
    else:
        LARGEST_LOGIT: tl.constexpr = 2.0**18 if TILE.splits_costs else 2.0**10
        is_own = inside & (rest_time * inverse * cosh <= _MOST_CANCELLATION)
        is_own &= (tl.abs(peak) < LARGEST_LOGIT) | (pivot < 0)
        is_own &= cosh * cosh <= tl.where(is_backward == 0, float("inf"), _MOST_COSH2)
        tl.store(rows[2] + query, 1, inside & ~is_own)
        tl.store(rows[2] + head[0][2], 1, has_any_pair((inside & ~is_own)[:, None]))

    if is_backward == 0:
        _store_rows(
            result, query, is_own, space * inverse.to(TILE.dtype)[:, None], False, TILE.values
        )
    else:
        table = rows[0][1] + query.to(tl.int64) * FIELDS
        if TILE.exact:
            # A row's threads may round its sums apart, and the factor cancels. All of them must
            # take the same one, or the parts of d_s and d_t would no longer cancel each other.
            tl.store(table + _FACTOR, inverse, inside)
            tl.debug_barrier()
            inverse = tl.load(table + _FACTOR, inside, other=0)
        centroid = inverse, centroid[1]
        d = centroid_adjoint(centroid, time, grad_space * inverse, space2 * inverse * inverse, k)
        d_space = (grad + d[0].to(TILE.dtype)[:, None] * space) * inverse.to(TILE.dtype)[:, None]
        d_space = tl.where(is_own[:, None], d_space, 0.0)
        _store_rows(rows[0][0], query, inside, d_space, False, TILE.values)
        d_pivot = (grad_pivot + d[0] * with_pivot) * inverse + d[1] * pivot_cosh + d[2]
        d_k = d[3] + d[1] * pivot_norm2 / pivot_cosh * -0.5
        fields = pivot_logit + (d[1], d[2], d_pivot, d_k)
        size = largest(tl.abs(d_space), 1).to(tl.float32)
        store(table, size_bound(size), inside)
        for i in tl.static_range(len(fields)):
            store(table + (i + 1), tl.where(is_own, fields[i], 0.0), inside)
        tl.store(rows[1] + query, tl.where(is_own, pivot, _OTHER_TILE), inside)


@inline
def _logit_gradients(
    head: tl.tuple,
    rows: tl.tuple,
    own: tl.tensor,
    other: tl.tensor,
    pairs: tl.tuple,
    OWN: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Returns which pairs count, the pivots, the weights, the logits' gradients and the costs."""
    d_sums, values, scale = rows[0], head[2], head[4]
    if OWN == _QUERIES:
        query, key = own[:, None], other[None, :]
        products = inner_products(d_sums, own, values, other, TILE.d_sums, TILE.values, TILE)
        cosh = value_terms(values, other, head[3], TILE)[0][None, :]
    else:
        query, key = other[None, :], own[:, None]
        products = inner_products(values, own, d_sums, other, TILE.values, TILE.d_sums, TILE)
        cosh = value_terms(values, own, head[3], TILE)[0][:, None]
    d_weights = products + load_field(d_sums, query, _D_TIME) * cosh
    d_weights += load_field(d_sums, query, _D_MASS)
    costs = pair_costs(head, own, other, OWN, TILE)
    pivot = tl.load(rows[1] + query, query < d_sums[2], other=_OTHER_TILE)
    counts, is_pivot = pairs[0] & (pivot != _OTHER_TILE), key == pivot
    of_pivot = load_field(d_sums, query, _HIGH), load_field(d_sums, query, _REST)
    weights = _weights((costs[1], pairs[1] - scale * costs[2]), of_pivot, scale, TILE)
    weights = tl.where(counts, tl.where(is_pivot, 1.0, weights), 0.0)
    d_logits = tl.where(is_pivot, load_field(d_sums, query, _D_PIVOT), weights * d_weights)
    return counts, is_pivot, weights, tl.where(counts, d_logits, 0.0), costs


@inline
def _sum_of(counts: tl.tensor, terms: tl.tensor) -> tl.tensor:
    return total(tl.where(counts, terms, 0.0), 1)


@inline
def _add_to_points(
    sums: tl.tuple,
    head: tl.tuple,
    own: tl.tensor,
    other: tl.tensor,
    found: tl.tuple,
    OWN: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """`sums` is the own points' gradients, and the multiples of themselves that those lack."""
    counts, costs = found[0], found[4]
    d_rise = tl.where(counts, -head[4] * found[3] * costs[3], 0.0)
    more = through_rises(d_rise, head, own, other, OWN, TILE)
    return sums[0] + more, sums[1] + _sum_of(counts, d_rise * costs[5])


@inline
def _no_sums(KIND: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    rows = tl.full((TILE.own, KIND.padded), 0, TILE.sum_dtype)
    return rows, tl.full((TILE.own,), 0, TILE.sum_dtype)


@inline
def _write_gradients(
    to: tl.tensor,
    sums: tl.tuple,
    points: tl.tuple,
    own: tl.tensor,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    gradients = sums[0] + sums[1][:, None] * load_rows(points, own, KIND)
    _store_rows(to, own, own < points[2], gradients, TILE.adds, KIND)


@inline
def differentiate_queries(
    head: tl.tuple,
    rows: tl.tuple,
    d_queries: tl.tensor,
    d_scalars: tl.tensor,  # [queries, 2]: it adds to their shares of k and of the scale
    first: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    query, sums = first + tl.arange(0, TILE.own), _no_sums(TILE.points, TILE)
    d_k, d_scale = sums[1], sums[1]
    start, end = tl.full((), 0, tl.int32), _end_of_keys(head, first, TILE)
    while condition(start < end, disable_licm=True):
        key = start + tl.arange(0, TILE.others)
        pairs = open_pairs(head, query[:, None], key[None, :], TILE)
        if not TILE.has_mask or has_any_pair(pairs[0]):
            found = _logit_gradients(head, rows, query, key, pairs, _QUERIES, TILE)
            sums = _add_to_points(sums, head, query, key, found, _QUERIES, TILE)
            if TILE.needs_scalars:
                counts, is_pivot, weights, d_logits, costs = found
                by_k = value_terms(head[2], key, head[3], TILE)[1][None, :]
                of_values = tl.where(is_pivot, 0.0, weights * by_k)
                of_values *= load_field(rows[0], query, _D_TIME)[:, None]
                d_k += _sum_of(counts, of_values - head[4] * d_logits * costs[4])
                # The logits' gradients sum to 0, so any number may be taken from a query's costs.
                cost = costs[1] - load_field(rows[0], query, _HIGH)[:, None] + costs[2]
                d_scale -= _sum_of(counts, d_logits * cost)
        start += TILE.others
    _write_gradients(d_queries, sums, head[0], query, TILE.points, TILE)
    if TILE.needs_scalars:
        pointers, inside = d_scalars + 2 * query.to(tl.int64), query < head[0][2]
        accumulate(pointers, d_k + load_field(rows[0], query, _D_K), inside)
        accumulate(pointers + 1, d_scale, inside)


@inline
def differentiate_keys(
    head: tl.tuple,
    rows: tl.tuple,
    gradients: tl.tuple,  # of the keys and of the values
    d_mask: tl.tensor,  # [queries, keys], or [keys] if the mask has one row. It starts at 0
    first: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    key, sums = first + tl.arange(0, TILE.own), _no_sums(TILE.points, TILE)
    d_values, d_cosh = _no_sums(TILE.values, TILE)
    # The mask's gradient is stored for each pair, or summed for each key if the mask has one row.
    # The form that does not apply is given no keys.
    d_bias, row_stride = d_cosh, head[5][1]
    keys_by_pair = tl.where(row_stride == 0, 0, head[1][2])
    start = tl.maximum(first - head[6], 0)
    while condition(start < head[0][2], disable_licm=True):
        query = start + tl.arange(0, TILE.others)
        is_open, bias = open_pairs(head, query[None, :], key[:, None], TILE)
        if TILE.exact:
            is_open &= is_flagged(rows, query)[None, :]
        if not (TILE.has_mask or TILE.exact) or has_any_pair(is_open):
            found = _logit_gradients(head, rows, key, query, (is_open, bias), _KEYS, TILE)
            sums = _add_to_points(sums, head, key, query, found, _KEYS, TILE)
            d_values += weighted_sums(found[2], rows[0], query, TILE.d_sums, TILE)
            d_cosh += total(found[2] * load_field(rows[0], query, _D_TIME)[None, :], 1)
            if TILE.needs_mask:
                pointers = d_mask + query.to(tl.int64)[None, :] * row_stride + key[:, None]
                store(pointers, found[3], found[0] & (key[:, None] < keys_by_pair))
                d_bias += total(found[3], 1)
        start += TILE.others
    _write_gradients(gradients[0], sums, head[1], key, TILE.points, TILE)
    of_values = d_cosh * -head[3].to(TILE.dtype) / value_terms(head[2], key, head[3], TILE)[0]
    _write_gradients(gradients[1], (d_values, of_values), head[2], key, TILE.values, TILE)
    if TILE.needs_mask:
        accumulate(d_mask + key, d_bias, key < head[1][2] - keys_by_pair)
