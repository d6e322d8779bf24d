"""Decoding passes that are replayed from graphs, since launching their kernels one by one takes most of their time."""

from __future__ import annotations

import functools
import logging
import sys
import threading
import warnings
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from ...compat.quantisers import all_stored_tensors
from ...compat.training import runs_under_autocast
from ...errors import Unsupported
from ...kernels.reference import is_close
from ...kernels.triton.backend import TritonBackend
from ...kernels.triton.common import HEAD_DIMS
from ...models.families import counts_padding, follows_length
from ...models.layers import Layer, head_dims, text_config
from ..passes import Pass, PassResult
from . import graphs
from .forward import ModelForward
from .patches import FEW_TOKENS
from .static import SIZES, Shape, StaticPass, padded_size

logger = logging.getLogger(__name__)

_MOST_GRAPHS = 128  # more than all shapes of one drafter


class GraphRunner:
    """Runs any pass: from a graph where it can, and otherwise eagerly. Threads take turns with the graphs."""

    def __init__(
        self,
        model: PreTrainedModel,
        layers: list[Layer],
        backend: TritonBackend,
        eager: ModelForward,
        recorder: graphs.CudaGraphs,
    ) -> None:
        self._backend, self._eager, self._recorder = backend, eager, recorder
        self._sources = sorted({layer.source for layer in layers if layer.source is not None})
        self._weights = [held.values() for one in model.modules() for held in (one._parameters, one._buffers) if held]
        self._addresses = self._current_addresses()
        self._graphs: dict[Shape, tuple[StaticPass, graphs.Replay]] = {}
        self._lock, self._largest = threading.Lock(), _largest_size(model, eager.device)
        self.is_on = True
        """It is switched off for good once a capture has failed."""

    @classmethod
    def of(
        cls, model: PreTrainedModel, layers: list[Layer], backend: TritonBackend, eager: ModelForward
    ) -> GraphRunner | None:
        """None for a model that is known not to have a static pass."""
        config, device = text_config(model.config), eager.device
        has_obstacle = (
            not head_dims(model) <= set(HEAD_DIMS)
            or any(layer.convolves or layer.is_chunked or layer.latent_dim for layer in layers)
            or counts_padding(config, sys.maxsize)
            or any(map(follows_length, model.modules()))
            or any(weight.device != device for weight in model.parameters())
            or runs_under_autocast(model, device.type)
        )
        recorder = None if has_obstacle else graphs.graphs_for(device)
        return None if recorder is None else cls(model, layers, backend, eager, recorder)

    def run(self, batch: Pass) -> PassResult:
        if not self.is_on or not _is_static(batch, self._largest):
            return self._eager.run(batch)
        with self._lock, self._recorder.in_turn():
            # A graph has the addresses of the weights built in, and a logits processor may have moved them.
            if (addresses := self._current_addresses()) != self._addresses:
                self._addresses, self._graphs = addresses, {}
                self._recorder.start_afresh()
            if (shape := Shape.of(batch)) in self._graphs:
                return self._replay(batch, shape)
            is_full = len(self._graphs) >= _MOST_GRAPHS
            return self._eager.run(batch) if is_full or not self.is_on else self._capture(batch, shape)

    def padded_sizes(self, most: int) -> Sequence[int]:
        return _padded_sizes(most, self._largest)

    def _current_addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in all_stored_tensors(self._weights)]

    def _replay(self, batch: Pass, shape: Shape) -> PassResult:
        static, replay = self._graphs[shape]
        static.load(batch)
        logits, *states = (result[: len(batch.tokens)].clone() for result in replay())
        return PassResult(logits, dict(zip(shape.tapped, states, strict=True)), {}, is_replayed=True)

    def _capture(self, batch: Pass, shape: Shape) -> PassResult:
        """Make a graph and compare it with the eager pass. That runs last, so its keys and values are the ones kept."""
        self._backend.n_stalls += 1
        replayed = None
        try:
            if not all(self._backend.attends_to(layer.buffers) for layer in batch.states[0].layers.values()):
                raise Unsupported("Triton's attention does not take all of the model's layers")
            static = StaticPass(self._eager, self._sources, shape)
            static.load(batch)
            with torch.inference_mode(False), torch.no_grad():  # a graph may be replayed outside inference mode
                with graphs.WithoutTheHost():
                    static.compute(*static.buffers)
                self._graphs[shape] = static, self._recorder.record(static.compute, static.buffers)
            replayed = self._replay(batch, shape)
        except Unsupported as reason:
            self._switch_off()
            logger.info("Passes are not captured: %s", reason)
        except Exception as error:  # compilers and drivers raise all kinds
            self._switch_off(f"a capture failed ({error!r})")
        expected = self._eager.run(batch)
        if replayed is not None and not _agree(replayed, expected):
            self._switch_off("a captured pass differs from the eager one")
        return expected

    def _switch_off(self, fault: str | None = None) -> None:
        self.is_on, self._graphs = False, {}
        if fault:
            warnings.warn(f"hf_specprefill runs without CUDA graphs, since {fault}", stacklevel=2)


def _largest_size(model: PreTrainedModel, device: torch.device) -> int:
    """torch's product over tokens that are grouped by expert waits for the host, except in bf16 on data-centre GPUs.

    A graph then has to gather each token's experts, which takes too much time and memory for more than a few tokens.
    """
    has_experts = any("has_gate" in vars(module) for module in model.modules())
    can_group = device.type == "cuda" and model.dtype == torch.bfloat16
    can_group = can_group and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return FEW_TOKENS if has_experts and not can_group else SIZES[-1]


@functools.cache
def _padded_sizes(most: int, largest: int) -> Sequence[int]:
    return [padded_size(size) if size <= largest else size for size in range(most + 1)]


def _is_static(batch: Pass, largest: int) -> bool:
    """Whether this is a small pass that asks for all its logits, in sequences whose layers have been allocated."""
    options = batch.options
    is_special = batch.is_prefill or batch.spec_tokens or options.observed or options.depth or options.taps_all
    is_small = len(batch.wanted) == len(batch.tokens) <= largest
    return options.logits and is_small and not is_special and all(segment.past for segment in batch.segments)


def _agree(actual: PassResult, expected: PassResult) -> bool:
    assert actual.logits is not None
    assert expected.logits is not None
    pairs = [(actual.logits, expected.logits)]
    pairs += [(actual.hidden_states[layer], states) for layer, states in expected.hidden_states.items()]
    # Products of another size round differently, and that adds up over the layers. fp32 may be multiplied in 19 bits.
    return all(is_close(ours, eager, max(8 * torch.finfo(eager.dtype).eps, 1e-2)) for ours, eager in pairs)
