"""The model's side of the server. transformers loads and runs each model in a process of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoConfig, AutoProcessor
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import GenerateRunner

from ..compat.gguf_files import is_gguf
from ..compat.loading import from_pretrained, load_tokenizer
from ..integration.api import last_stats
from ..integration.install import attachment_of
from ..quantisation.gguf_loader import load_gguf_configs


@dataclass(frozen=True)
class Finished:
    """What the model's process sends when a request has succeeded."""

    result: Any
    reused_tokens: int


class Loader(model_manager.ModelLoader):
    """Loads the one model that is served. In the model's process, `load_enabled` gives the model and its tokenizer."""

    def __init__(self, name: str, load_enabled: Callable[[], Any], *, private: bool) -> None:
        super().__init__()
        self._name, self._load_enabled, self._private = name, load_enabled, private

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        if is_gguf(self._name):
            return load_gguf_configs(Path(self._name))
        from_pretrained(AutoConfig, self._name)  # for its error, which names the model in one line
        return super().load_config(model_id)

    def load_processor(self, model_id: str) -> Any:
        return load_tokenizer(self._name) if is_gguf(self._name) else from_pretrained(AutoProcessor, self._name)

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        # transformers makes the runner right after this call, by this name. The process holds nothing else.
        model_manager.GenerateRunner = partial(Runner, private=self._private)
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which would be reported as leaked at the end
        try:
            # The runner passes the second on as `generate`'s tokenizer, where a multimodal processor would not do.
            return self._load_enabled()
        except (ValueError, OSError, ImportError):
            model_manager.logger.disabled = True  # the command prints such an error in one line, without a traceback
            raise


class Runner(GenerateRunner):
    """Runs one request at a time, as transformers' runner does, and reports the tokens that each one reused."""

    def __init__(self, model: Any, processor: Any, send_results: Callable[..., None], *, private: bool) -> None:
        self._send_results, self._private = send_results, private
        super().__init__(model, processor, self._send)

    def _send(self, ids: list[int], tokens: list[int], finished: list[tuple[int, Any]]) -> None:
        """It is called in the generating thread, for each streamed token and at the end of each request."""
        self._send_results(ids, tokens, [(request, self._with_usage(result)) for request, result in finished])
        if finished:
            torch.seed()  # a request's seed is set for the whole process, and must not decide the next one's sample
        if finished and self._private:
            self._forget()

    def _with_usage(self, result: Any) -> Any:
        if isinstance(result, Exception):
            return result
        stats = last_stats(self.model)
        return Finished(result, 0 if stats is None else stats.reused_tokens)

    def _forget(self) -> None:
        """Resetting the drafter also forgets any prefixes."""
        attachment = attachment_of(self.model)
        assert attachment is not None and attachment.defaults is not None
        for part in (attachment.defaults.drafter, attachment.defaults.compressor):
            if part is not None:
                part.reset()
