"""Train one small causal Transformer to look up parents in random trees: flat, and hyperbolic."""

import argparse
import time

import torch
import torch.nn.functional as F
from torch import nn

from fmgnn_fast import lorentz

WIDTH, HEADS, COLORS, BATCH = 64, 2, 8, 16


class FlatBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.join_heads = nn.Linear(WIDTH, WIDTH)
        wide = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH), *wide)

    def attend(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    def add(self, x, update):
        return x + update

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = self.add(x, self.join_heads(self.attend(*heads).transpose(1, 2).flatten(2)))
        return self.add(x, self.feed_forward(x))


class HyperbolicBlock(FlatBlock):
    """Any numbers are space coordinates, so the linear layers and the norms stay as they are."""

    def __init__(self):
        super().__init__()
        self.log_curvature = nn.Parameter(torch.full((HEADS, 1, 1), -2.0))
        self.log_scale = nn.Parameter(torch.full((HEADS, 1, 1), 1.0))
        self.gate = nn.Linear(WIDTH, 1)

    def attend(self, query, key, value):
        k, scale = -self.log_curvature.exp(), self.log_scale.exp()
        return lorentz.attention(
            query, key, value, k, score="distance", scale=scale, is_causal=True
        )

    def add(self, x, update):
        return lorentz.residual(x, update, -0.1, weight=F.softplus(self.gate(x)))


def random_trees(count):
    """A token has a node's name, its parent's name and a color. The parent's color is asked."""
    names, colors = torch.rand(count, nodes).argsort(), torch.randint(COLORS, (count, nodes))
    parents = (torch.rand(count, nodes) * torch.arange(nodes)).long()
    tokens = names, nodes + names.gather(1, parents), 2 * nodes + colors
    return torch.stack(tokens, -1), colors.gather(1, parents)


def train_and_score(block):
    torch.manual_seed(0)
    embedding = nn.Embedding(2 * nodes + COLORS, WIDTH)
    model = nn.Sequential(block(), block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, COLORS))
    optimizer = torch.optim.Adam([*embedding.parameters(), *model.parameters()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps)
    start = time.perf_counter()
    for _ in range(steps):
        tokens, answers = random_trees(BATCH)
        optimizer.zero_grad()
        F.cross_entropy(model(embedding(tokens).sum(2)).mT, answers).backward()
        optimizer.step()
        schedule.step()
    seconds, (tokens, answers) = time.perf_counter() - start, random_trees(256)
    with torch.no_grad():
        accuracy = (model(embedding(tokens).sum(2)).argmax(-1) == answers).float().mean()
    print(f"{block.__name__:15} {seconds:4.1f} s, accuracy on new trees {accuracy:.3f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--nodes", type=int, default=64, help="of a tree, which is one sequence")
parser.add_argument("--steps", type=int, default=500)
options = parser.parse_args()
nodes, steps = options.nodes, options.steps
for block in FlatBlock, HyperbolicBlock:
    train_and_score(block)
