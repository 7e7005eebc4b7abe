"""The readout's attention is a row op too. Its vectors are a node's M rows of distances D, and its
result is the mean of the rows of softmax(temperature D Dᵀ) D.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

import triton.language as tl

from ..language import constant, inline, plus_scaled, repeated, scaled


@inline
def _softmax(logits: tl.tuple, TEMPERATURE: tl.constexpr) -> tl.tuple:
    top = logits[0]
    for n in tl.static_range(1, len(logits)):
        top = tl.maximum(top, logits[n])
    weights, norm = (), constant(0, top)
    for n in tl.static_range(len(logits)):
        weights += (tl.exp((logits[n] - top) * TEMPERATURE),)
        norm += weights[n]
    return scaled(weights, 1 / norm)


@inline
def attend(gram: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    out = repeated(constant(0, gram[0][0]), SHAPE.from_x)
    for m in tl.static_range(SHAPE.from_x):
        weights = _softmax(gram[m], SHAPE.temperature)
        out = plus_scaled(out, weights, constant(1 / SHAPE.from_x, out[0]))
    return (out,)


@inline
def attend_back(gram: tl.tuple, params: tl.tuple, d_out: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    d_gram = ()
    for m in tl.static_range(SHAPE.from_x):
        weights, row = _softmax(gram[m], SHAPE.temperature), ()
        for n in tl.static_range(SHAPE.from_x):
            # Differences first: a saturated softmax then has no cancellation.
            lead = constant(0, weights[n])
            for j in tl.static_range(SHAPE.from_x):
                lead += weights[j] * (d_out[0][n] - d_out[0][j])
            row += (weights[n] * lead * (SHAPE.temperature / SHAPE.from_x),)
        d_gram += (row,)
    return attend(gram, params, SHAPE), d_gram, ()
