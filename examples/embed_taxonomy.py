"""Embed a hierarchy in the hyperbolic plane, and compare it with the flat one."""

import torch

import fmgnn_fast

# Each pair is a child and its parent: "a" has the children "a.0" to "a.2", and so on.
pairs, level = [], ["a"]
for _ in range(4):
    born = [(f"{parent}.{number}", parent) for parent in level for number in range(3)]
    pairs, level = pairs + born, [child for child, _ in born]

embedding = fmgnn_fast.embed(pairs, "hierarchy", space="H2", epochs=50, held_out=False)
((points, k),) = embedding.factors
print(f"{len(points)} points at the curvature {k:g}")

nearest = embedding.nearest(3, torch.tensor([embedding.ids.index("a.1.2.0.1")])).indices[0]
print("Nearest to a.1.2.0.1:", [embedding.ids[row] for row in nearest])
print(f"Mean average precision in the flat plane: {embedding.scores['flat']['map']:.3f}")
print(f"In the hyperbolic plane: {embedding.scores['map']:.3f}")
