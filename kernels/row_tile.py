"""A row op's pass over one tile of rows: inner products, the scalar stage, linear combinations.

The scalar stage runs once for each row, in a thread of its own (row_layout.py). The combinations
then read the rows again, from the cache. Where the first coordinate is a time, it is no part of
either sum: the scalar stage reads it, and gives it as the last coefficient of the basis.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc, var-annotated"

import triton.language as tl

from .compensated import (
    combination,
    error_of_sum,
    joined_product,
    scale_for,
    split_coefficients,
    split_product,
)
from .formulas.skeleton import (
    backward_coefficients,
    forward_coefficients,
    in_space,
    with_times,
)
from .language import accumulate, added, inline, inner, repeated, store, total, without
from .row_layout import (
    GATHER_WARPS,
    RowTile,
    across,
    at_rows,
    batch_rows,
    columns,
    fetch,
    keep,
    read,
    row_sizes,
    row_sums,
    thread_rows,
    vectors_of,
    write,
)

__all__ = ["GATHER_WARPS", "RowTile", "inner_products", "row_pass", "vectors_of"]


@inline
def _with_derived(given: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Puts x ± y, or the positive part of x, after the inputs, if it is in the basis."""
    vectors = ()
    if SHAPE.rectified:
        vectors += (given[0],)
    for i in tl.static_range(len(given)):
        if SHAPE.rectified:
            vectors += (tl.where(given[0] > 0, given[i], 0.0),)
        else:
            vectors += (given[i],)
        if SHAPE.y_sign != 0 and i == SHAPE.inputs - 1:
            vectors += (given[0] + given[1] * SHAPE.y_sign,)
    return vectors


