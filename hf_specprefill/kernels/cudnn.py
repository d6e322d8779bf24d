"""Keeping cuDNN out of our attention. It builds a plan for each new shape, and our shapes change with every pass."""

from __future__ import annotations

import threading

import torch


class _WithoutCudnn:
    """torch's switch holds for the whole process, so the last thread to leave sets it back."""

    def __init__(self) -> None:
        self._lock, self._n_inside, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_inside:
                self._was_on = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._n_inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside:
                torch.backends.cuda.enable_cudnn_sdp(self._was_on)


WITHOUT_CUDNN = _WithoutCudnn()
