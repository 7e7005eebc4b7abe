"""`torch.cuda` for the stand-in, which describes itself as an H100."""

import contextlib
import time
from types import SimpleNamespace

import torch

from . import graphs
from .memory import GPU

_PROPERTIES = SimpleNamespace(
    name="a stand-in", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30
)


class Stream:
    device, cuda_stream = GPU, 0

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        graphs.wait("Stream.synchronize")


class _AnyStream(torch.Stream):
    """As torch's optimisers and its compiler ask for it."""

    def is_capturing(self):
        return graphs.capturing is not None


class Event:
    def __init__(self, enable_timing=False):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def synchronize(self):
        graphs.wait("Event.synchronize")

    def elapsed_time(self, end):
        return (end._time - self._time) * 1000


_streams = [Stream()]


@contextlib.contextmanager
def _on_stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


def _returning(value):
    return lambda *args, **kwargs: value


def install():
    # These look for a GPU as they are imported, and must not find half of one.
    import torch._dynamo
    import torch_geometric  # noqa: F401

    generator = torch.Generator(GPU)
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "get_device_properties": _PROPERTIES,
        "mem_get_info": (_PROPERTIES.total_memory,) * 2,
        "default_stream": _streams[0],
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "reset_peak_memory_stats"], None),
    }
    vars(torch.cuda).update(
        {name: _returning(answer) for name, answer in answers.items()},
        Stream=Stream,
        Event=Event,
        CUDAGraph=graphs.CUDAGraph,
        stream=_on_stream,
        current_stream=lambda device=None: _streams[-1],
        is_current_stream_capturing=lambda: graphs.capturing is not None,
        synchronize=lambda device=None: graphs.wait("synchronize"),
        empty_cache=lambda: graphs.wait("empty_cache"),
        default_generators=(generator,),
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
    )
    torch._C._cuda_getCurrentRawStream = _returning(0)
    torch.accelerator.current_accelerator = _returning(GPU)
    torch.accelerator.current_stream = _returning(
        _AnyStream(stream_id=0, device_index=0, device_type=1)
    )
