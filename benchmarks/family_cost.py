"""Times passes of random weights in the shapes of published models. It says nothing of how many drafts are accepted.

python benchmarks/family_cost.py [--quantize q4_0] [NAME ...]
"""

import argparse
import copy
import statistics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE
from hf_specprefill.engine.cache.state import SequenceState
from hf_specprefill.engine.engine import Engine
from hf_specprefill.engine.passes import Pass
from hf_specprefill.evaluation.machine import Bandwidth, expert_shares, hardware, timed, weight_bytes
from hf_specprefill.kernels.linears import native_linears
from hf_specprefill.tree import DraftTree

CONTEXT, ROUNDS, PREFILL_ROUNDS = 512, 15, 5
SHAPES = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "Gemma-3-1B": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    "LFM2-1.2B": {
        "model_type": "lfm2",
        "vocab_size": 65_536,
        "hidden_size": 2048,
        "intermediate_size": 12_288,  # which the model adjusts to 8,192
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "Granite-3.1-1B-A400M": {
        "model_type": "granitemoe",
        "vocab_size": 49_155,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.015625,
    },
}


def random_model(shape):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape, tie_word_embeddings=True)).eval()


def bytes_read(model, stock, cache, tree):
    """The weights that a pass needs. Stock's routers say which experts the paths of a tree reach."""
    reached, total = {}, weight_bytes(model)
    stacks = {name: module for name, module in stock.named_modules() if name.endswith(".experts")}
    hooks = [
        module.register_forward_pre_hook(
            lambda _, given, name=name: reached.setdefault(name, set()).update(given[1].flatten().tolist())
        )
        for name, module in stacks.items()
    ]
    paths = [[tree.tokens[0]]]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        paths.append([*paths[parent], token])
    for path in paths if stacks else ():
        stock(torch.tensor([path]), **{CACHE: copy.deepcopy(cache)})
    for hook in hooks:
        hook.remove()
    for name, module in stacks.items():
        stack = model.get_submodule(name)
        held = sum(weight.nbytes for weight in stack.parameters())
        total += held * (len(reached[name]) / module.num_experts - expert_shares(model)[stack])
    return total


def medians(contenders, rounds):
    """The seconds of each contender, and a function for the median of a ratio within each round."""
    times = [{name: timed(run, torch.device("cpu")) for name, run in contenders.items()} for _ in range(1 + rounds)][1:]
    seconds = {name: statistics.median(row[name] for row in times) for name in contenders}
    return seconds, lambda above, below: statistics.median(row[above] / row[below] for row in times)


@torch.no_grad()
def measure(name, quantize):
    stocks = {"fp32": random_model(SHAPES[name])}
    stocks["bf16"] = copy.deepcopy(stocks["fp32"]).bfloat16()
    model = sp.quantize(copy.deepcopy(stocks["bf16"]), quantize) if quantize else stocks["bf16"]
    engine, tokens = Engine(model), torch.randint(1000, 40_000, (CONTEXT + 4,)).tolist()
    prompt, one, four = tokens[:CONTEXT], DraftTree(tokens[-4:-3]), DraftTree(tokens[-4:], [-1, 0, 1, 0])
    assert "one native call" in engine.description
    state, caches = SequenceState(), {kind: DynamicCache(config=model.config) for kind in stocks}
    engine.extend(state, prompt)
    stocks["fp32"](torch.tensor([prompt]), logits_to_keep=1, **{CACHE: caches["fp32"]})
    with native_linears(stocks["bf16"], engine.backend):  # this prefill is not timed
        stocks["bf16"](torch.tensor([prompt]), logits_to_keep=1, **{CACHE: caches["bf16"]})
    sizes = {
        "one": bytes_read(model, stocks["fp32"], caches["fp32"], one),
        "four": bytes_read(model, stocks["fp32"], caches["fp32"], four),
    }

    def ours(tree, path):
        """A pass with its top-k and its commit, as the decoding loop runs it. Every text grows by a few tokens."""
        batch = Pass()
        batch.add_tree(state, tree, state.length)
        engine.backend.top(engine.run(batch).logits, 8)
        state.commit(path)

    bandwidth = Bandwidth(torch.device("cpu"))
    contenders = {"memory": bandwidth.read, "one": lambda: ours(one, [0]), "four": lambda: ours(four, [0, 1])}
    for kind, stock in stocks.items():
        contenders[kind] = lambda stock=stock, kind=kind: stock(torch.tensor([one.tokens]), **{CACHE: caches[kind]})
    seconds, ratio = medians(contenders, ROUNDS)
    shares = {size: sizes[size] / bandwidth.rate(1) * ratio("memory", size) for size in sizes}
    prefills = {
        "ours": lambda: engine.extend(SequenceState(), prompt),
        "fp32": lambda: stocks["fp32"](torch.tensor([prompt]), logits_to_keep=1),
    }
    prefill_seconds, prefill_ratio = medians(prefills, PREFILL_ROUNDS)
    cells = [
        name,
        f"{1e3 * seconds['one']:.1f} ms",
        f"{ratio('bf16', 'one'):.2f}x",
        f"{ratio('fp32', 'one'):.2f}x",
        f"{shares['one']:.0%} of {bandwidth.rate(seconds['memory']) / 1e9:.0f} GB/s",
        f"{ratio('four', 'one'):.2f}x, at {shares['four']:.0%}",
        f"{CONTEXT / prefill_seconds['ours']:.0f} tokens/s, {prefill_ratio('fp32', 'ours'):.2f}x",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SHAPES), metavar="NAME")
    parser.add_argument("--quantize")
    arguments = parser.parse_args()
    print(hardware(torch.device("cpu")), end="\n\n")
    print("| Shape | One token | Against bf16 | Against fp32 | Bandwidth | Four nodes | Prefill, against fp32 |")
    print("|---" * 7 + "|")
    for shape_name in arguments.names:
        measure(shape_name, arguments.quantize)
