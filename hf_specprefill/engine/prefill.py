"""Reading one prompt chunk by chunk, without reading again what a kept state already holds."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.reference import is_close
from ..models.families import rotary_regime
from ..progress import ReadingBar
from .cache.folder import Chain
from .cache.prefixes import PrefixAccess, PrefixCache, WeightsVersion
from .cache.state import SHARING_LOCK, SequenceState, agree_at, common_length, pack_tokens
from .chunks import PASS_SECONDS
from .engine import Engine
from .passes import HiddenSpan, Pass, PassOptions, PassResult

_WORTH_A_PASS = 16  # shared tokens for which a prompt waits until another has read them
_SNAPSHOT_INTERVAL = 1024  # tokens
_SCORED_AT_ONCE = 128  # tokens, each with logits for the whole vocabulary
_REWRITTEN = 8  # the last tokens of a prompt, which a chat template may write differently once it has been answered


class Chunk(NamedTuple):
    """The part of a prompt that a pass reads."""

    stop: int
    first: int
    """The index of its first token in the pass."""
    wanted: slice
    """Where the pass's result has its last token, or all if they are scored, and then the spec token."""
    takes_snapshot: bool
    needs_logits: bool


class Prefill:
    """A prompt, and the state that has read the first `n_read` of its tokens. `close` gives that to the prefix cache.

    `version` is that of the weights, if the caller has just looked. `room` is the number of further tokens for which
    the state has room from the start.
    """

    result: PassResult
    """For the last token, and then for the spec token."""

    def __init__(
        self,
        engine: Engine,
        tokens: Sequence[int],
        positions: Sequence[int] | None = None,
        options: PassOptions | None = None,
        *,
        prefixes: PrefixAccess | None = None,
        version: WeightsVersion | None = None,
        room: int = 0,
        longest_chunk: int | None = None,
    ) -> None:
        self.tokens, self.positions = tokens, range(len(tokens)) if positions is None else positions
        self.token_keys = pack_tokens(self.tokens, self.positions)
        self.n_positions = int(self.token_keys.max() >> 32) + 1
        """One more than the largest position id."""
        self.options = options or PassOptions()
        self.readers: Sequence[Callable[[HiddenSpan], None]] = ()
        """They are shown the tapped hidden states of every token but the last, which a pass must then return."""
        self.on_logits: Callable[[Tensor], None] | None = None
        """If set, it is shown the logits of every token that is read, a chunk at a time."""
        self.drops_keys = False
        """Whether sliding layers may drop what has left their window, so that the state cannot go back everywhere."""
        self.regime = rotary_regime(engine.config, self.n_positions)
        self.state = SequenceState()
        """Without `prefixes`, this may be replaced by a state that the prompt continues."""
        self.has_spec_token = self.is_started = False
        self.n_read = self.n_reused = 0
        self._engine, self._room = engine, room
        self._longest_chunk = longest_chunk or len(tokens)
        self._access = None if engine.is_watched else prefixes
        self._prefixes: PrefixCache | None = None
        self._chain: Chain | None = None
        self._version = version and weakref.ref(version)  # what was kept under it must go when the weights change
        self._forks: tuple[int, ...] = ()  # the lengths that this prompt shares with others
        self._expected: list[Tensor] | None = None

    @property
    def n_unread(self) -> int:
        return len(self.tokens) - self.n_read

    def waits_for(self, other: Prefill) -> bool:
        """Whether the other prompt is about to read a start that this one, which has not started, can then reuse."""
        last = max(other.n_read, other.n_reused + _WORTH_A_PASS - 1)
        if other._prefixes is None or not agree_at(self.token_keys, other.token_keys, last):
            return False
        if self._access is None or self._access() is not other._prefixes or self.regime != other.regime:
            return False
        shared = common_length(self.token_keys, other.token_keys)
        if shared > last and shared not in other._forks:
            other._forks += (shared,)
            with SHARING_LOCK:  # its own thread may be closing it, which drops keys
                other.state.windows = other.state.windows.with_fork(shared)
        return shared > last

    def start(self) -> None:
        """Take the longest kept prefix, and make room for the rest."""
        prefixes = self._access and self._access()
        if prefixes and prefixes.limit:
            self._prefixes = prefixes
            self._acquire(prefixes, len(self.tokens))
        else:
            self._set_windows()
            self.state.reserve(self.state.length + len(self.tokens) + self._room)
        self.is_started = True

    def _set_windows(self) -> None:
        layers, size = self._engine.windows.layers, self._engine.windows.size if self.drops_keys else sys.maxsize
        self.state.windows = replace(self.state.windows, layers=layers, size=size, prompt_length=len(self.tokens))

    def _acquire(self, prefixes: PrefixCache, n_tokens: int) -> None:
        version = (self._version and self._version()) or self._engine.weights.version()
        variant, capacity = (self.options.depth, self.regime, self._engine.kv_format), len(self.tokens) + self._room
        self._version = weakref.ref(version)
        state = self.state = prefixes.acquire(self.token_keys[:n_tokens], version, variant, capacity)
        self._set_windows()
        if prefixes.folder and version.digest:
            self._chain = prefixes.folder.chain([version.digest.hex(), str(variant), *self._engine.setting])
            self._chain.load(state, self.token_keys[:n_tokens])
        # The last token that was found is read again. What is read again must leave the same keys and values.
        if n_found := state.length:
            state.truncate(n_found - 1)
            self._expected, self._forks = self._trace() if state.length else None, (*self._forks, n_found)
            if state.length < n_found - 1:
                state.windows = state.windows.with_fork(n_found)
        self.n_read = self.n_reused = state.length

    def add_chunk(self, batch: Pass, count: int) -> Chunk:
        """Add the next `count` tokens to a pass, or fewer. Until `commit`, they can be added to another."""
        start, snapshots = self.n_read, self._snapshot_lengths()
        count = min(count, self._longest_chunk, _SCORED_AT_ONCE if self.on_logits else count)
        stop = min([start + count, *(length for length in snapshots if length > start)])
        first, has_spec_token = len(batch.tokens), self.has_spec_token and stop == len(self.tokens)
        tokens, positions = self.tokens[start:stop], self.positions[start:stop]
        n_wanted = len(tokens) if self.on_logits else 1
        wanted = batch.add_chain(self.state, tokens, positions, n_wanted=n_wanted, spec_token=has_spec_token)
        batch.is_prefill, batch.n_positions = True, max(batch.n_positions, self.n_positions)
        return Chunk(stop, first, wanted, stop in snapshots, stop == len(self.tokens) or bool(self.on_logits))

    def _snapshot_lengths(self) -> list[int]:
        """Where a recurrent state is worth keeping for later prompts."""
        if self._prefixes is None or not self._engine.is_recurrent:
            return []
        end, lengths = len(self.tokens), [self.n_reused]
        for length in sorted({*(n - 1 for n in self._forks), *range(0, end, _SNAPSHOT_INTERVAL), end - _REWRITTEN}):
            if length >= lengths[-1] + _WORTH_A_PASS:
                lengths.append(length)
        return lengths[1:]

    def commit(self, chunk: Chunk, result: PassResult) -> None:
        """Keep what a pass has read. If the reused prefix turns out to be stale, go back to the prompt's start."""
        state, expected, self._expected = self.state, self._expected, None
        if self._prefixes and expected is not None and not self._is_same(self._trace(), expected):
            self._engine.weights.forget()
            if self._chain:
                self._chain.forget(self.token_keys)
            self.close(keep=False)
            self._version = None
            return self._acquire(self._prefixes, 0)
        past, following = state.length, slice(self.n_read + 1, chunk.stop + 1)
        state.commit(range(count := chunk.stop - self.n_read))
        self.n_read, wanted = chunk.stop, chunk.wanted
        if self.on_logits and result.logits is not None:
            self.on_logits(result.logits[wanted][:count])
            wanted = slice(wanted.start + count - 1, wanted.stop)
        if chunk.takes_snapshot:
            state.snapshot()
        if not self.n_unread:
            self.result = result.select(wanted)
        if self.readers and (tokens := self.tokens[following]):
            own = slice(chunk.first, chunk.first + len(tokens))
            layers = {index: result.all_hidden_states[index][own] for index in self.options.tapped}
            for reader in self.readers:
                reader(HiddenSpan(state, past, layers, tokens, self.positions[following]))
        self._save(is_last=False)

    def _save(self, *, is_last: bool) -> None:
        """Nothing is written once the prefixes have been cleared, or the model is not the one that names the files."""
        is_wanted = self._access and self._access() and self.state.length
        if self._chain and is_wanted and self._version and self._engine.weights.is_current(self._version()):
            self._chain.save(self.state, is_last=is_last)

    def _trace(self) -> list[Tensor]:
        """What lies in each layer right behind the committed tokens."""
        return [layer.trace(self.state.length) for layer in self.state.layers.values()]

    def _is_same(self, trace: list[Tensor], before: list[Tensor]) -> bool:
        if self._engine.is_exact:
            return all(map(torch.equal, trace, before))
        # Rounding differs from one pass to another, and adds up over the layers. A GPU may multiply fp32 in 19 bits.
        tolerance = max(8 * torch.finfo(trace[0].dtype).eps, 1e-4 if trace[0].is_cpu else 1e-2)
        if self._engine.kv_format:  # where the smallest difference can become a whole step
            tolerance += 0.02
        return all(is_close(now, then, tolerance) for now, then in zip(trace, before, strict=True))

    def run(self) -> None:
        """Read the whole prompt in passes of its own. After an error, there is nothing left to close."""
        try:
            with ReadingBar(len(self.tokens)) as bar:
                while self.n_unread:
                    try:
                        self._read_chunk()
                    except torch.OutOfMemoryError:
                        if not self.free_memory():
                            raise
                    bar.show(self.n_read)
        except BaseException:
            self.close()
            raise

    def _read_chunk(self) -> None:
        if not self.is_started:
            self.start()
        count, _ = self._engine.chunks.size(self.state.length, self.n_unread, PASS_SECONDS)
        chunk = self.add_chunk(batch := Pass(self.options), count)
        self.commit(chunk, self._engine.run(batch))

    def has_room_for(self, states: Sequence[SequenceState]) -> bool:
        """Whether the prefix cache could keep all of these states."""
        return self._prefixes is not None and self._prefixes.has_room_for(states)

    def free_memory(self) -> bool:
        """Drop all kept prefixes, and say whether there were any."""
        if self._prefixes is None or not self._prefixes.nbytes:
            return False
        self._prefixes.clear()
        return True

    def close(self, *, keep: bool = True) -> None:
        """The state may be used further only if it is not to be kept."""
        try:
            if self._chain and keep:
                self.state.put_to_rest(self.state.length)  # which makes a last snapshot
                self._save(is_last=True)
        finally:
            self._chain = None
            if self._prefixes is not None:
                self._prefixes.release([self.state], keep=keep)
