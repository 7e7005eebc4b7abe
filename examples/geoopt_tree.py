"""Speed up a geoopt model by changing two imports. This one embeds a binary tree in a ball."""

import geoopt
import torch
import torch.nn.functional as F

from fmgnn_fast.geoopt import PoincareBall  # was: from geoopt import PoincareBall
from fmgnn_fast.optim import RiemannianAdam  # was: from geoopt.optim import RiemannianAdam

torch.manual_seed(0)
ball = PoincareBall(c=1.0)
points = geoopt.ManifoldParameter(ball.expmap0(0.01 * torch.randn(255, 8)), ball)
optimizer = RiemannianAdam([points], lr=0.1)
children = torch.arange(1, 255)
parents = (children - 1) // 2

# A node's parent should lie nearer than all other nodes but the node itself and its children.
is_exempt = torch.eye(255, dtype=torch.bool)
is_exempt[parents, children] = True

for _ in range(200):
    distances = ball.dist(points[:, None], points[None])  # one kernel, with no [N, N, d]
    distances = distances.masked_fill(is_exempt, torch.inf)[children]
    optimizer.zero_grad()
    F.cross_entropy(-4 * distances, parents).backward()
    optimizer.step()

print(f"Nodes that find their parent: {(distances.argmin(1) == parents).float().mean():.3f}")
