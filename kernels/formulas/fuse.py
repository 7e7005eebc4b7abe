"""fuse and fuse_tangent as scalar functions of a row's Gram matrix, in two stages:

    entry   the point h_m = own v_m + of_bias b that each manifold starts from
    walk    f_m = Σ share[n] h_n, after one move towards each of the other manifolds

The basis is the vectors v (M, or one for all manifolds), then the bias b if there is one. The step
towards manifold n is step_factor h_n. A *tape* holds what the adjoint needs of the forward pass.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..language import added, constant, inline, inner, plus_scaled, repeated, replaced, scaled
from .mobius import move, move_back
from .radial import CAP, REACH, limited_exp, log_ratio, shorten, shorten_back
from .skeleton import RowOp


@triton.constexpr_function
def _own(from_x: int, m: int) -> int:
    """Where v_m is in the basis."""
    return m % from_x


@triton.constexpr_function
def _lam(manifolds: int, n: int, m: int) -> int:
    """Where lam[n, m] is in the parameters."""
    return manifolds + n * manifolds + m


@inline
def _entry_products(gram: tl.tuple, M: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    V: tl.constexpr = _own(SHAPE.from_x, M)
    B: tl.constexpr = SHAPE.basis - 1
    return gram[V][V], gram[V][B], gram[B][B]


@inline
def _entry(products: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """h = move(lift(v), b), lift(v) or cap(v): own, of_bias, k‖h‖² and a tape."""
    vv, vb, bb = products
    of_bias = constant(0, vv)
    if SHAPE.tangent:
        lift, lift_slope = limited_exp(vv, REACH)
        own, z, tape = lift, lift * (lift * vv), (vv, vb, lift, lift_slope)
        if SHAPE.has_bias:
            keep, of_bias, z, moved = move(z, lift * vb, bb)
            own = keep * lift
            tape += (keep, moved)
    else:
        tape = shorten(vv, CAP)
        own, z = tape[0], tape[2]
    return own, of_bias, z, tape


@inline
def _entry_back(
    tape: tl.tuple, d_own: tl.tensor, d_of_bias: tl.tensor, d_z: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """The gradients of the products that the entry uses."""
    if SHAPE.tangent:
        vv, vb, lift, lift_slope = tape[0], tape[1], tape[2], tape[3]
        d_with_bias = ()
        if SHAPE.has_bias:
            d_z, d_xb, d_bb = move_back(tape[5], d_own * lift, d_of_bias, d_z)
            d_own = d_own * tape[4] + d_xb * vb
            d_with_bias = (d_xb * lift, d_bb)
        d_products = (d_z * lift * lift + (d_own + 2 * d_z * lift * vv) * lift_slope,)
        d_products += d_with_bias
    else:
        d_products = (shorten_back(tape, d_own, d_z),)
    return d_products


@inline
def _at_points(entries: tl.tuple, form: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """A linear form, given on the basis, at each h_m."""
    values = ()
    for m in tl.static_range(SHAPE.manifolds):
        value = entries[m][0] * form[_own(SHAPE.from_x, m)]
        if SHAPE.has_bias:
            value += entries[m][1] * form[SHAPE.from_x]
        values += (value,)
    return values


@inline
def _in_basis(entries: tl.tuple, share: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Σ share[m] h_m"""
    vector = repeated(constant(0, share[0]), SHAPE.basis)
    for m in tl.static_range(SHAPE.manifolds):
        vector = added(vector, _own(SHAPE.from_x, m), share[m] * entries[m][0])
        if SHAPE.has_bias:
            vector = added(vector, SHAPE.from_x, share[m] * entries[m][1])
    return vector


@inline
def _column(matrix: tl.tuple, J: tl.constexpr) -> tl.tuple:
    column = ()
    for i in tl.static_range(len(matrix)):
        column += (matrix[i][J],)
    return column


