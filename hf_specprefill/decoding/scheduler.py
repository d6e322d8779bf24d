"""Continuous batching: the requests of all threads that use an engine share its passes.

The scheduler has no thread of its own. A caller hands in the requests that need a pass and waits, and one of the
waiting callers runs the step for all. Each then commits its own results and chooses its own tokens, in its own thread.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

import torch

from ..engine.cache.recurrent import MAX_SNAPSHOTS
from ..engine.engine import Engine
from ..engine.memory import free_bytes
from ..tree import DraftTree
from .planner import Planner
from .request import Request
from .tensor_parallel import TensorParallel
from .verifier import verify

_PATIENCE, _LEAST_PATIENCE = 0.5, 0.01  # how long a step waits for a caller: a share of the last step, and seconds
_MEMORY_SHARE = 0.8  # of the free memory, which admitted requests may come to need

_SCHEDULERS: weakref.WeakValueDictionary[Hashable, Scheduler] = weakref.WeakValueDictionary()
_SCHEDULERS_LOCK = threading.Lock()


@dataclass(eq=False)
class Group:
    """The requests of one caller. They are admitted together, and an error ends them all and no others."""

    requests: Sequence[Request]
    thread: threading.Thread = field(default_factory=threading.current_thread)
    is_admitted: bool = False
    waiting: Sequence[Request] = ()
    """Those that its caller has handed in, until a step has served any of them."""
    error: Exception | None = None
    due: float = math.inf
    """When its caller should be back from the last step."""
    is_prompt: bool = False
    """Whether it was back in time after the step before. If not, no step waits for it."""


class Scheduler:
    def __init__(self, engine: Engine, ranks: TensorParallel | None = None) -> None:
        self._engine, self._ranks, self._planner = engine, ranks, Planner(engine)
        self._changed = threading.Condition()
        self._groups: list[Group] = []  # in the order of arrival
        self._running: list[Group] = []
        self._leader: threading.Thread | None = None  # the thread that is running a step
        self._n_events, self._stuck_at = 0, -1  # a step that served nobody is not tried again until something happens
        self._sizes: tuple[int, int] | None = None  # a state's bytes for each token, and those that do not grow

    @classmethod
    def shared(cls, engine: Engine, device: torch.device) -> Scheduler:
        """The one that this thread shares with all that can use the same tensors. It lasts while it has callers."""
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        with _SCHEDULERS_LOCK:
            key = id(engine), os.getpid(), torch.is_inference_mode_enabled(), stream
            scheduler = _SCHEDULERS.get(key) or _SCHEDULERS.setdefault(key, cls(engine))
        # A drafter that generates with the same model would wait for the step in which it was asked.
        return cls(engine) if scheduler._leader is threading.current_thread() else scheduler

    @contextmanager
    def admit(self, requests: Sequence[Request]) -> Iterator[Group]:
        """Wait until there is memory for these requests. They leave with the block, and what they have read is kept."""
        group = Group(requests)
        try:
            with self._changed:
                self._groups.append(group)
                while not self._may_admit(group):
                    self._changed.wait(1.0)  # the rest of the program may free memory too
                group.is_admitted = True
                self._changed.notify_all()
            yield group
        finally:
            with self._changed:
                self._groups = [other for other in self._groups if other is not group]
                self._changed.wait_for(lambda: group not in self._running)
                self._note_event()
            for request in requests:
                request.prefill.close()

    def _may_admit(self, group: Group) -> bool:
        """Groups are admitted in order. One that has only its own thread to wait for is admitted in any case."""
        admitted = [other for other in self._groups if other.is_admitted]
        if not admitted or any(other.thread is group.thread for other in admitted):
            return admitted != [] or group is self._groups[0]
        if self._sizes is None or group is not next(other for other in self._groups if not other.is_admitted):
            return False
        token_bytes, fixed_bytes = self._sizes
        needed = sum(
            fixed_bytes
            + token_bytes * (one.prefill.n_unread + min(one.max_new_tokens, one.max_positions) - len(one.new))
            for other in (*admitted, group)
            for one in other.requests
        )
        return needed <= _MEMORY_SHARE * free_bytes(group.requests[0].weights.device)

    def _note_event(self) -> None:
        self._n_events += 1
        self._changed.notify_all()

    def step(self, group: Group, requests: Sequence[Request]) -> None:
        """Return when a pass has checked a tree for each of these requests, or has read a chunk for any of them."""
        with self._changed:
            group.waiting, group.is_prompt = requests, perf_counter() <= group.due
            self._note_event()
        while True:
            start, n_events = perf_counter(), -1
            try:
                with self._changed:
                    if not self._takes_the_lead(group):
                        break
                    start, n_events = perf_counter(), self._n_events
                self._run(self._running)
            finally:
                if self._leader is group.thread:
                    self._finish(perf_counter() - start, n_events)
        if error := group.error:
            group.error = None
            raise error

    def _takes_the_lead(self, group: Group) -> bool:
        """Wait until the group has been served, or until its thread is to run the next step."""
        while group.waiting:
            ready = [other for other in self._groups if other.waiting]
            # Ctrl-C strikes the main thread at any point, so that must not be working for others.
            leader = next((other for other in ready if other.thread is not threading.main_thread()), group)
            due = max((other.due for other in self._groups if other.is_prompt and not other.waiting), default=0.0)
            if self._leader or leader is not group or self._stuck_at == self._n_events:
                self._changed.wait()
            elif (pause := due - perf_counter()) > 0:
                self._changed.wait(pause)
            else:
                self._leader, self._running = group.thread, ready
                return True
        return False

    def _finish(self, seconds: float, n_events: int) -> None:
        with self._changed:
            served = [
                group for group in self._running if group.error or not all(one.needs_pass for one in group.waiting)
            ]
            for group in served:
                group.waiting, group.due = (), perf_counter() + max(_PATIENCE * seconds, _LEAST_PATIENCE)
            self._leader, self._running, self._stuck_at = None, [], -1 if served else n_events
            self._changed.notify_all()

    def _run(self, groups: Sequence[Group]) -> None:
        """If a step fails, each group is given one of its own, which shows whose error it was."""
        try:
            self._step([request for group in groups for request in group.waiting if request.needs_pass])
        except Exception as error:
            requests = (request for group in groups for request in group.requests)
            if isinstance(error, torch.OutOfMemoryError) and any(one.prefill.free_memory() for one in requests):
                self._run(groups)
            elif len(groups) == 1:
                groups[0].error = error
            else:
                for group in groups:
                    self._run([group])

    def _step(self, requests: Sequence[Request]) -> None:
        engine, planner = self._engine, self._planner
        reading, decoding = (
            [one for one in requests if bool(one.prefill.n_unread) == reads] for reads in (True, False)
        )
        unread = [one for group in self._groups for one in group.requests if one.prefill.n_unread] if reading else []
        # Answers also wait for this step if their callers are still busy with the last one.
        chunks = planner.chunks(reading, unread, any(group.requests[0].new for group in self._groups))
        passes: dict[Hashable, tuple[dict[Request, int], list[Request]]] = defaultdict(lambda: ({}, []))
        for request in (*decoding, *chunks):
            # A chunk would keep a pass from being replayed, or could send it to a runner that rounds differently.
            apart = request in chunks and (request if engine.reads_apart else engine.captures)
            own = passes[request.prefill.regime, id(request.prefill.options.spec_token_embedding), apart]
            if request in chunks:
                own[0][request] = chunks[request]
            else:
                own[1].append(request)
        for own_chunks, own_requests in passes.values():
            self._run_pass(own_chunks, own_requests)

    def _run_pass(self, chunks: dict[Request, int], requests: list[Request]) -> None:
        start = perf_counter()
        trees: dict[Request, DraftTree] = self._planner.trees(requests, sum(chunks.values()))
        seconds = perf_counter() - start
        verify(self._engine, chunks, trees, self._ranks)
        self._planner.record(trees, len(chunks))
        for stats in {id(request.stats): request.stats for request in requests}.values():
            stats.add_time("draft", seconds)
            stats.add_time("verify", -seconds)  # its caller counts all of the wait as that
        if self._sizes is None:
            state = next(iter((*chunks, *requests))).state
            self._sizes = state.token_bytes, state.recurrent_bytes * (1 + MAX_SNAPSHOTS // 2)
