"""Build a layer of your own from the ops. This head scores a class by the distance to a prototype.

Its curvature is trained too, and may cross from the ball to the sphere.
"""

import torch
import torch.nn.functional as F

from fmgnn_fast import ops


class Prototypes(torch.nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.tangents = torch.nn.Parameter(0.1 * torch.randn(classes, width))
        self.k = torch.nn.Parameter(torch.tensor(-1.0))

    def forward(self, v):
        return -ops.cdist(ops.expmap0(v, self.k), ops.expmap0(self.tangents, self.k), self.k)


torch.manual_seed(0)
labels = torch.randint(10, (1500,))
features = 0.1 * torch.randn(10, 16)[labels] + 0.05 * torch.randn(1500, 16)
head = Prototypes(16, 10)
optimizer = torch.optim.Adam(head.parameters(), lr=0.02)

for _ in range(50):
    optimizer.zero_grad()
    F.cross_entropy(head(features[:1000]), labels[:1000]).backward()
    optimizer.step()

is_right = head(features[1000:]).argmax(1) == labels[1000:]
print(f"The curvature went from -1 to {head.k.item():.2f}.")
print(f"Accuracy on new points: {is_right.float().mean():.3f}")
