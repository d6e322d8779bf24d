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
from collections.abc import Callable, Hashable, Iterator, Sequence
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
_MEMORY_SHARE = 0.8  # of the free memory, which running requests may come to need
_HORIZON = 1024  # new tokens for which a request claims memory. It claims again when it has written half of them

_SCHEDULERS: weakref.WeakValueDictionary[Hashable, Scheduler] = weakref.WeakValueDictionary()
_SCHEDULERS_LOCK = threading.Lock()


@dataclass(eq=False)
class Group:
    """The requests of one caller. They are admitted together, and an error ends them all and no others."""

    requests: Sequence[Request]
    while_waiting: Callable[[], None] = lambda: None
    """It is called about once a second while they wait for memory, and may raise."""
    thread: threading.Thread = field(default_factory=threading.current_thread)
    admitted_at: int | None = None
    """The length of their answers when they last claimed memory."""
    waiting: Sequence[Request] = ()
    """Those that its caller has handed in, until a step has served any of them."""
    error: Exception | None = None
    due: float = math.inf
    """When its caller should be back from the last step."""
    is_prompt: bool = False
    """Whether it was back in time after the step before. If not, no step waits for it."""

    @property
    def n_new(self) -> int:
        return max((len(request.new) for request in self.requests), default=0)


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
    def admit(self, requests: Sequence[Request], while_waiting: Callable[[], None] = lambda: None) -> Iterator[Group]:
        """Wait until there is memory for these requests. They leave with the block, and what they have read is kept."""
        group = Group(requests, while_waiting)
        try:
            with self._changed:
                self._groups.append(group)
            self._claim_memory(group)
            yield group
        finally:
            self.withdraw(group)
            with self._changed:
                self._groups = [other for other in self._groups if other is not group]
                self._changed.notify_all()
            for request in requests:
                request.prefill.close()
            group.while_waiting = lambda: None  # which would keep its caller, and so the model, in a cycle

    def withdraw(self, group: Group) -> None:
        """Return when no step uses the group's requests, and let those who wait for them look again."""
        with self._changed:
            if self._leader is group.thread:  # Ctrl-C has struck before its step was finished
                self._leader, self._running = None, []
            group.waiting, self._n_events = (), self._n_events + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: group not in self._running)

    def _claim_memory(self, group: Group) -> None:
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._has_memory(group), 1.0):  # others may free memory unnoticed
                    group.admitted_at = group.n_new
                    return self._changed.notify_all()
            group.while_waiting()

    def _has_memory(self, group: Group) -> bool:
        """Earlier groups come first. One that has only its own thread to wait for goes on in any case."""
        earlier = self._groups[: self._groups.index(group)]
        if not earlier or any(other.thread is group.thread for other in earlier):
            return True
        if self._sizes is None or any(other.admitted_at is None for other in earlier):
            return False
        token_bytes, fixed_bytes = self._sizes
        needed = sum(
            fixed_bytes + token_bytes * (one.prefill.n_unread + min(one.max_new_tokens - len(one.new), _HORIZON))
            for other in (*earlier, group)
            for one in other.requests
            if not one.has_ended
        )
        return needed <= _MEMORY_SHARE * free_bytes(group.requests[0].weights.device)

    def _due(self) -> float:
        """Until when the next step waits for callers who are still busy with the last."""
        return max((other.due for other in self._groups if other.is_prompt and not other.waiting), default=0.0)

    def step(self, group: Group, requests: Sequence[Request]) -> None:
        """Return when a pass has checked a tree for each of these requests, or has read a chunk for any of them."""
        if group.n_new > (group.admitted_at or 0) + _HORIZON // 2:
            self._claim_memory(group)
        with self._changed:
            group.waiting, group.is_prompt = requests, perf_counter() <= group.due
            is_stuck, self._n_events = self._stuck_at == self._n_events, self._n_events + 1
            if is_stuck or self._due() <= perf_counter():  # otherwise the leader would only go on waiting
                self._changed.notify_all()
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
            if self._leader or leader is not group or self._stuck_at == self._n_events:
                self._changed.wait()
            elif (pause := self._due() - perf_counter()) > 0:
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
        decoding, now = [one for one in requests if not one.prefill.n_unread], perf_counter()
        reading = [one for one in requests if one.prefill.n_unread and not (decoding and now < one.yields_until)]
        unread = [one for group in self._groups for one in group.requests if one.prefill.n_unread] if reading else []
        # Answers also wait for this step if their callers are still busy with the last one.
        chunks = planner.chunks(reading, unread, any(group.n_new for group in self._groups))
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
        for request in () if self._engine.is_exact else chunks:  # its chunks cannot shrink, so answers get equal time
            request.yields_until = 2 * perf_counter() - start
        for stats in {id(request.stats): request.stats for request in requests}.values():
            stats.add_time("draft", seconds)
            stats.add_time("verify", -seconds)  # its caller counts all of the wait as that
        if self._sizes is None:
            state = next(iter((*chunks, *requests))).state
            self._sizes = state.token_bytes, state.recurrent_bytes * (1 + MAX_SNAPSHOTS // 2)
