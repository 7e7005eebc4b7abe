"""GIL (Zhu et al. 2020): attention in the ball and in flat space, side by side.

A node's state is one row: its tangent vector in the ball, then its flat vector. docs/rivals.md has
the formulas, and says where they depart from the authors' code.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import Graph, ops
from fmgnn_fast.app.train.randomness import Dropout
from fmgnn_fast.app.train.rivals.layers import BALL, GAT, Step, edge_softmax
from fmgnn_fast.app.train.settings import Settings

_HEADS = 8
_GAIN = math.sqrt(2)  # of the first weights in the ball
# The authors drop what the ball contributes at 0.8 and 0.9, where their dropout is 0.5 and 0.6.
_BALL_DROPOUT_FACTOR, _MOST_BALL_DROPOUT = 1.5, 0.9
_TINY = 1e-12


class GIL(torch.nn.Module):
    def __init__(self, settings: Settings, width: int, classes: int | None, drop: Dropout) -> None:
        super().__init__()
        hidden, fused = settings.hidden, settings.layers - bool(classes)
        outputs = [None] * fused + ([classes] if classes else [])
        self.convs = torch.nn.ModuleList(
            _Branches(hidden if depth else width, hidden, last, drop, is_first=not depth)
            for depth, last in enumerate(outputs)
        )
        self.fusions = torch.nn.ModuleList(_Fusion(drop) for _ in range(fused))
        self.decoder = _Classes(hidden, classes, drop) if classes else LinkDecoder(settings, drop)

    def steps(self) -> tuple[list[Step], list[Step]]:
        """The steps from the inputs to the embeddings, and those from there to the logits."""
        body: list[Step] = []
        for conv, fusion in zip(self.convs, self.fusions, strict=False):
            assert isinstance(conv, _Branches)
            body += [conv.transform, conv, fusion]
        if isinstance(self.decoder, LinkDecoder):
            return body, []
        last = self.convs[-1]
        assert isinstance(last, _Branches)
        head: list[Step] = [last.transform, last, self.decoder]
        return (body, head) if body else (head, [])


class _Attention(GAT):
    """A GAT with one more bias, before the attention."""

    def __init__(self, in_channels: int, out_channels: int, drop: Dropout, heads: int) -> None:
        super().__init__(in_channels, out_channels, drop, heads)
        self.shift = torch.nn.Parameter(torch.zeros(out_channels))

    def transform(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        return super().transform(self.dropout(x)) + self.shift

    def _dropped(self, shares: Tensor) -> Tensor:
        return self.dropout(shares)


class _BallAttention(_Attention):
    """Drops entries of its weights, and scales its logits by the distances along the edges."""

    def __init__(self, in_channels: int, out_channels: int, drop: Dropout, heads: int) -> None:
        super().__init__(in_channels, out_channels, drop, heads)
        self.lin.weight.detach().mul_(_GAIN)

    def transform(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        points = ops.expmap0(self.product(x, self.dropout(self.lin.weight)), BALL)
        return ops.logmap0(ops.mobius_add(points, ops.expmap0(self.shift, BALL), BALL), BALL)

    def _logits(self, start: Tensor, graph: Graph, ends: Tensor) -> Tensor:
        distances = _distances(ops.expmap0(start, BALL), ends, BALL)
        # A positive factor passes through the leaky ReLU.
        return edge_softmax(distances[:, None], graph, ends) * super()._logits(start, graph, ends)


class _Branches(_Attention):
    """Both branches of a layer: it is the flat one, and holds the ball's.

    With `classes`, the flat branch gives logits.
    """

    def __init__(
        self, inputs: int, hidden: int, classes: int | None, drop: Dropout, is_first: bool
    ) -> None:
        heads = math.gcd(hidden, _HEADS)
        super().__init__(inputs, classes or hidden, drop, 1 if classes else heads)
        self.ball, self._is_first = _BallAttention(inputs, hidden, drop, heads), is_first

    def transform(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        curved, flat = (x, x) if self._is_first else x.chunk(2, 1)
        return torch.cat([self.ball.transform(curved), super().transform(flat)], 1)

    def hop(self, state: Tensor, start: Tensor, graph: Graph) -> Tensor:
        curved, flat = start.split([self.ball.out_channels, self.out_channels], 1)
        curved = self.ball.add_offset(self.ball.hop(curved, curved, graph))
        flat = self.add_offset(super().hop(flat, flat, graph))
        return torch.cat([curved, flat], 1)


class _Fusion(torch.nn.Module):
    """Activates both branches, and moves each toward the other, the more the farther apart."""

    def __init__(self, drop: Dropout) -> None:
        super().__init__()
        self.dropout = drop
        self.to_ball = torch.nn.Parameter(torch.zeros(()))
        self.to_flat = torch.nn.Parameter(torch.zeros(()))

    def forward(self, state: Tensor) -> Tensor:
        curved, flat = F.elu(state).chunk(2, 1)
        point, guest = ops.expmap0(curved, BALL), ops.expmap0(flat, BALL)
        pull = self.to_ball * ops.dist(point, guest, BALL)[:, None]
        step = ops.project(self.dropout(ops.expmap0(pull * ops.logmap0(guest, BALL), BALL)), BALL)
        curved = ops.logmap0(ops.mobius_add(point, step, BALL), BALL)
        pull = self.to_flat * (curved - flat).square().sum(1, keepdim=True)
        return torch.cat([curved, flat + _ball_dropout(self.dropout, pull * curved)], 1)


class _Mixture(torch.nn.Module):
    """Weighs what the two branches say, for each row by itself."""

    def __init__(self, curved: int, flat: int, drop: Dropout) -> None:
        super().__init__()
        self.dropout = drop
        self.gates = torch.nn.ModuleList(torch.nn.Linear(n, 1, bias=False) for n in (curved, flat))

    def gate_logits(self, curved: Tensor, flat: Tensor) -> Tensor:
        return torch.cat([self.gates[0](curved), self.gates[1](flat)], 1)


class _Planes(torch.nn.Module):
    """Signed distances to a hyperplane of the ball for each class, each with a scale of its own."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.anchors = torch.nn.Parameter(torch.empty(classes, width).normal_() / 4)
        self.normals = torch.nn.Parameter(F.normalize(torch.empty(classes, width).normal_()))
        self.log_scales = torch.nn.Parameter(torch.zeros(classes))

    def forward(self, points: Tensor) -> Tensor:
        anchors = ops.expmap0(self.anchors, BALL)
        return ops.dist2plane(points, anchors, self.normals, BALL) * self.log_scales.exp()


