"""How `Stats` prints, and when it can be read."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny import tiny_inputs, tiny_model
from transformers import TextIteratorStreamer

import hf_specprefill as sp


def test_stats_print_as_a_few_lines():
    stats = sp.Stats(2000, 150, 60, 20, seconds={"prefill": 1.0, "verify": 1.5, "total": 3.0}, backend="cpu-avx2")
    stats.reused_tokens = 1850
    stats.count("ngram", drafted=50, accepted=10)
    stats.count("suffix", drafted=70, accepted=30)
    assert str(stats).splitlines() == [
        "Prompt:   2,000 tokens, 1,850 reused, 150 read",
        "Answer:   60 tokens at 30.0 a second",
        "Passes:   20 on cpu-avx2, with 3.00 tokens each",
        "Drafts:   40 of 120 tokens accepted (suffix 30, ngram 10)",
        "Time:     3.00 s (prefill 1.00, verify 1.50)",
    ]
    assert "stock generate ran, because it is odd" in str(sp.Stats(fallback="it is odd"))
    assert "900 cut by compression" in str(sp.Stats(1000, 100, compression=object()))


@pytest.mark.filterwarnings("ignore:hf_specprefill")
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_stats_are_ready_when_a_streamer_ends(tokenizer, family):
    model, has_read = sp.enable(tiny_model(family)), threading.Event()

    class Streamer(TextIteratorStreamer):
        def end(self):
            super().end()
            has_read.wait(30)  # the call has not returned when its reader asks

    model.generate(**tiny_inputs(5), max_new_tokens=3)  # the reader's own, older call
    options = {**tiny_inputs(7), "max_new_tokens": 12, "streamer": (streamer := Streamer(tokenizer, timeout=30))}
    (thread := threading.Thread(target=model.generate, kwargs=options)).start()
    assert "".join(streamer)
    stats = sp.last_stats(model)
    seen = (stats.prompt_tokens, stats.new_tokens, "total" in stats.seconds, stats.fallback is None)
    has_read.set()
    thread.join()
    assert seen == (7, 12, True, family == "llama")


def test_a_stream_that_another_thread_reads_does_not_replace_a_thread_s_stats(model, tokenizer):
    def stream():
        model.generate(**tiny_inputs(7), max_new_tokens=12, streamer=(streamer := TextIteratorStreamer(tokenizer)))
        assert "".join(streamer)
        assert "get" not in vars(streamer.text_queue)
        return sp.last_stats(model).new_tokens

    sp.enable(model).generate(**tiny_inputs(5), max_new_tokens=3)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(stream).result() == 12
    assert sp.last_stats(model).new_tokens == 3
