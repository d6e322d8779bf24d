"""One process of a tensor-parallel model, for `torchrun`. It asserts stock's tokens, and writes down its own."""

import json
import sys
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist
from devices import on
from parity import Scripted, ours, simulate_pass_times, stock
from tiny import tiny_inputs
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import hf_specprefill as sp
from hf_specprefill.drafters import Needs

warnings.filterwarnings("error", "hf_specprefill")
simulate_pass_times(pytest.MonkeyPatch())
folder = Path(sys.argv[1])
whole = AutoModelForCausalLM.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
rank, report = dist.get_rank(), {}
assert model.model.layers[0].self_attn.q_proj.weight.to_local().shape[0] == 24


def note(name, output):
    stats = sp.last_stats(model)
    assert stats.fallback is None
    report[name] = {"tokens": output.tolist(), "passes": stats.target_passes, "accepted": stats.accepted}


for name, lengths, more in [("greedy", (7,), {}), ("sampled", (7, 3, 5), {"do_sample": True, "eos_token_id": [3, 4]})]:
    options = {**on(model.device, tiny_inputs(*lengths)), "max_new_tokens": 30, **more}
    expected = stock(model, **options)
    assert expected.equal(stock(whole.to(model.device), **options))
    # The second process has another seed and a drafter that is always wrong, and must follow the first.
    sp.enable(model, Scripted(expected, 7, right=0 if rank else 0.8))
    note(name, output := ours(model, rank, **options))
    assert output.equal(expected)

options = {**on(model.device, tiny_inputs(20)), "max_new_tokens": 30}
sp.enable(model)
for name in ("default", "remembered"):
    note(name, output := model.generate(**options))
    assert output.equal(stock(model, **options))

with pytest.raises(ValueError, match="same prompts"):
    model.generate(**on(model.device, tiny_inputs(6, seed=rank)), max_new_tokens=3)

with pytest.warns(UserWarning, match="max_time"):
    assert model.generate(**options, max_time=600.0).equal(output)
with pytest.raises(ValueError, match="cannot be sharded"):
    sp.ModelDrafter(model)


class Head(Scripted):
    needs = Needs(layers=frozenset({0}))


with pytest.warns(UserWarning, match="a head cannot draft"):
    assert model.generate(**options, assistant_model=Head(output, 20)).equal(output)

sp.disable(model)
with pytest.warns(UserWarning, match="line of its own"):
    assert model.generate(**options, assistant_model=sp.load_drafter(model)).equal(output)
assert sp.last_stats(model).drafted == 0

(folder / f"{rank}.json").write_text(json.dumps(report))
dist.barrier()
dist.destroy_process_group()
