"""A tile of attention's pairs: a program's *own* points down the rows, and *others* across.

The fast tile multiplies on tensor cores, from float16 parts (`split_product.py`). The exact one
goes coordinate by coordinate in float64 (`product.py`). Both give the same things, so the passes in
`attention_passes.py` are written once.

*Points* are (their rows, their table of `FIELDS` numbers each, their count). A *head* is (queries,
keys, values, k, the scale, its mask, how far past its own place a query sees, its dropout).
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc"

from dataclasses import dataclass

import triton
import triton.language as tl

from .dropout import is_kept, mix
from .formulas.lorentz_attention import cost_of_rise
from .formulas.lorentz_pairs import exact_rise, is_in_range, point_terms, rise_from_product
from .formulas.radial import load_curvature
from .language import constant, inline, largest, repeated, scaled, total
from .log_sum_exp import NO_LOGIT
from .product import factor_products
from .split_product import GRID, PRODUCT_UNIT, norm_bound, product, product_parts, size_bound, split

# A point's table has its bound, the five `point_terms`, and then these.
FIELDS = tl.constexpr(9)
_HASH, _COSH, _COSH_BY_K = tl.constexpr(6), tl.constexpr(7), tl.constexpr(8)


@dataclass(frozen=True)
class PointTile:
    """How one kind of points is read."""

    width: int
    padded: int  # a power of two
    coordinates: int  # in one step of a product
    parts: int  # of float16, on tensor cores

    @property
    def parts_in_sums(self) -> int:
        """A weighted sum of points does not cancel as a product of two does."""
        return min(self.parts, 2)


@dataclass(frozen=True)
class AttentionTile:
    score: str
    exact: bool
    own: int
    others: int
    points: PointTile  # the queries and the keys
    values: PointTile
    d_sums: PointTile  # the gradients of the queries' weighted sums
    closest: float  # as in a `PairTile`
    sum_dtype: tl.dtype
    has_mask: bool
    has_dropout: bool
    adds: bool  # to the gradients that a fast tile has written
    needs_scalars: bool = False
    needs_mask: bool = False

    @property
    def dtype(self) -> tl.dtype:
        return tl.float64 if self.exact else tl.float32

    @property
    def splits_costs(self) -> bool:
        """Minkowski's logits grow as cosh², so their large, exact part is kept apart."""
        return self.score == "minkowski" and not self.exact


