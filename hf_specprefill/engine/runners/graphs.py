"""Recording a function of fixed buffers as a CUDA graph, which launches all of its kernels with one call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...errors import Unsupported

Replay = Callable[[], Sequence[Tensor]]
"""Runs the function on what its buffers now hold. The results are overwritten by the next replay of any graph."""

CAPTURE_LOCK = threading.RLock()
"""Held during a capture, and to draw random numbers on a device, which torch refuses while another thread captures."""

_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class WithoutTheHost(TorchDispatchMode):
    """Raises `Unsupported` where code would wait for its device, or copy from the host. No graph can hold either."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        reads = not _READS.isdisjoint(func.tags)
        if func is torch.ops.aten.index.Tensor:  # only a mask makes the shape of its result depend on values
            reads = any(index.dtype == torch.bool for index in tensors[1:])
        if reads:
            raise Unsupported(f"the model reads from its device in {func}")
        out = func(*args, **kwargs or {})
        tensors += [leaf for leaf in tree_leaves(out) if isinstance(leaf, Tensor)]
        is_new_data = func is torch.ops.aten.lift_fresh.default and (out.ndim > 0 or not out.is_cpu)
        if is_new_data or len({tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}) > 1:
            raise Unsupported(f"the model copies between the host and its device in {func}")
        return out


class CudaGraphs:
    """The graphs of one device. They share their scratch memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._capturing, self._latest = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """For loading buffers, replaying and copying the results, which must wait for the same on another stream."""
        with torch.cuda.device(self._device):
            if (stream := torch.cuda.current_stream()) != self._latest:
                stream.wait_stream(self._latest)
                self._latest = stream
            yield

    def start_afresh(self) -> None:
        """All graphs have been dropped, and with the last of them the pool of memory that they shared."""
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, function: Callable[..., Sequence[Tensor]], buffers: Sequence[Tensor]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        self._capturing.wait_stream(torch.cuda.current_stream())
        with CAPTURE_LOCK, torch.cuda.stream(self._capturing):
            function(*buffers)  # libraries set themselves up when they first meet a stream
            torch.cuda.synchronize()
            try:
                with _capture(graph, self._pool):
                    results = function(*buffers)
            except Exception:
                # A capture that fails leaves torch's generator refusing to draw, until another one has ended well.
                with suppress(RuntimeError), _capture(torch.cuda.CUDAGraph(), None):
                    buffers[0].add_(0)
                raise

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return results

        return replay


@contextmanager
def _capture(graph: Any, pool: Any) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this neither collects garbage nor empties the allocator, which can take a second.

    cuBLAS's workspace is dropped before and after, so that the graph's own lies in its pool. `torch.compile` frees
    every workspace that torch knows of whenever it records.
    """
    torch._C._cuda_clearCublasWorkspaces()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        graph.capture_end()


def graphs_for(device: torch.device) -> CudaGraphs | None:
    return CudaGraphs(device) if device.type == "cuda" else None
