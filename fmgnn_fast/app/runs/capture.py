"""A training step as a CUDA graph, so that the host makes one launch in place of hundreds."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor

# The first call compiles kernels and makes the optimiser's state. The second warms up the stream
# of the capture, and is captured. The third is compared, so that a value frozen by then shows.
_CAPTURED_CALL, _COMPARED_CALL = 2, 3
# The difference allowed in each tensor, as a share of the step's change to it. Torch's own kernels
# do not all repeat their bits.
_TOLERANCE = 1e-2


class CapturedStep:
    """Calls `step`: on a GPU, from the third call on, by replaying a graph of it.

    A replay repeats the step's work on the same memory, and runs none of its Python. So the step
    must not wait for the device or change anything on the host, and what differs between calls
    must lie in tensors that are changed in place. If the capture fails, or its first replay differs
    from an eager step, this warns and goes on eagerly with the same result.

    Args:
        step: returns one tensor, such as the loss.
        state: lists every tensor that the step changes and that outlives it.
        generators: those that the step draws from, besides the device's default one.
    """

    def __init__(
        self,
        step: Callable[[], Tensor],
        state: Callable[[], Iterable[Tensor]],
        device: torch.device,
        generators: Sequence[Generator] = (),
    ) -> None:
        self._step, self._list_state, self._device = step, state, device
        self._generators = list(generators)
        self._calls, self.has_failed = 0, False
        self._graph: _Graph | None = None

    def __call__(self) -> Tensor:
        self._calls += 1
        if self._calls == _CAPTURED_CALL and self._device.type == "cuda":
            with torch.cuda.device(self._device):
                return self._run_and_capture()
        if self._graph is None:
            return self._step()
        if self._calls == _COMPARED_CALL:
            with torch.cuda.device(self._device):
                return self._run_and_compare(self._graph)
        return self._graph.replay()

    def _run_and_capture(self) -> Tensor:
        with _on_side_stream():
            torch.cuda.empty_cache()
            reserved = torch.cuda.memory_reserved()
            result = self._step()
            state = list(self._list_state())  # the comparison takes two copies
            needed = torch.cuda.memory_reserved() - reserved + sum(x.nbytes for x in state)
            gc.collect()  # an old graph that was collected during the capture would break it
            torch.cuda.empty_cache()
            # The graph keeps its memory, and eager passes need theirs beside it. A step so large
            # that this is short spends its time in its kernels, and has no use for a graph.
            if 3 * needed > torch.cuda.mem_get_info()[0]:
                return result
            try:
                graph, captured = self._capture(self._step)
                self._graph = _Graph(graph, captured, state)
            except RuntimeError as error:
                # A broken capture leaves torch's generators unusable until another one ends.
                self._capture(result.clone)
                cause = str(error.__context__ or error).strip().partition("\n")[0]
                self._give_up(f"could not be captured as a CUDA graph ({cause})")
        return result

    def _capture(self, step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        for generator in self._generators:
            graph.register_generator_state(generator)
        graph.capture_begin(capture_error_mode="thread_local")  # other threads may use the GPU
        try:
            return graph, step()
        finally:
            graph.capture_end()

    def _run_and_compare(self, graph: "_Graph") -> Tensor:
        """Takes one step both ways from the same state. The eager one runs last, and counts."""
        generators = [torch.cuda.default_generators[torch.cuda.current_device()], *self._generators]
        draws = [generator.get_state() for generator in generators]
        state = [x.detach() for x in graph.state]
        before = [x.clone() for x in state]
        replayed = [graph.replay(), *(x.clone() for x in state)]
        for x, saved in zip(state, before, strict=True):
            x.copy_(saved)
        for generator, saved in zip(generators, draws, strict=True):
            generator.set_state(saved)
        result = self._step()
        starts, ends = [torch.zeros_like(result), *before], [result, *self._list_state()]
        if len(ends) != len(starts) or torch.stack([*map(_differs, starts, ends, replayed)]).any():
            self._give_up("gave another result as a CUDA graph")
        return result

    def _give_up(self, problem: str) -> None:
        self._graph, self.has_failed = None, True
        _warn_once(problem)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    result: Tensor
    state: list[Tensor]

    def replay(self) -> Tensor:
        self.graph.replay()
        torch.autograd.graph.increment_version(self.state)  # for whatever is cached by version
        return self.result.clone()


@torch.no_grad()
def _differs(before: Tensor, eager: Tensor, replayed: Tensor) -> Tensor:
    """Whether a replay missed the eager result. A NaN in both is divergence, and no difference."""
    if not eager.is_floating_point():
        return (eager != replayed).any()
    error, change = ((eager - other).double().norm() for other in (replayed, before))
    return (error > _TOLERANCE * change) | (error.isnan() & change.isfinite())


@contextlib.contextmanager
def _on_side_stream() -> Iterator[None]:
    """Runs the block on another stream, since CUDA cannot capture the default one."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@functools.cache
def _warn_once(problem: str) -> None:
    message = f"the training step {problem}, so it goes on without one, more slowly"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