@inline
def _coordinates(
    data: tl.tensor, index: tl.tensor, live: tl.tensor, element: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    pointers = data + index.to(tl.int64)[:, None] * KIND.width + element[None, :]
    loaded = tl.load(pointers, live[:, None] & (element[None, :] < KIND.width), other=0)
    return loaded if loaded.dtype == tl.float64 else loaded.to(tl.float32)


@inline
def load_rows(points: tl.tuple, index: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Whole rows in float32 or float64, and zeros for an index out of range."""
    live = (index >= 0) & (index < points[2])
    return _coordinates(points[0], index, live, tl.arange(0, KIND.padded), KIND)


@inline
def load_field(points: tl.tuple, index: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """The last point stands in for those past it."""
    return tl.load(points[1] + tl.minimum(index, points[2] - 1).to(tl.int64) * FIELDS + FIELD)


@triton.jit(do_not_specialize=["count", "each"])
def attention_terms_kernel(
    data: tl.tensor,
    table: tl.tensor,
    k: tl.tensor,
    count: tl.int64,
    each: tl.int64,  # points in a head
    ROWS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, element = load_rows((data, table, count), index, KIND), tl.arange(0, KIND.padded)
    curvature = load_curvature(k + tl.minimum(index, count - 1) // each)
    norm2 = total(rows.to(tl.float64) * rows.to(tl.float64), 1)
    bound, cosh = norm_bound(norm2), tl.sqrt(1 - curvature * norm2)
    words = mix(rows.to(tl.uint32, bitcast=True) ^ mix(element.to(tl.uint32))[None, :])
    fields = (bound,) + point_terms(norm2, curvature, bound * (GRID if KIND.parts == 3 else 0.0))
    fields += (total(words, 1).to(tl.float32, bitcast=True), cosh, norm2 / cosh * -0.5)
    for i in tl.static_range(FIELDS):
        tl.store(table + index * FIELDS + i, fields[i].to(tl.float32), index < count)


@inline
def value_terms(values: tl.tuple, index: tl.tensor, k: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The values' cosh, and its slope in k."""
    if TILE.exact:
        rows = load_rows(values, index, TILE.values).to(tl.float64)
        norm2 = total(rows * rows, 1)
        cosh = tl.sqrt(1 - k * norm2)
        by_k = norm2 / cosh * -0.5
    else:
        cosh, by_k = load_field(values, index, _COSH), load_field(values, index, _COSH_BY_K)
    return cosh, by_k


@inline
def _parts(
    points: tl.tuple, index: tl.tensor, element: tl.tensor, PARTS: tl.constexpr, KIND: tl.constexpr
) -> tl.tuple:
    block = _coordinates(points[0], index, index < points[2], element, KIND)
    return split(block, load_field(points, index, 0), PARTS)


@inline
def _fast_products(
    x: tl.tuple,
    own: tl.tensor,
    y: tl.tuple,
    other: tl.tensor,
    X: tl.constexpr,
    Y: tl.constexpr,
) -> tl.tuple:
    """The `product_parts` of <x, y>."""
    sums = repeated(tl.full((own.shape[0], other.shape[0]), 0, tl.float32), 1 + (X.parts == 3))
    for depth in tl.range(0, X.width, X.coordinates, num_stages=1, disable_licm=True):
        element = depth + tl.arange(0, X.coordinates)
        of_y, transposed, added = _parts(y, other, element, Y.parts, Y), (), ()
        for i in tl.static_range(len(of_y)):
            transposed += (tl.trans(of_y[i]),)
        more = product_parts(_parts(x, own, element, X.parts, X), transposed)
        for i in tl.static_range(len(sums)):
            added += (sums[i] + more[i],)
        sums = added
    units = (load_field(x, own, 0) * PRODUCT_UNIT)[:, None] * load_field(y, other, 0)[None, :]
    return scaled(sums, units)


@inline
def _exact_products(
    x: tl.tuple, own: tl.tensor, y: tl.tuple, other: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    rows, columns = own.to(tl.int64)[:, None], other.to(tl.int64)[None, :]
    of_x, of_y = (
        (x[0] + rows * KIND.width, rows < x[2]),
        (y[0] + columns * KIND.width, columns < y[2]),
    )
    return factor_products(of_x, of_y, 0, KIND)


@inline
def inner_products(
    x: tl.tuple,
    own: tl.tensor,
    y: tl.tuple,
    other: tl.tensor,
    X: tl.constexpr,
    Y: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    if TILE.exact:
        found = _exact_products(x, own, y, other, X)[1]
    else:
        found = _fast_products(x, own, y, other, X, Y)[0]
    return found


@inline
def weighted_sums(
    weights: tl.tensor, points: tl.tuple, other: tl.tensor, KIND: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """`weights @ points`."""
    if TILE.exact:
        rows = load_rows(points, other, KIND).to(tl.float64)
        found = total(weights[:, :, None] * rows[None, :, :], 1)
    else:
        weights *= load_field(points, other, 0)[None, :]
        bounds = size_bound(largest(tl.abs(weights), 1))
        parts = _parts(points, other, tl.arange(0, KIND.padded), KIND.parts_in_sums, KIND)
        found = product(split(weights, bounds, 2), parts) * (bounds * PRODUCT_UNIT)[:, None]
    return found


@inline
def _fast_costs(
    x: tl.tuple,
    own: tl.tensor,
    y: tl.tuple,
    other: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    xy, a, b = _fast_products(x, own, y, other, TILE.points, TILE.points), (), ()
    for i in tl.static_range(1, _COSH + 1):
        a += (load_field(x, own, i)[:, None],)
        b += (load_field(y, other, i)[None, :],)
    # The rise has lost too many digits if it is below half of this.
    floor = (load_field(x, own, 0) * TILE.closest)[:, None]
    floor = floor * (load_field(y, other, 0) * TILE.closest)[None, :]
    rise = rise_from_product(xy, a, b)
    # A smooth cost may cancel to nothing, as long as that hardly moves the logit.
    is_harmless = floor * tl.maximum(tl.abs(scale), k * -0.125) < 4
    if TILE.splits_costs:
        fits, high = is_harmless & is_in_range(rise, k), a[2] * b[2] - xy[0]
        low = a[0] + b[0]
        if len(xy) == 2:
            low += a[1] - xy[1] + a[2] * b[3] + a[3] * (b[2] + b[3]) + b[1]
        _, by_rise, by_k = cost_of_rise(rise, k, TILE.score)
    else:
        if len(xy) == 2:  # along a ray the gradient's two terms cancel by another factor of cosh²
            floor *= tl.minimum(a[6] * b[6], 16.0)
        fits = rise > floor * 0.5
        if TILE.score == "squared_distance":
            fits |= is_harmless
        # A token with itself is common, and would not fit. Equal norms and hashes tell it.
        same_hash = a[5].to(tl.int32, bitcast=True) == b[5].to(tl.int32, bitcast=True)
        is_equal = same_hash & (a[0] == b[0]) & (a[1] == b[1]) & (rise < floor)
        fits = (fits & is_in_range(rise, k)) | is_equal
        rise = tl.maximum(tl.where(is_equal, 0.0, rise), 1e-30)
        low, by_rise, by_k = cost_of_rise(rise, k, TILE.score)
        high, by_rise = constant(0, low), tl.where(is_equal, 0.0, by_rise)
    gap = (a[0] - b[0]) + (a[1] - b[1])
    by_k += by_rise * (gap * (2 * a[4])) * (gap * b[4])
    return fits, high, low, by_rise, by_k, b[6] * (2 * a[4])


@inline
def _exact_costs(
    x: tl.tuple, own: tl.tensor, y: tl.tuple, other: tl.tensor, k: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    xx, xy, yy, difference2 = _exact_products(x, own, y, other, TILE.points)
    xx, yy = tl.broadcast_to(xx, xy.shape), tl.broadcast_to(yy, xy.shape)
    rise = tl.where(difference2 == 0, 0.0, exact_rise((xx, xy, yy, difference2), k))
    cost, by_rise, by_k = cost_of_rise(rise, k, TILE.score)
    x_cosh, y_cosh = tl.sqrt(1 - k * xx), tl.sqrt(1 - k * yy)
    gap = (xx - yy) / (x_cosh + y_cosh)
    by_k += by_rise * (gap / x_cosh) * (gap / y_cosh) * 0.5
    return tl.full(xy.shape, 1, tl.int1), constant(0, xy), cost, by_rise, by_k, k * gap / x_cosh


@inline
def pair_costs(
    head: tl.tuple, own: tl.tensor, other: tl.tensor, OWN: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Returns (fits, high, low, by_rise, by_k, of_own). The own points are `head[OWN]`.

    The cost is high + low, where high is 0 unless the tile splits its costs. The slope of the rise
    in the own point x is `of_own` x - y in a fast tile, and `of_own` x + (x - y) in an exact one.
    """
    x, y, k = head[OWN], head[1 - OWN], head[3].to(TILE.dtype)
    if TILE.exact:
        found = _exact_costs(x, own, y, other, k, TILE)
    else:
        found = _fast_costs(x, own, y, other, k, head[4], TILE)
    return found


@inline
def through_rises(
    d_rise: tl.tensor,
    head: tl.tuple,
    own: tl.tensor,
    other: tl.tensor,
    OWN: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The own points' gradients, but for the multiple of each that `pair_costs` gives."""
    if TILE.exact:
        x = load_rows(head[OWN], own, TILE.points).to(tl.float64)
        y = load_rows(head[1 - OWN], other, TILE.points).to(tl.float64)
        found = total(d_rise[:, :, None] * (x[:, None, :] - y[None, :, :]), 1)
    else:
        found = weighted_sums(-d_rise, head[1 - OWN], other, TILE.points, TILE)
    return found


@inline
def open_pairs(head: tl.tuple, query: tl.tensor, key: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Which pairs take part, and their mask. Of `query` and `key`, one is a row and one a column.

    The centroid does not change with the scale of its weights, so dropout needs no factor.
    """
    is_open = (query < head[0][2]) & (key < head[1][2]) & (key <= query + head[6])
    bias = tl.full(is_open.shape, 0, TILE.dtype)
    if TILE.has_mask:
        mask, row_stride = head[5]
        loaded = tl.load(mask + query.to(tl.int64) * row_stride + key, is_open, other=0)
        bias = (loaded if loaded.dtype == tl.float64 else loaded.to(tl.float32)).to(TILE.dtype)
        is_open &= bias != NO_LOGIT
    if TILE.has_dropout:
        seed, least_kept, first = head[7]
        is_open &= is_kept(first + key.to(tl.int64) * head[0][2] + query, seed, least_kept)
    return is_open, bias


@inline
def has_any_pair(pairs: tl.tensor) -> tl.tensor:
    return largest(largest(pairs.to(tl.int32), 1), 0) > 0
