"""The shapes and arguments that several families of ops share."""

from .arguments import Argument, Choice, Curvatures, EdgeWeights, Indices, Number, Offsets, Vectors

# The shapes of a vector for each row, and of a number for each row.
VECTOR, NUMBER = "rows width", "rows"

ROWS = Vectors(VECTOR)
LORENTZ_POINTS = Vectors(VECTOR, on_hyperboloid=True)
K = Curvatures("1")
K_OR_EUCLIDEAN = Curvatures("1", optional=True)
MANIFOLD = Choice(("stereographic", "lorentz"))
FRACTION = Number(0.0, 1.0, example=0.3)


def graph_arrays(sources: str, *, trained: bool) -> dict[str, Argument]:
    """The CSR of each row's incoming edges, then that of each source's outgoing ones.

    Only the backward pass reads the second. `trained` weights have a gradient. With an `order`,
    which Triton does not take, segment i is that of row `order[i]`. If there are as many sources
    as rows, that holds for the second CSR too.
    """
    return {
        "weights": EdgeWeights("edges", differentiable=trained),
        "offsets": Offsets("rows+1", "int64", into="edges"),
        "neighbors": Indices("edges", "int32", into=sources),
        "out_weights": EdgeWeights("edges", differentiable=False, backward_only=True),
        "out_offsets": Offsets(f"{sources}+1", "int64", into="edges", backward_only=True),
        "out_neighbors": Indices("edges", "int32", into="rows", backward_only=True),
        "order": Indices("rows", "int32", into="rows", optional=True),
    }