@inline
def _start(gram: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The entries, the factors of log_m(h_m), <basis vector, h_m> and <h_m, h_n>."""
    entries, logs, with_basis, dot = (), (), (), ()
    for m in tl.static_range(SHAPE.manifolds):
        entries += (_entry(scaled(_entry_products(gram, m, SHAPE), params[m]), SHAPE),)
    for m in tl.static_range(SHAPE.manifolds):
        logs += (log_ratio(entries[m][2], params[m]),)
    for i in tl.static_range(SHAPE.basis):
        with_basis += (_at_points(entries, gram[i], SHAPE),)
    for m in tl.static_range(SHAPE.manifolds):
        dot += (_at_points(entries, _column(with_basis, m), SHAPE),)
    return entries, logs, with_basis, dot


@inline
def _walk(M: tl.constexpr, start: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The shares of f_M, the factor from f_M to the result with its slope, and a tape."""
    entries, logs, dot = start[0], start[1], start[3]
    z = entries[M][2]
    share = replaced(repeated(constant(0, z), SHAPE.manifolds), M, constant(1, z))
    steps = ()
    for n in tl.static_range(SHAPE.manifolds):
        if n != M:
            toward = inner(share, dot[n])
            step_factor = params[_lam(SHAPE.manifolds, n, M)] * logs[n][0]
            k_step_factor = params[M] * step_factor
            xv, vv = k_step_factor * toward, k_step_factor * step_factor * dot[n][n]
            keep, add, z, moved = move(z, xv, vv)
            steps += ((share, toward, step_factor, keep, add, moved),)
            share = replaced(scaled(share, keep), n, add * step_factor)
    finish = log_ratio(z, params[M]) if SHAPE.tangent else (constant(1, z), constant(0, z))
    return share, finish, steps


@inline
def _walk_back(
    M: tl.constexpr,
    start: tl.tuple,
    params: tl.tuple,
    steps: tl.tuple,
    d_share: tl.tuple,
    d_z: tl.tensor,
    sums: tl.tuple,
) -> tl.tuple:
    """Adds to `sums`: the gradients of each k‖h‖², of <h_m, h_n> and of the parameters."""
    logs, dot = start[1], start[3]
    d_zs, d_dot, d_params = sums
    for n in tl.static_range(len(dot) - 1, -1, -1):
        if n != M:
            share, toward, step_factor, keep, add, moved = steps[n - 1 if n > M else n]
            k_step_factor = params[M] * step_factor
            d_z, d_xv, d_vv = move_back(moved, inner(d_share, share), d_share[n] * step_factor, d_z)
            along, square = d_xv * toward, d_vv * step_factor * dot[n][n]
            d_toward = d_xv * k_step_factor
            d_step_factor = d_share[n] * add + params[M] * (along + 2 * square)
            d_share = plus_scaled(scaled(d_share, keep), dot[n], d_toward)
            d_row = plus_scaled(d_dot[n], share, d_toward)
            d_row = added(d_row, n, d_vv * k_step_factor * step_factor)
            d_dot = replaced(d_dot, n, d_row)
            d_zs = added(d_zs, n, d_step_factor * params[_lam(len(dot), n, M)] * logs[n][1])
            d_params = added(d_params, M, step_factor * (along + square))
            d_params = replaced(d_params, _lam(len(dot), n, M), d_step_factor * logs[n][0])
    return added(d_zs, M, d_z), d_dot, d_params


@inline
def _fuse(gram: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    start = _start(gram, params, SHAPE)
    out = ()
    for m in tl.static_range(SHAPE.manifolds):
        share, finish, _ = _walk(m, start, params, SHAPE)
        out += (_in_basis(start[0], scaled(share, finish[0]), SHAPE),)
    return out


@inline
def _fuse_back(gram: tl.tuple, params: tl.tuple, d_out: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    B: tl.constexpr = SHAPE.basis - 1
    start = _start(gram, params, SHAPE)
    entries, with_basis = start[0], start[2]
    zero = constant(0, gram[0][0])
    zeros = repeated(zero, SHAPE.manifolds)
    sums = (zeros, repeated(zeros, SHAPE.manifolds), repeated(zero, len(params)))
    out, shares = (), ()
    for m in tl.static_range(SHAPE.manifolds):
        share, finish, steps = _walk(m, start, params, SHAPE)
        shares += (scaled(share, finish[0]),)
        out += (_in_basis(entries, shares[m], SHAPE),)
        d_scaled = _at_points(entries, d_out[m], SHAPE)
        d_z = inner(d_scaled, share) * finish[1]
        sums = _walk_back(m, start, params, steps, scaled(d_scaled, finish[0]), d_z, sums)

    d_zs, d_dot, d_params = sums
    d_gram = repeated(repeated(zero, SHAPE.basis), SHAPE.basis)
    for m in tl.static_range(SHAPE.manifolds):
        # h_m's gradient is Σ_n shares[n][m] d_out[n] + both[n] h_n; these are its two products.
        both, used = plus_scaled(d_dot[m], _column(d_dot, m), 1), _column(shares, m)
        d_own = inner(used, _column(d_out, _own(SHAPE.from_x, m)))
        d_own += inner(both, with_basis[_own(SHAPE.from_x, m)])
        d_of_bias = inner(used, _column(d_out, B)) + inner(both, with_basis[B])
        d = _entry_back(entries[m][3], d_own, d_of_bias, d_zs[m], SHAPE)
        d_params = added(d_params, m, inner(d, _entry_products(gram, m, SHAPE)))

        partner = _in_basis(entries, d_dot[m], SHAPE)
        row = plus_scaled(d_gram[_own(SHAPE.from_x, m)], partner, entries[m][0])
        row = added(row, _own(SHAPE.from_x, m), d[0] * params[m])
        if SHAPE.has_bias:
            row = added(row, B, d[1] * params[m])
            last = added(plus_scaled(d_gram[B], partner, entries[m][1]), B, d[2] * params[m])
            d_gram = replaced(d_gram, B, last)
        d_gram = replaced(d_gram, _own(SHAPE.from_x, m), row)
    return out, d_gram, d_params


fuse = RowOp(_fuse, _fuse_back, limited=True)
fuse_tangent = RowOp(_fuse, _fuse_back, limited=True, tangent=True)
