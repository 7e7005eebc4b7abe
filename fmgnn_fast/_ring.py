"""Takes each process's block of rows round a ring, while the processes work on them."""

from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor

from fmgnn_fast._peers import Peers, transports


def circulate(
    peers: Peers,
    block: Sequence[Tensor],
    at_home: Callable[[], None],
    visit: Callable[..., Tensor],
    join: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Returns the `join` of what all other processes make of this one's block.

    The next block travels during each call, and the joined results follow their block one step
    behind. So no process holds more than two blocks of others.

    Args:
        peers: two or more processes.
        block: tensors with a row for each of this process's rows.
        at_home: the work that needs no other process.
        visit: takes the tensors of another's block, and returns a row for each of their rows.
        join: merges two results for one block. It may overwrite the first.
    """
    steps = len(peers.rows)
    arriving, following = _Transfer(peers, block, 1), None
    at_home()
    for step in range(1, steps):
        block = arriving.wait()
        if step + 1 < steps:
            arriving = _Transfer(peers, block, step + 1)
        result = visit(*block)
        if following is not None:
            result = join(result, *following.wait())
        following = _Transfer(peers, [result], step + 1, first_tag=len(block))
    assert following is not None
    return following.wait()[0]


class _Transfer:
    """Sends tensors to the next process, and receives their like from the one before.

    Those belong to the block of the process that lies `steps` back.
    """

    def __init__(
        self, peers: Peers, tensors: Sequence[Tensor], steps: int, first_tag: int = 0
    ) -> None:
        assert peers.group is not None
        count, self.device = len(peers.rows), tensors[0].device
        # gloo sends only from the host's memory.
        carrier = "cpu" if transports(peers.group)[self.device.type] == "gloo" else self.device
        sent = [x.to(carrier).contiguous() for x in tensors]
        rows = peers.rows[(peers.rank - steps) % count]
        self.received = [x.new_empty(rows, *x.shape[1:]) for x in sent]
        ways = (dist.irecv, self.received, -1), (dist.isend, sent, 1)
        # One number stands in for an empty tensor, since NCCL's first call needs every process.
        self.moves = [
            dist.P2POp(
                move,
                x if x.numel() else x.new_zeros(1),
                group=peers.group,
                tag=tag,
                group_peer=(peers.rank + way) % count,
            )
            for move, moved, way in ways
            for tag, x in enumerate(moved, first_tag)
        ]
        self.works = dist.batch_isend_irecv(self.moves)

    def wait(self) -> list[Tensor]:
        while self.works:
            self.works.pop().wait()
        self.moves.clear()
        return [x.to(self.device) for x in self.received]
