"""Embed a binary tree in a ball, with the points and Adam's state divided among processes.

    torchrun --nproc-per-node 2 examples/sharded_tree.py --checkpoint tree

Run it again with another number of processes, and it goes on from the checkpoint.
"""

import argparse
from pathlib import Path

import geoopt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from fmgnn_fast.geoopt import PoincareBall
from fmgnn_fast.optim import RiemannianAdam  # geoopt's would take the shards for flat

NODES = 127


class Tree(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # `fully_shard` takes no 0-dim parameter, so the curvature has the shape [1].
        self.ball = PoincareBall(c=torch.ones(1))
        start = self.ball.expmap0(0.01 * torch.randn(NODES, 8))
        self.points = geoopt.ManifoldParameter(start, self.ball)

    def forward(self, nodes):
        """The distances from these nodes to all others but their children."""
        others = torch.arange(NODES, device=nodes.device)
        is_exempt = (others == nodes[:, None]) | ((others - 1) // 2 == nodes[:, None])
        return self.ball.cdist(self.points[nodes], self.points).masked_fill(is_exempt, torch.inf)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--checkpoint", type=Path, help="a folder that every process can reach")
options = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.device_count() > 1:
    torch.cuda.set_device(device := torch.device("cuda", dist.get_node_local_rank()))
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, count = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = fully_shard(Tree().to(device), mesh=dist.init_device_mesh(device.type, (count,)))
optimizer = RiemannianAdam(model.parameters(), lr=0.1)  # after `fully_shard`, on the shards


def state():
    of_model, of_optimizer = get_state_dict(model, optimizer)
    return {"model_state_dict": of_model, "optim_state_dict": of_optimizer}


if options.checkpoint and options.checkpoint.exists():
    checkpoint.load(loaded := state(), checkpoint_id=options.checkpoint)
    set_state_dict(model, optimizer, **loaded)

children = torch.arange(1, NODES, device=device)[rank::count]
parents = (children - 1) // 2
for _ in range(options.steps):
    distances = model(children)
    # FSDP2 averages over the processes, which may have different numbers of nodes.
    loss = F.cross_entropy(-4 * distances, parents, reduction="sum") * count / (NODES - 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if options.checkpoint:
    checkpoint.save(state(), checkpoint_id=options.checkpoint)

dist.all_reduce(found := (distances.argmin(1) == parents).sum())
if rank == 0:
    print(f"Nodes that find their parent: {found / (NODES - 1):.3f}")
dist.destroy_process_group()
