"""The whole model of Deng et al., "FMGNN: Fused Manifold Graph Neural Network" (2023)."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Generator, Tensor
from torch_geometric.nn.inits import reset

from fmgnn_fast.graph import Graph
from fmgnn_fast.limits import (
    DEFAULT_CURVATURES,
    as_curvatures,
    as_fraction,
    as_size,
    check_landmarks,
)
from fmgnn_fast.nn._base import InputSteps, check_features, first_rows
from fmgnn_fast.nn._conv import FMGNNConv
from fmgnn_fast.nn._dense import is_plain, is_plain_linear
from fmgnn_fast.nn._memo import is_recorded
from fmgnn_fast.nn._normalize import Edges, Normalizer
from fmgnn_fast.nn._readout import CoresetReadout
from fmgnn_fast.nn._state_norm import StateNorm
from fmgnn_fast.ops._linear import linear, suits_the_kernel
from fmgnn_fast.ops._readout import coreset_logits


class FMGNN(torch.nn.Module):
    """`FMGNNConv` layers with ReLU between them, a `CoresetReadout`, and a linear head.

    This is the model of Deng et al., "FMGNN: Fused Manifold Graph Neural Network" (2023). Its
    parts are `convs`, `readout` and `head`. Where neighbours differ, turn on `root_weight`,
    `residual` and `norm`, as Luo et al. (2024) do for a GCN. A layer after the first is then

        a = dropout(ReLU(norm(x)))        x ← x + Â fuse_tangent(W a) + R a

    Args:
        in_channels: the width of the features, or -1 to take it from the first input.
        hidden_channels: the width of a state in each manifold.
        num_layers: the number of `FMGNNConv` layers.
        out_channels: the number of classes. Without it there is no head.
        curvatures: as in `FMGNNConv`.
        learn_curvature: let each layer, and the readout, train curvatures of its own.
        coreset_size: as in `CoresetReadout`.
        attention: as in `CoresetReadout`.
        hops: as in `FMGNNConv`.
        self_weight: as in `FMGNNConv`.
        edge_attention: as in `FMGNNConv`.
        root_weight: as in `FMGNNConv`.
        residual: each layer after the first adds its input to its output.
        norm: `"batch"` or `"layer"` normalises each layer's result, in `norms`, to rows of about
            length 1, and in `head_norm` the distances that the head reads.
        merge_manifolds: all layers but the last give the mean over the manifolds. Their products
            and sums then cost what they do on one manifold.
        dropout: the rate on the features and after each ReLU, with one mask for all manifolds.
        input_dropout: another rate for the features.
        cached: as in `FMGNNConv`.

    Examples:
        >>> x, edge_index = torch.randn(3, 16), torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> model = nn.FMGNN(16, 8, num_layers=2, out_channels=7, coreset_size=10)
        >>> model(x, edge_index).shape
        torch.Size([3, 7])
    """

    residual = False
    input_dropout: float | None = None

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        curvatures: Sequence[float] | Tensor = DEFAULT_CURVATURES,
        learn_curvature: bool = False,
        coreset_size: int = 100,
        attention: str = "centered",
        hops: int = 1,
        self_weight: float = 0.0,
        edge_attention: bool = False,
        root_weight: bool = False,
        residual: bool = False,
        norm: str | None = None,
        merge_manifolds: bool = False,
        dropout: float = 0.0,
        input_dropout: float | None = None,
        cached: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.hidden_channels = as_size("hidden_channels", hidden_channels, "width")
        self.num_layers = as_size("num_layers", num_layers, "layers")
        if out_channels is not None:
            out_channels = as_size("out_channels", out_channels, "classes")
        self.out_channels = out_channels
        check_landmarks(coreset_size, hidden_channels)
        self.curvatures = as_curvatures(curvatures)
        self.dropout = as_fraction("dropout", dropout)
        if input_dropout is not None:
            self.input_dropout = as_fraction("input_dropout", input_dropout)
        self.residual, self.cached = residual, cached
        self.convs = torch.nn.ModuleList(
            FMGNNConv(
                width,
                hidden_channels,
                curvatures=curvatures,
                learn_curvature=learn_curvature,
                output="mean" if merge_manifolds and depth < num_layers - 1 else "stack",
                hops=hops,
                self_weight=self_weight,
                edge_attention=edge_attention,
                root_weight=root_weight,
            )
            for depth, width in enumerate([in_channels] + [hidden_channels] * (num_layers - 1))
        )
        self.readout = CoresetReadout(
            hidden_channels,
            coreset_size,
            curvatures=curvatures,
            learn_curvature=learn_curvature,
            attention=attention,
        )
        self.head = None if out_channels is None else torch.nn.Linear(coreset_size, out_channels)
        self.norms = self.head_norm = None
        if norm is not None:
            # Rows of length √d would lie beyond the reach of every curved manifold.
            self.norms = torch.nn.ModuleList(
                StateNorm(norm, hidden_channels, hidden_channels**-0.5) for _ in self.convs
            )
            # A node's distances differ little beside their mean, so a head learns slowly from them.
            self.head_norm = None if out_channels is None else StateNorm(norm, coreset_size)
        self._normalizer = Normalizer()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "norms"):  # it was pickled by an earlier release
            self.norms = self.head_norm = None

    def reset_parameters(self) -> None:
        for module in (*self.convs, self.readout, self.head, self.norms, self.head_norm):
            reset(module)
        self._normalizer = Normalizer()

    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        """The logits `[N, out_channels]` or, without a head, the embeddings `[N, coreset_size]`.

        Args:
            x: `[N, in_channels]`, dense or sparse CSR. Keep bag-of-words features sparse, so that
                dropout touches only the stored values.
            edge_index: as in `FMGNNConv`. A list has a sampled block for each hop of each layer,
                outermost first, and the result then has a row for each target of the last block.
            edge_weight: `[E]`, by default ones.
        """
        return self.read_out(self.states(x, edge_index, edge_weight))

    def states(
        self,
        x: Tensor,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        *,
        generator: Generator | None = None,
    ) -> Tensor:
        """The states `[N, M, hidden_channels]` after the last layer, which the readout takes.

        Args:
            x: as in `forward`.
            edge_index: as in `forward`.
            edge_weight: as in `forward`.
            generator: draws the seeds of dropout. By default torch's own does.

        Examples:
            >>> x, edge_index = torch.randn(3, 16), torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
            >>> model = nn.FMGNN(16, 8, 4, root_weight=True, residual=True, norm="batch")
            >>> model.states(x, edge_index).shape
            torch.Size([3, 3, 8])
        """
        check_features(x)
        graph = self._normalizer(x, edge_index, edge_weight, self.cached)
        for depth, edges in enumerate(self._by_layer(graph)):
            out = self._convolve(depth, self._normalized(depth - 1, x), edges, generator)
            if self.residual and depth:
                kept = first_rows(x, out.shape[0])
                out = out + (kept if x.dim() == out.dim() else kept.unsqueeze(1))
            x = out
        return self._normalized(len(self.convs) - 1, x)

    def _normalized(self, depth: int, x: Tensor) -> Tensor:
        return x if self.norms is None or depth < 0 else self.norms[depth](x)

    def _convolve(
        self, depth: int, x: Tensor, edges: Graph | Sequence[Graph], generator: Generator | None
    ) -> Tensor:
        conv, rate = self.convs[depth], self.dropout
        if not depth and self.input_dropout is not None:
            rate = self.input_dropout
        rate = rate if self.training else 0.0
        if is_plain(conv, FMGNNConv) and conv.training:
            return conv(x, edges, relu_first=depth > 0, dropout_first=rate, generator=generator)
        # A hook or a replaced layer gets the dropped input, and the mask is the same.
        return conv(InputSteps(False, rate, generator).applied_to(x), edges, relu_first=depth > 0)

    def read_out(self, states: Tensor) -> Tensor:
        """`classify(readout(states))`. On the CPU that is one op, which stores no embeddings.

        Examples:
            >>> model = nn.FMGNN(16, 8, num_layers=2, out_channels=7)
            >>> model.read_out(torch.randn(5, 3, 8)).shape
            torch.Size([5, 7])
        """
        readout, head = self.readout, self.head
        if head is None or not self._classifies_as_it_reads_out(states, head):
            return self.classify(readout(states))
        return coreset_logits(
            states, readout.coreset, readout.k, readout.attention, head.weight, head.bias
        )

    def classify(self, embedding: Tensor) -> Tensor:
        """The head's logits for the result of `readout` or, without a head, that result itself.

        Examples:
            >>> model = nn.FMGNN(16, 8, num_layers=2, out_channels=7, coreset_size=10)
            >>> model.classify(model.readout(torch.randn(5, 3, 8))).shape
            torch.Size([5, 7])
        """
        if self.head is None:
            return embedding
        if self.head_norm is not None:
            embedding = self.head_norm(embedding)
        if not (embedding.is_cpu and is_plain_linear(self.head)) or self.head.bias is None:
            return self.head(embedding)
        logits = linear(embedding, self.head.weight)
        return logits + self.head.bias.to(logits.dtype)

    def _classifies_as_it_reads_out(self, states: Tensor, head: torch.nn.Linear) -> bool:
        """Whether one op can stand for the readout and the head, so that no embedding is stored."""
        is_unchanged = (
            type(self) is FMGNN
            and "classify" not in self.__dict__
            and is_plain(self.readout, CoresetReadout)
            and is_plain_linear(head)
            and head.bias is not None
            and self.head_norm is None
        )
        if not is_unchanged or is_recorded():  # a recorded program may later run under autocast
            return False
        if torch.is_autocast_enabled("cpu"):  # whose dtype the logits must have
            has_dtype = states.dtype == torch.get_autocast_dtype("cpu")
        else:
            has_dtype = states.dtype == head.weight.dtype
        fits = head.weight.shape[1] == self.readout.coreset.shape[0]
        return has_dtype and fits and suits_the_kernel(states, head.weight)

    def _by_layer(self, graph: Graph | Sequence[Graph]) -> list[Graph | Sequence[Graph]]:
        if isinstance(graph, Graph):
            return [graph] * len(self.convs)
        hops = [cast(FMGNNConv, conv).hops for conv in self.convs]
        ends = list(itertools.accumulate(hops, initial=0))
        if len(graph) != ends[-1]:
            raise ValueError(f"the layers' {ends[-1]} hops need a block each, got {len(graph)}")
        return [graph[first:last] for first, last in itertools.pairwise(ends)]
