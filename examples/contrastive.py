"""Match images with texts on the hyperboloid, by MERU's loss, and retrieve with `lorentz.knn`."""

import torch

from fmgnn_fast import lorentz


def meru_loss(images, texts, k, scale, entail_weight=0.2):
    # An image should lie inside the cone of its text, which is the more general of the two.
    outside = lorentz.exterior_angle(texts, images, k) - lorentz.half_aperture(texts, k)
    return lorentz.contrastive_loss(images, texts, k, scale) + entail_weight * outside.relu().mean()


# Two noisy views of the same topics stand in for the outputs of an image and a text backbone.
torch.manual_seed(0)
topics = torch.randn(768, 16)
views = [topics @ torch.randn(16, 32) / 16 + 0.02 * torch.randn(768, 32) for _ in range(2)]
heads = torch.nn.ModuleList(torch.nn.Linear(32, 16) for _ in views)
log_curv, log_scale = torch.nn.Parameter(torch.tensor(0.0)), torch.nn.Parameter(torch.tensor(2.7))
optimizer = torch.optim.Adam([*heads.parameters(), log_curv, log_scale], lr=0.01)


def encode(rows, k):
    return [lorentz.expmap0(head(x[rows]), k) for head, x in zip(heads, views, strict=True)]


for _ in range(60):
    k = -log_curv.exp()  # MERU's `curv` is the opposite of the curvature
    optimizer.zero_grad()
    meru_loss(*encode(slice(512), k), k, log_scale.exp()).backward()
    optimizer.step()

k = -log_curv.exp()
images, texts = encode(slice(512, None), k)
is_right = lorentz.knn(images, texts, 1, k).indices[:, 0] == torch.arange(256)
print(f"New images whose nearest text, of 256, is their own: {is_right.float().mean():.3f}")
