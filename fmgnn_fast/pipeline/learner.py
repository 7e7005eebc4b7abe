"""A network, its optimizers and its graph: one step, or one score, over all processes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Data

from fmgnn_fast.data.sampling import Sampler, WeightedLoader, blocks
from fmgnn_fast.pipeline import inference, ranks
from fmgnn_fast.pipeline.network import Network
from fmgnn_fast.pipeline.tasks import Examples, Task

# The default weight decay is a fixed Gaussian prior, so it counts for less the more data there is.
_PRIOR = 0.5


class Score(NamedTuple):
    value: float
    loss: float


class Learner:
    def __init__(self, network: Network, task: Task) -> None:
        self.network, self.task = network, task
        settings, data, device = network.settings, task.data, network.device
        self._loader: WeightedLoader | None = None
        if settings.batch_size:
            sampler = Sampler(data.topology, settings.neighbors, settings.depth)
            self._loader = WeightedLoader(Data(num_nodes=data.num_nodes), sampler)
        else:
            inputs = data.inputs(torch.arange(data.num_nodes)).to(device)
            self._whole = inputs, [data.topology.normalized().to(device)] * settings.depth

        decay = _PRIOR / task.train_size if settings.weight_decay is None else settings.weight_decay
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.Adam(network.gnn.parameters(), settings.lr, weight_decay=decay, fused=True)
        ]
        if network.features is None:
            # A batch touches few rows of the table. NCCL cannot add sparse gradients.
            table, over_nccl = network.embedding, ranks.count() > 1 and device.type == "cuda"
            table.sparse = bool(settings.batch_size) and not over_nccl
            self.optimizers.append(
                torch.optim.SparseAdam(table.parameters(), settings.lr)
                if table.sparse
                else torch.optim.Adam(table.parameters(), settings.lr, fused=True)
            )
        self._shared = DistributedDataParallel(network) if ranks.count() > 1 else network

    def backward(self, batch: Examples, salt: int) -> Tensor:
        """Leaves in every process the gradient of the whole batch's mean loss, and estimates it."""
        torch.manual_seed(salt + ranks.rank())  # for dropout
        self.network.train()
        own = batch.take(slice(ranks.rank(), None, ranks.count()))
        # A process with no example still takes part in the sum.
        taken = own if own.size else batch.take(slice(1))
        logits = self._logits(self._shared, taken, salt)
        losses = self.task.losses(logits, torch.from_numpy(taken.answers).to(logits.device))
        # DistributedDataParallel takes the mean over the processes, whose shares may differ.
        (losses[: own.size].sum() * (ranks.count() / batch.size)).backward()
        return losses.detach().mean()

    def step(self, batch: Examples, salt: int) -> Tensor:
        loss = self.backward(batch, salt)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    @torch.no_grad()
    def validate(self) -> Score:
        """The same in every process. With mini-batches it is taken on one fixed sample."""
        self.network.eval()
        val, parts = self.task.val, []
        size = -(-min(self.network.settings.batch_size or val.size, val.size) // ranks.count())
        for first in range(ranks.rank() * size, val.size, ranks.count() * size):
            own = val.take(slice(first, first + size))
            parts.append((self._logits(self.network, own, salt=0).cpu(), own.answers))
        logits, answers = zip(*(part for own in ranks.gather(parts) for part in own), strict=True)
        return self._score(torch.cat(logits), np.concatenate(answers))

    @torch.no_grad()
    def exact_score(self, examples: Examples) -> Score:
        """With every edge, in this process alone."""
        self.network.eval()
        if self._loader is None:
            return self._score(self._logits(self.network, examples, 0).cpu(), examples.answers)
        nodes, rows = distinct(examples.nodes)
        out = torch.cat(list(inference.outputs(self.network, self.task.data, nodes)))
        return self._score(self.task.logits(out, rows.to(out.device)).cpu(), examples.answers)

    def _logits(self, module: torch.nn.Module, examples: Examples, salt: int) -> Tensor:
        device = self.network.device
        if self._loader is None:
            out, rows = module(*self._whole), torch.from_numpy(examples.nodes)
        else:
            seeds, rows = distinct(examples.nodes)
            self._loader.node_sampler.salt = salt
            batch = self._loader(torch.from_numpy(seeds))
            out = module(self.task.data.inputs(batch.n_id).to(device), blocks(batch, device))
        return self.task.logits(out, rows.to(device))

    def _score(self, logits: Tensor, answers: np.ndarray) -> Score:
        check_finite(logits)
        truth = torch.from_numpy(answers)
        return Score(self.task.score(logits, truth), float(self.task.losses(logits, truth).mean()))


def distinct(nodes: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Each node once, and where each of the given ones is among those."""
    unique, places = np.unique(nodes, return_inverse=True)
    return unique.astype(np.int64), torch.from_numpy(places.reshape(nodes.shape))


def check_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise FloatingPointError("training diverged: try a lower learning rate")
