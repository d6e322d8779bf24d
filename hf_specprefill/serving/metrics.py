"""What `/metrics` reports for Prometheus. The names follow vLLM's."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .request import End

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000)
_TOKEN_COUNTERS = {
    "prompt_tokens": "The tokens of prompts, once for each answer.",
    "prefix_cache_hits": "The prompt tokens that were reused.",
    "generation_tokens": "The tokens of answers.",
    "spec_decode_num_draft_tokens": "The tokens that were drafted.",
    "spec_decode_num_accepted_tokens": "The drafted tokens that were accepted.",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        shared: dict = {"namespace": "hf_specprefill", "registry": self.registry}
        self.running = Gauge("num_requests_running", "The answers that are being written.", **shared)
        self.waiting = Gauge("num_requests_waiting", "The answers that wait for their turn.", **shared)
        self.prefix_bytes = Gauge("prefix_cache_bytes", "The memory of the kept prefixes.", **shared)
        self.requests = Counter("requests", "Ended requests. 499 is a hang-up.", ["path", "status"], **shared)
        self._tokens = [Counter(name, text, **shared) for name, text in _TOKEN_COUNTERS.items()]
        shared["buckets"] = _SECONDS
        self.queue_time = Histogram("request_queue_time_seconds", "The wait for a turn.", **shared)
        self.first_token = Histogram("time_to_first_token_seconds", "From a request to its first text.", **shared)
        self.token_time = Histogram("inter_token_latency_seconds", "A request's mean time for a token.", **shared)
        self.whole_time = Histogram("e2e_request_latency_seconds", "From a request to its end.", **shared)

    def count(self, end: End) -> None:
        stats = end.stats
        counts = stats.prompt_tokens, stats.reused_tokens, end.n_tokens, stats.drafted, stats.accepted
        for counter, count in zip(self._tokens, counts, strict=True):
            counter.inc(count)
        if stats.tokens_per_second:
            self.token_time.observe(1 / stats.tokens_per_second)