class _Classes(_Mixture):
    def __init__(self, hidden: int, classes: int, drop: Dropout) -> None:
        super().__init__(hidden, classes, drop)
        self.widths = [hidden, classes]
        self.planes = _Planes(hidden, classes)

    def forward(self, state: Tensor) -> Tensor:
        curved, flat = state.split(self.widths, 1)
        curved = F.elu(curved)
        of_ball, of_flat = self.gate_logits(curved, flat).sigmoid().chunk(2, 1)
        of_ball, of_flat = _ball_dropout(self.dropout, of_ball), self.dropout(of_flat)
        mixed = of_ball * self.planes(ops.expmap0(curved, BALL)) + of_flat * flat
        return mixed / (of_ball + of_flat).clamp_min(_TINY)


class LinkDecoder(_Mixture):
    """A mixture of two Fermi-Dirac probabilities, by the distance in each half of the state."""

    def __init__(self, settings: Settings, drop: Dropout) -> None:
        super().__init__(settings.hidden, settings.hidden, drop)
        self.widths = [settings.hidden, settings.hidden, 2]
        self.radius, self.temperature = settings.radius, settings.temperature

    def points(self, embeddings: Tensor) -> Tensor:
        """Appends to each embedding the node's share in the logits of the two branches' weights."""
        return torch.cat([embeddings, self.gate_logits(*embeddings.chunk(2, 1))], 1)

    def forward(self, points: Tensor, pairs: Tensor) -> Tensor:
        """The logits `[P]` of `pairs [2, P]`."""
        *halves, gates = points.split(self.widths, 1)
        distances = torch.stack([_distances(half, pairs, None) for half in halves])
        return self._mixed(distances, (gates[pairs[0]] + gates[pairs[1]]).T)

    def all_logits(self, sources: Tensor, points: Tensor) -> Tensor:
        """The logits `[S, N]` of links from each of some points to each of all."""
        (*ours, own), (*theirs, gates) = (rows.split(self.widths, 1) for rows in (sources, points))
        distances = torch.stack(list(map(ops.cdist, ours, theirs)))
        return self._mixed(distances, own.T[:, :, None] + gates.T[:, None])

    def _mixed(self, distances: Tensor, gates: Tensor) -> Tensor:
        """`log P - log(1 - P)`, in which the weights' sum cancels. The branches are on axis 0."""
        logits, weights = (self.radius - distances) / self.temperature, F.logsigmoid(gates)
        link, none = (torch.logaddexp(*weights + F.logsigmoid(z)) for z in (logits, -logits))
        return link - none


def _distances(points: Tensor, pairs: Tensor, k: float | None) -> Tensor:
    # The root has no gradient at 0, where each self-loop is.
    return ops.pair_sqdist(points, pairs, k).clamp_min(_TINY).sqrt()


def _ball_dropout(dropout: Dropout, x: Tensor) -> Tensor:
    return dropout(x, min(_BALL_DROPOUT_FACTOR * dropout.share, _MOST_BALL_DROPOUT))
