"""Times a long prefill, and the passes after it, on two random layers in the shapes of published models.

python benchmarks/long_context.py [--length 32768] [--kv-format q8_0] [NAME ...]

The last layer of a prefill only stores its keys and values, so the prefill's time is that of one layer.
"""

import argparse
import statistics

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_specprefill.engine.cache.state import SequenceState
from hf_specprefill.engine.engine import Engine
from hf_specprefill.engine.passes import Pass
from hf_specprefill.evaluation.machine import hardware, timed
from hf_specprefill.kernels.buffers import KvFormat
from hf_specprefill.tree import DraftTree

CPU, ROUNDS, SHORT_PROMPT = torch.device("cpu"), 31, 128
SHAPES = {
    "Qwen3-0.6B": {"model_type": "qwen3", "intermediate_size": 3072, "num_key_value_heads": 8, "head_dim": 128},
    "granite-4.0-350m": {"model_type": "granite", "intermediate_size": 2048, "num_key_value_heads": 4},
}
COMMON = {"vocab_size": 1024, "hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 16}


def pass_seconds(engine: Engine, state: SequenceState, nodes: int) -> float:
    batch = Pass()
    batch.add_tree(state, DraftTree(list(range(nodes)), [(node - 1) // 2 for node in range(nodes)]), state.length)
    return statistics.median(timed(lambda: engine.run(batch), CPU) for _ in range(ROUNDS))


@torch.no_grad()
def measure(name: str, length: int, kv_format: KvFormat | None) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[name], **COMMON, max_position_embeddings=length + 8)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    engine, tokens = Engine(model, kv_format=kv_format), torch.randint(config.vocab_size, (length,)).tolist()
    assert "one native call" in engine.description
    prompts = [SequenceState() for _ in range(ROUNDS)]
    short = statistics.median(timed(lambda one=one: engine.extend(one, tokens[:SHORT_PROMPT]), CPU) for one in prompts)
    state = SequenceState(capacity=length + 8)
    prefill = timed(lambda: engine.extend(state, tokens), CPU)
    layer = model.model.layers[0]
    weights = sum(weight.numel() for weight in layer.parameters())
    operations = 2 * length * (weights + length * layer.self_attn.q_proj.out_features)
    passes = [pass_seconds(engine, one, nodes) for one in (state, prompts[0]) for nodes in (1, 8)]
    cells = [name, f"{prefill:.2f} s", f"{operations / prefill / 1e9:.0f}"]
    print(f"| {' | '.join([*cells, *(f'{1e3 * seconds:.2f} ms' for seconds in (*passes, short))])} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SHAPES), metavar="NAME")
    parser.add_argument("--length", type=int, default=32_768)
    parser.add_argument("--kv-format", choices=["q8_0"])
    arguments = parser.parse_args()
    print(hardware(CPU), end="\n\n")
    after_short = f"1 node after {SHORT_PROMPT} tokens | 8 nodes | Prefill of {SHORT_PROMPT}"
    print(f"| Shape | Prefill | GFLOPS | 1 node | 8 nodes | {after_short} |\n{'|---' * 8}|")
    for shape_name in arguments.names:
        measure(shape_name, arguments.length, arguments.kv_format)
