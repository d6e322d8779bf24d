"""A model that transformers has sharded over two processes: on two GPUs if there are any, and otherwise on the CPU."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from parity import assert_falls_back
from tiny import tiny_inputs, tiny_model


@pytest.mark.slow
def test_two_processes_give_stocks_tokens_from_the_same_trees(tmp_path):
    tiny_model(tie_word_embeddings=True, attention_bias=True).save_pretrained(tmp_path)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", Path(__file__).with_name("sharded.py")]
    hidden = {} if torch.cuda.device_count() > 1 else {"CUDA_VISIBLE_DEVICES": ""}
    environment = {**os.environ, **hidden, "OMP_NUM_THREADS": "1"}
    result = subprocess.run([*command, tmp_path], env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr[-6000:]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for name in ("greedy", "sampled", "default", "remembered"):
        assert (first[name]["tokens"], first[name]["passes"]) == (second[name]["tokens"], second[name]["passes"])
        assert name == "default" or (first[name]["accepted"] > 5 and first[name]["passes"] < 30)


@pytest.mark.filterwarnings("ignore:hf_specprefill is using stock")
def test_other_kinds_of_sharding_fall_back(model):
    model.config.distributed_config = SimpleNamespace(tp_size=1, pp_size=2)
    assert_falls_back(model, "another way than by tensor parallelism", **tiny_inputs(5))
