"""Speed up a HypLL model by changing its imports."""

import torch
import torch.nn.functional as F
from hypll.manifolds.poincare_ball import Curvature
from hypll.tensors import TangentTensor

from fmgnn_fast.hypll import PoincareBall, nn  # were: hypll's PoincareBall, and hypll.nn
from fmgnn_fast.hypll.optim import RiemannianAdam  # was: hypll.optim

torch.manual_seed(0)
ball = PoincareBall(Curvature(requires_grad=True))
model = torch.nn.Sequential(nn.HLinear(20, 32, ball), nn.HReLU(ball), nn.HLinear(32, 2, ball))
optimizer = RiemannianAdam(model.parameters(), lr=0.01)
features = 0.1 * torch.randn(1000, 20)
labels = (features[:, 0] > 0).long()


def logits_of(x):
    return model(ball.expmap(TangentTensor(x, manifold=ball))).tensor


for _ in range(50):
    optimizer.zero_grad()
    F.cross_entropy(logits_of(features[:800]), labels[:800]).backward()
    optimizer.step()

is_right = logits_of(features[800:]).argmax(1) == labels[800:]
print(f"Accuracy on new points: {is_right.float().mean():.3f}")