@inline
def _load(
    rows: tl.tuple,
    live: tl.tensor,
    column: tl.tensor,
    means: tl.tuple,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tuple:
    """A chunk of every source but the time axis, with zeros where there is no row or column."""
    mask = across(live) & (column < TILE.width)
    given = ()
    for i in tl.static_range(len(rows)):
        vector = read(across(rows[i]) + column, mask, POLICY).to(TILE.element_dtype)
        if len(means) > 0:
            vector = tl.where(mask, vector - means[i], 0.0)
        if SHAPE.has_time:
            vector = tl.where(column == 0, 0.0, vector)
        given += (vector,)
    return _with_derived(given, SHAPE)


@inline
def _means(rows: tl.tuple, live: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    means = repeated(tl.full(live.shape, 0, TILE.dtype), len(rows))
    for start in range(0, TILE.width, TILE.chunk):
        vectors = _load(rows, live, columns(start, TILE), (), SHAPE, TILE, "")
        sums = ()
        for i in tl.static_range(len(rows)):
            sums += (means[i] + row_sums(vectors[i]) / TILE.width,)
        means = sums
    return means


@inline
def inner_products(
    rows: tl.tuple, live: tl.tensor, means: tl.tuple, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The products in space that the pass uses, for a batch given by its pointers `[groups]`."""
    dots = repeated(tl.full(live.shape, 0, TILE.dtype), SHAPE.space_products)
    for start in range(0, TILE.width, TILE.chunk):
        vectors = _load(rows, live, columns(start, TILE), means, SHAPE, TILE, "")
        sums = ()
        for j in tl.static_range(SHAPE.vectors):
            for i in tl.static_range(j + 1):
                if in_space(SHAPE, i, j):
                    sums += (dots[len(sums)] + row_sums(vectors[i] * vectors[j]),)
        dots = sums
    return dots


@inline
def _plain_products(
    sources: tl.tuple, count: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """A tile's products in space, and the means that its sources lose."""
    zero = tl.full(thread_rows(TILE).shape, 0, TILE.dtype)
    dots = repeated(zero, SHAPE.space_products)
    means = repeated(zero, len(sources) if SHAPE.centered else 0)
    for step in range(TILE.steps):
        rows, live = at_rows(sources, batch_rows(step, TILE), count)
        shifts = ()
        if SHAPE.centered:
            batch_means = _means(rows, live, SHAPE, TILE)
            means = keep(means, batch_means, step, TILE)
            shifts = [across(mean) for mean in batch_means]
        dots = keep(dots, inner_products(rows, live, shifts, SHAPE, TILE), step, TILE)
    return dots, means


@inline
def _scaled(vectors: tl.tuple, scales: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The scaled vectors, and what the scaled x ± y has lost to rounding."""
    scaled, lost = (), ()
    for i in tl.static_range(len(vectors)):
        scaled += (vectors[i] * scales[i],)
    if SHAPE.y_sign != 0:
        lost = (error_of_sum(vectors[0], vectors[1] * SHAPE.y_sign) * scales[SHAPE.inputs],)
    return scaled, lost


@inline
def _sizes(sizes: tl.tuple, vectors: tl.tuple) -> tl.tuple:
    larger = ()
    for i in tl.static_range(len(vectors)):
        larger += (tl.maximum(sizes[i], row_sizes(vectors[i])),)
    return larger


@inline
def _split_products(
    rows: tl.tuple, live: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """A batch's scales, and the two sums of `split_product` for each of its products in space."""
    zero = tl.full(live.shape, 0, tl.float32)
    sizes = repeated(zero, SHAPE.vectors)
    if TILE.width > TILE.chunk:
        for start in range(0, TILE.width, TILE.chunk):
            sizes = _sizes(sizes, _load(rows, live, columns(start, TILE), (), SHAPE, TILE, ""))
    wholes = repeated(tl.full(live.shape, 0, tl.int32), SHAPE.space_products)
    rests = repeated(zero, SHAPE.space_products)
    for start in range(0, TILE.width, TILE.chunk):
        vectors = _load(rows, live, columns(start, TILE), (), SHAPE, TILE, "")
        if TILE.width <= TILE.chunk:
            sizes = _sizes(sizes, vectors)
        scaled, lost = _scaled(vectors, [across(scale_for(size)) for size in sizes], SHAPE)
        new_wholes, new_rests = (), ()
        for j in tl.static_range(SHAPE.vectors):
            for i in tl.static_range(j + 1):
                if in_space(SHAPE, i, j):
                    whole, rest = split_product(scaled[i], scaled[j], TILE.width)
                    if SHAPE.y_sign != 0 and i == SHAPE.inputs:
                        rest += lost[0] * scaled[j]
                    if SHAPE.y_sign != 0 and j == SHAPE.inputs:
                        rest += lost[0] * scaled[i]
                    new_wholes += (wholes[len(new_wholes)] + row_sums(whole),)
                    new_rests += (rests[len(new_rests)] + row_sums(rest),)
        wholes, rests = new_wholes, new_rests
    return [scale_for(size) for size in sizes], wholes, rests


@inline
def _compensated_products(
    sources: tl.tuple, count: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """A tile's products in space, and the scales of its vectors."""
    zero = tl.full(thread_rows(TILE).shape, 0, tl.float32)
    scales, rests = repeated(zero, SHAPE.vectors), repeated(zero, SHAPE.space_products)
    wholes = repeated(tl.full(zero.shape, 0, tl.int32), SHAPE.space_products)
    for step in range(TILE.steps):
        rows, live = at_rows(sources, batch_rows(step, TILE), count)
        batch = _split_products(rows, live, SHAPE, TILE)
        scales = keep(scales, batch[0], step, TILE)
        wholes, rests = keep(wholes, batch[1], step, TILE), keep(rests, batch[2], step, TILE)
    dots = ()
    for j in tl.static_range(SHAPE.vectors):
        for i in tl.static_range(j + 1):
            if in_space(SHAPE, i, j):
                whole, rest = wholes[len(dots)], rests[len(dots)]
                dots += (joined_product(whole, rest, scales[i], scales[j], TILE.width),)
    return dots, scales


@inline
def tile_products(
    sources: tl.tuple, count: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The products in space of `count` rows, and what `combine` must know of their vectors."""
    if TILE.compensated:
        result = _compensated_products(sources, count, SHAPE, TILE)
    else:
        result = _plain_products(sources, count, SHAPE, TILE)
    return result


@inline
def tile_times(
    sources: tl.tuple, count: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The time of each vector, if they have one."""
    times = ()
    if SHAPE.has_time:
        rows, live = at_rows(sources, thread_rows(TILE), count)
        times = _with_derived([read(row, live, "").to(TILE.dtype) for row in rows], SHAPE)
    return times


@inline
def combine(
    coefficients: tl.tuple,
    sources: tl.tuple,
    traits: tl.tuple,
    targets: tl.tuple,
    count: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    POLICY: tl.constexpr,
) -> None:
    """Writes each target as a linear combination of the sources, or adds it to a bias's sums.

    `traits` are the vectors' scales in a compensated tile, and else any means that they lose.
    """
    SUMMED: tl.constexpr = SHAPE.biases * SHAPE.backward
    recipes = ()
    for t in tl.static_range(len(targets)):
        factors, time = without(coefficients[t], SHAPE.time), ()
        if SHAPE.has_time:
            time = (coefficients[t][SHAPE.time].to(TILE.element_dtype),)
        if TILE.compensated:
            highs, lows, power = split_coefficients(factors, traits)
            recipes += ((highs, time, lows, (power,)),)
        else:
            recipes += ((factors, time),)

    for start in range(0, TILE.width, TILE.chunk):
        column = columns(start, TILE)
        zero = tl.full((column.shape[0], TILE.groups, column.shape[2], TILE.vector), 0, TILE.dtype)
        d_biases = repeated(zero, SUMMED)
        for step in range(TILE.steps):
            rows, live = at_rows(sources, batch_rows(step, TILE), count)
            pointers = at_rows(targets, batch_rows(step, TILE), count)[0]
            mask, known = across(live) & (column < TILE.width), fetch(traits, step, TILE)
            if TILE.compensated:
                vectors = _load(rows, live, column, (), SHAPE, TILE, POLICY)
                vectors, lost = _scaled(vectors, known, SHAPE)
            else:
                vectors = _load(rows, live, column, known, SHAPE, TILE, POLICY)
            for t in tl.static_range(len(targets)):
                recipe = [fetch(part, step, TILE) for part in recipes[t]]
                if TILE.compensated:
                    whole, rest = combination(recipe[0], recipe[2], vectors)
                    if SHAPE.y_sign != 0:
                        rest += recipe[0][SHAPE.inputs] * lost[0]
                    result = (whole + rest) * recipe[3][0]
                else:
                    result = inner(recipe[0], vectors)
                if SHAPE.has_time:
                    result = tl.where(column == 0, recipe[1][0], result)
                if SUMMED > 0 and t >= SHAPE.from_x:
                    d_biases = added(d_biases, t - SHAPE.from_x, tl.where(mask, result, 0.0))
                else:
                    write(across(pointers[t]) + column, result, mask, POLICY)
        for b in tl.static_range(SUMMED):
            sums = targets[SHAPE.from_x + b][0] + column
            accumulate(sums, total(d_biases[b], 1)[:, None, :, :], column < TILE.width)


@inline
def row_pass(
    OP: tl.constexpr,
    params: tl.tuple,
    sources: tl.tuple,
    targets: tl.tuple,
    numbers: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    POLICY: tl.constexpr,
    d_numbers: tl.tuple,  # Triton 3.6 cannot give a tuple a default
    DELICATE: tl.constexpr = None,
) -> tl.tuple:
    """Run a pass on `count` rows, one tile at most, and return the gradients of `params`.

    `numbers` points to the results, or their gradients, of an op that returns one number.
    `POLICY` tells the cache what to do with the rows once they are read again or written.
    `DELICATE` is as in `RowOp`. `d_numbers` has, for k and then the scalar, `(pointer,)` if each
    row's gradient is to be written, and else `()`.
    """
    row = thread_rows(TILE)
    dots, traits = tile_products(sources, count, SHAPE, TILE)
    MAY_REDO: tl.constexpr = TILE.compensated and DELICATE is not None
    if MAY_REDO:
        redo = total(total(DELICATE(dots, params).to(tl.int32), 1), 0) > 0
        if redo:
            dots = tile_products(sources, count, SHAPE, TILE.uncompensated)[0]
    products = with_times(dots, tile_times(sources, count, SHAPE, TILE), SHAPE)

    sums = ()
    if SHAPE.backward:
        d_number = tl.full(row.shape, 0, TILE.dtype)
        if SHAPE.outputs == 0:
            d_number = tl.load(numbers + row, row < count, other=0).to(TILE.dtype)
        coefficients, d_params = backward_coefficients(OP, products, params, d_number, SHAPE)
        for i in tl.static_range(len(d_params)):
            sums += (total(total(tl.where(row < count, d_params[i], 0.0), 1), 0),)
        for i in tl.static_range(len(d_numbers)):
            if len(d_numbers[i]) > 0:
                write(d_numbers[i][0] + row, d_params[i], row < count, "")
    else:
        coefficients = forward_coefficients(OP, products, params, SHAPE)
    if len(targets) == 0:
        store(numbers + row, coefficients[0][0], row < count)
    elif MAY_REDO:
        if redo:
            combine(coefficients, sources, (), targets, count, SHAPE, TILE.uncompensated, POLICY)
        else:
            combine(coefficients, sources, traits, targets, count, SHAPE, TILE, POLICY)
    else:
        combine(coefficients, sources, traits, targets, count, SHAPE, TILE, POLICY)
    return sums
