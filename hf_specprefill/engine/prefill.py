"""Reading prompts, without reading again what a kept state or another prompt of the same batch already holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, zip_longest

import numpy as np
import torch
from torch import Tensor

from ..kernels.reference import is_close
from ..models.families import rotary_regime
from .cache.prefixes import PrefixCache, WeightsVersion
from .cache.state import SequenceState, common_length, pack_tokens
from .engine import Engine
from .passes import HiddenSpan, Pass, PassOptions, PassResult

_WORTH_A_PASS = 16  # shared tokens for which a prompt waits until another of its batch has been read
_SNAPSHOT_INTERVAL = 1024  # tokens
_REWRITTEN = (
    8  # the last tokens of a prompt, which a chat template may write differently once the turn has been answered
)


@dataclass
class Prompt:
    """Tokens to read. Unless `state` is given, they start a sequence. The fields from `state` on are filled in."""

    tokens: Sequence[int]
    positions: Sequence[int]
    spec_token: bool = False
    """Whether a spec token follows the last token."""
    state: SequenceState = field(default_factory=SequenceState)
    n_reused: int = 0
    snapshots: Sequence[int] = ()
    """The lengths at which its recurrent state is kept for later prompts."""
    result: PassResult = field(init=False)
    """For the last token, and then for the spec token."""

    @cached_property
    def token_keys(self) -> np.ndarray:
        return pack_tokens(self.tokens, self.positions)

    @cached_property
    def n_positions(self) -> int:
        """One more than the largest position id."""
        return int(self.token_keys.max() >> 32) + 1


class _StaleState(Exception):
    """A reused token did not come out as it had before."""


class Prefill:
    """Reads some prompts, and holds their states until `close` gives them to the prefix cache.

    `room` is the number of further tokens for which the states have room from the start. `reader` is shown the
    tapped hidden states of every token that is read, apart from each prompt's last.
    """

    def __init__(
        self,
        engine: Engine,
        prefixes: PrefixCache | None,
        prompts: Sequence[Prompt],
        options: PassOptions | None = None,
        *,
        room: int = 0,
        chunk_size: int | None = None,
        reader: Callable[[HiddenSpan], None] | None = None,
    ) -> None:
        self._engine, self._prompts = engine, prompts
        self._options = replace(options or PassOptions(), taps_all=reader is not None)
        self._room, self._chunk_size, self._reader = room, chunk_size, reader
        continues = any(prompt.state.length for prompt in prompts)
        self._prefixes = prefixes if prefixes and prefixes.limit and not engine.is_watched and not continues else None
        longest = max(prompt.n_positions for prompt in prompts)
        self._variant = self._options.depth, rotary_regime(engine.config, longest)

    def run(self) -> None:
        """Fill in the prompts. After an error, there is nothing left to close."""
        try:
            self._run()
        except BaseException:
            self.close()
            raise

    def _run(self) -> None:
        if self._prefixes is None:
            for prompt in self._prompts:
                prompt.state.reserve(prompt.state.length + len(prompt.tokens) + self._room)
            return self._read(self._prompts)
        try:
            return self._read_with_reuse(self._prefixes)
        except _StaleState:
            self._engine.weights.forget()
        except torch.OutOfMemoryError:
            if not self._prefixes.nbytes:
                raise
            self._prefixes.clear()
        self.close(keep=False)
        version = self._version()
        for prompt in self._prompts:
            prompt.state, prompt.n_reused = self._acquire(prompt, prompt.token_keys[:0], version), 0
        self._read(self._prompts)

    def close(self, *, keep: bool = True) -> None:
        """Give the states to the prefix cache. They may be used further only if they are not to be kept."""
        if self._prefixes is None:
            return
        self._prefixes.release([prompt.state for prompt in self._prompts], keep=keep)

    @property
    def will_keep(self) -> bool:
        """Whether the prefix cache has room for all the states."""
        return self._prefixes is not None and self._prefixes.has_room_for([prompt.state for prompt in self._prompts])

    def _version(self) -> WeightsVersion:
        return self._engine.weights.version()

    def _acquire(self, prompt: Prompt, token_keys: np.ndarray, version: WeightsVersion) -> SequenceState:
        assert self._prefixes is not None
        return self._prefixes.acquire(token_keys, version, self._variant, len(prompt.tokens) + self._room)

    def _read_with_reuse(self, prefixes: PrefixCache) -> None:
        version, waiting = self._version(), list(self._prompts)
        while waiting:
            # A prompt that shares enough with one of this round waits for the next, and then finds it in the cache.
            reading, later, texts = list[Prompt](), list[Prompt](), list[bytes]()
            for prompt in waiting:
                is_shared = _starts_any(texts, prompt.token_keys, _WORTH_A_PASS)
                if is_shared and _starts_any(
                    texts,
                    prompt.token_keys,
                    prefixes.longest(prompt.token_keys, version, self._variant) + _WORTH_A_PASS,
                ):
                    later.append(prompt)
                else:
                    reading.append(prompt)
                    texts.append(prompt.token_keys.tobytes())
            traces = []
            for prompt in reading:
                state = prompt.state = self._acquire(prompt, prompt.token_keys, version)
                # The last token that was found is read again, and must leave the same keys and values in every layer.
                if n_found := state.length:
                    traces.append((state, n_found - 1, _trace(state, n_found - 1)))
                    state.truncate(n_found - 1)
                prompt.n_reused = state.length
                if self._engine.is_recurrent:
                    forks = [n_found, *(common_length(prompt.token_keys, other.token_keys) for other in later)]
                    prompt.snapshots = _snapshot_lengths(state.length, len(prompt.tokens), forks)
            self._read(reading)
            if not all(self._is_same(_trace(state, index), before) for state, index, before in traces):
                raise _StaleState
            waiting = later

    def _is_same(self, trace: list[Tensor], before: list[Tensor]) -> bool:
        if self._engine.is_exact:
            return all(map(torch.equal, trace, before))
        # Rounding differs from one pass to another, and adds up over the layers. A GPU may multiply fp32 in 19 bits.
        tolerance = max(8 * torch.finfo(trace[0].dtype).eps, 1e-4 if trace[0].is_cpu else 1e-2)
        return all(is_close(now, then, tolerance) for now, then in zip(trace, before, strict=True))

    def _read(self, prompts: Sequence[Prompt]) -> None:
        """Read what the states lack, in chunks. All prompts take part in each pass until they have ended."""
        for chunks in zip_longest(*map(self._chunks, prompts)):
            reading = [(prompt, chunk) for prompt, chunk in zip(prompts, chunks, strict=True) if chunk]
            needs_logits = self._prefixes is None or any(chunk.stop == len(one.tokens) for one, chunk in reading)
            batch, shares = (
                Pass(self._options if needs_logits else replace(self._options, logits=False), is_prefill=True),
                [],
            )
            for prompt, chunk in reading:
                spec_token = prompt.spec_token and chunk.stop == len(prompt.tokens)
                shares.append(
                    batch.add_chain(prompt.state, prompt.tokens[chunk], prompt.positions[chunk], spec_token=spec_token)
                )
            result, first = self._engine.run(batch), 0
            for (prompt, chunk), share, segment in zip(reading, shares, batch.segments, strict=True):
                prompt.state.commit(range(chunk.stop - chunk.start))
                prompt.result = result.select(share)
                if chunk.stop in prompt.snapshots:
                    prompt.state.snapshot()
                following = slice(chunk.start + 1, chunk.stop + 1)
                if self._reader and (tokens := prompt.tokens[following]):
                    layers = {index: x[first : first + len(tokens)] for index, x in result.all_hidden_states.items()}
                    self._reader(HiddenSpan(prompt.state, segment.past, layers, tokens, prompt.positions[following]))
                first += segment.count

    def _chunks(self, prompt: Prompt) -> list[slice]:
        length = len(prompt.tokens)
        bounds = sorted({*range(prompt.n_reused, length, self._chunk_size or length), *prompt.snapshots, length})
        return [slice(*pair) for pair in pairwise(bounds)]


def _snapshot_lengths(n_reused: int, length: int, forks: Sequence[int]) -> list[int]:
    """Where a prompt's recurrent state is worth keeping. `forks` are the lengths that it shares with other prompts."""
    wanted = sorted({*(fork - 1 for fork in forks), *range(0, length, _SNAPSHOT_INTERVAL), length - _REWRITTEN})
    lengths = [n_reused]
    for candidate in wanted:
        if candidate >= lengths[-1] + _WORTH_A_PASS:
            lengths.append(candidate)
    return lengths[1:]


def _starts_any(texts: list[bytes], token_keys: np.ndarray, length: int) -> bool:
    """Whether any of these texts, as bytes, starts with the first `length` of `token_keys`."""
    start = token_keys[:length].tobytes()
    return length <= len(token_keys) and any(text.startswith(start) for text in texts)


def _trace(state: SequenceState, index: int) -> list[Tensor]:
    return [layer.trace(index) for layer in state.layers.values()]
