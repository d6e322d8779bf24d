"""Prompts are not read twice, and what is reused is never stale."""

import copy
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from parity import Scripted, stock
from test_families import LONGROPE, family
from tiny import TEXT, VOCAB, tiny_model
from transformers import DynamicCache, pipeline

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE
from hf_specprefill.engine import memory
from hf_specprefill.engine.cache import prefixes
from hf_specprefill.engine.cache.state import SequenceState
from hf_specprefill.engine.engine import Engine
from hf_specprefill.integration.install import attachment_of
from hf_specprefill.models.families import MODEL_TYPES

NEW = 6
TOKEN_BYTES = (
    2 * 2 * 2 * 12 * 4 + 8
)  # of the tiny model in fp32: layers, keys and values, heads, head_dim; and its code


def text(length, seed=0):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


def ask(model, prompt, **options):
    """The whole conversation after an answer, which must be stock's, and the tokens that were reused for it."""
    ids = torch.tensor([prompt])
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": NEW, **options}
    output = model.generate(**options)
    stats = sp.last_stats(model)
    assert stats.fallback is None
    assert stats.reused_tokens + stats.prefilled_tokens == stats.prompt_tokens
    assert output.equal(stock(model, **{name: value for name, value in options.items() if name != "assistant_model"}))
    return output[0].tolist(), stats.reused_tokens


def reused(model, prompt, **options):
    return ask(model, prompt, **options)[1]


def kept(model):
    return attachment_of(model).prefixes


def test_next_edited_and_regenerated_turns(model):
    first, count = ask(sp.enable(model), text(60))
    assert count == 0
    # The answer's last token has never been read, and the one before it is read again as a check.
    second, count = ask(model, first + text(10, 1))
    assert count == len(first) - 2
    assert reused(model, first + text(10, 1)) == len(first) + 9
    assert reused(model, first + text(10, 2)) == len(first) - 1
    assert reused(model, first[:20] + text(30, 3)) == 19
    assert reused(model, second + text(5, 4)) == len(second) - 2


def test_a_next_turn_takes_over_the_state_without_a_copy(model):
    first, _ = ask(sp.enable(model), text(300))
    (before,) = (entry.kept.layers[0] for entry in kept(model)._entries)
    ask(model, first + text(10, 1))
    (after,) = (entry.kept.layers[0] for entry in kept(model)._entries)
    assert after is before


@pytest.mark.parametrize("system", [10, 150], ids=["short system prompt", "long system prompt"])
def test_conversations_in_turn_lose_nothing_to_each_other(model, system):
    sp.enable(model)
    chats = [[*text(system), n] for n in (1, 2, 3)]
    for turn in range(4):
        for n, chat in enumerate(chats):
            chats[n], count = ask(model, chat + text(4, 10 * turn + n))
            assert count == (len(chat) - 2 if turn else system - 1 if n else 0)


def test_conversations_in_threads(model):
    ask(sp.enable(model), text(80))
    barrier = threading.Barrier(4)

    def converse(n):
        chat = [*text(80), n + 1]
        for turn in range(4):
            barrier.wait(60)
            before = len(chat)
            chat, count = ask(model, chat + text(3, 10 * turn + n))
            assert count >= before - 2

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(4)))


def test_a_call_that_is_still_running_shares_its_prompt(model):
    counts = []

    def meanwhile(ids, scores):
        if not counts:
            counts.append(reused(model, text(50) + text(5, 1)))
        return scores

    output = sp.enable(model).generate(torch.tensor([text(50)]), max_new_tokens=NEW, logits_processor=[meanwhile])
    assert output[0].tolist() == ask(model, text(50))[0]
    assert counts == [49]


def test_rows_share_their_start(model):
    rows = [[0] * (3 - n) + text(70) + [n + 1] * (n + 1) for n in range(3)] + [[0] * 34 + text(40, 5)]
    options = {
        "input_ids": torch.tensor(rows),
        "attention_mask": torch.tensor(rows).bool().long(),
        "max_new_tokens": NEW,
    }
    assert sp.enable(model).generate(**options).equal(stock(model, **options))
    assert sp.last_stats(model).reused_tokens == 2 * 69

    options = {
        "input_ids": torch.tensor([text(50, 1)]),
        "do_sample": True,
        "num_return_sequences": 4,
        "max_new_tokens": NEW,
    }
    expected = stock(model, **options)
    torch.manual_seed(0)
    assert model.generate(**options).equal(expected)
    assert sp.last_stats(model).prefilled_tokens == 50 + 3


def test_a_chat_through_a_pipeline(model_folder):
    pipe = pipeline("text-generation", model_folder, max_new_tokens=NEW, do_sample=False)
    pipe.tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant:"
    chats = [[{"role": "system", "content": TEXT * 2}, {"role": "user", "content": "fox"}]]
    for question in ("dog", "other"):
        chats.append([*pipe(chats[-1])[0]["generated_text"], {"role": "user", "content": question}])
    expected, previous = [pipe(chat) for chat in chats], 0
    assert sp.enable(pipe) is pipe
    for chat, answer in zip(chats, expected, strict=True):
        assert pipe(chat) == answer
        assert sp.last_stats(pipe).reused_tokens >= previous - 1
        previous = sp.last_stats(pipe).prompt_tokens
    sp.clear_cache(pipe)
    assert kept(pipe.model).nbytes == 0
    assert sp.disable(pipe) is pipe
    assert attachment_of(pipe.model) is None


@pytest.mark.parametrize("model_type", sorted(MODEL_TYPES))
def test_every_family_reuses(model_type):
    model = sp.enable(family(model_type), None)
    first, _ = ask(model, text(20), max_new_tokens=3)
    assert reused(model, first + text(4, 1), max_new_tokens=3) == len(first) - 2


@pytest.mark.parametrize("options", [{"kernels": False}, {}])
def test_a_state_from_inference_mode_is_reused_outside_it(model, options):
    with torch.inference_mode():
        first, _ = ask(sp.enable(model, **options), text(200))
    assert reused(model, first + text(4, 1)) == len(first) - 2
    assert reused(model, text(8) + text(100, 2)) == 7


def test_the_key_is_what_was_read_at_which_positions(model):
    ask(sp.enable(model), text(40))
    assert reused(model, text(40), position_ids=torch.tensor([[*range(25), *range(30, 45)]])) == 24


def test_a_callers_cache_is_filled_from_a_reused_prefix_and_never_kept(model):
    ask(sp.enable(model), text(40))
    ours, theirs = DynamicCache(config=model.config), DynamicCache(config=model.config)
    options = {"input_ids": torch.tensor([text(40) + text(5, 1)]), "max_new_tokens": NEW}
    output = model.generate(**options, **{CACHE: ours})
    assert sp.last_stats(model).reused_tokens == 39
    assert output.equal(stock(model, **options, **{CACHE: theirs}))
    torch.testing.assert_close(ours.layers[1].values, theirs.layers[1].values, atol=1e-4, rtol=1e-4)

    sp.clear_cache(model)
    model.generate(torch.cat([output, output[:, :3]], 1), max_new_tokens=NEW, **{CACHE: ours})
    assert (sp.last_stats(model).fallback, kept(model).nbytes) == (None, 0)


def test_an_interrupted_call_leaves_its_prompt(model):
    def interrupt(ids, scores):
        if ids.shape[1] > 42:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        sp.enable(model).generate(torch.tensor([text(40)]), max_new_tokens=NEW, logits_processor=[interrupt])
    assert all(entry.nbytes for entry in kept(model)._entries)
    assert reused(model, text(40)) == 39


def test_a_draft_model_reads_only_what_is_new(model, monkeypatch):
    drafter, read, run = sp.ModelDrafter(tiny_model(seed=1)), [], Engine.run
    first, _ = ask(sp.enable(model, drafter), text(100))
    monkeypatch.setattr(Engine, "run", lambda self, batch: read.append(batch) or run(self, batch))
    ask(model, first + text(5, 1))
    assert sum(batch.is_prefill for batch in read) > 1
    assert max(len(batch.tokens) for batch in read if batch.is_prefill) < 20


# ---- Stale state


def edit_one_embedding(model):
    model.get_input_embeddings().weight.data[text(40)[3], 7] += 1e-3


def merge_an_adapter(model):
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    assert peft.get_peft_model(model, config).merge_and_unload() is model


def scale_attention(model):
    model.model.layers[0].self_attn.scaling *= 2


def replace_a_weight(model):
    projection = model.model.layers[0].mlp.up_proj
    projection.weight = torch.nn.Parameter(projection.weight.detach() * 0.5)


CHANGES = {
    "in place": lambda model: model.model.layers[0].mlp.down_proj.weight.detach()[0, 1].add_(1e-6),
    "through .data": lambda model: model.model.layers[0].mlp.down_proj.weight.data.mul_(1.001),
    "one value through .data": lambda model: model.model.layers[0].mlp.down_proj.weight.data[1, 1].add_(0.01),
    "a norm through .data": lambda model: model.model.layers[1].input_layernorm.weight.data[5].add_(0.01),
    "one embedding": edit_one_embedding,
    "a new parameter": replace_a_weight,
    "load_state_dict": lambda model: model.load_state_dict(tiny_model(seed=1).state_dict()),
    "a merged adapter": merge_an_adapter,
    "the dtype and back": lambda model: model.bfloat16().float(),
    "rotary frequencies": lambda model: model.model.rotary_emb.inv_freq.data.mul_(0.5),
    "an attribute": scale_attention,
    "a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.GELU()),
    "a class": lambda model: setattr(model.model.layers[0].mlp.act_fn, "__class__", torch.nn.Tanh),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_reads_afresh_and_then_reuses_again(model, change):
    ask(sp.enable(model), text(40))
    assert reused(model, text(40)) == 39
    CHANGES[change](model)
    assert reused(model, text(40)) == 0
    assert reused(model, text(40)) == 39


def test_patched_code_reads_afresh(model, monkeypatch):
    ask(sp.enable(model), text(40))
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", lambda x: x.flip(-1))
    assert reused(model, text(40)) == 0
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x)
    assert reused(model, text(40)) == 0


def test_an_edit_to_any_expert_or_position_reads_afresh():
    model = sp.enable(tiny_model("mixtral", num_local_experts=16))
    ask(model, text(40))
    for expert in model.model.layers[1].mlp.experts.down_proj.data:  # no key depends on the last layer's experts
        expert.mul_(1.01)
        assert reused(model, text(40), max_new_tokens=1) == 0
    model = sp.enable(tiny_model("gpt2"))
    ask(model, text(40))
    model.transformer.wpe.weight.data[3, 7] += 1e-6
    assert reused(model, text(40)) == 0


def test_an_embedding_that_only_the_answer_used(model):
    first, _ = ask(sp.enable(model), text(10))
    token = next(token for token in first[10:-2] if token not in first[:10])
    model.get_input_embeddings().weight.data[token, 7] += 1e-6
    assert reused(model, first) == 0


def test_adapters_that_are_switched_scaled_or_disabled_read_afresh(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False)
    adapted = sp.enable(peft.get_peft_model(model, config).eval())
    adapted.add_adapter("second", config)
    layer = model.model.layers[0].self_attn.k_proj
    for change in (
        adapted.eval,
        lambda: adapted.set_adapter("second"),
        lambda: layer.scale_layer(2),
        adapted.merge_adapter,
    ):
        change()
        assert [reused(model, text(40)) for _ in range(2)] == [0, 39]
    with adapted.disable_adapter():
        assert reused(model, text(40)) == 0


@pytest.mark.parametrize("how", ["hook", "forward"])
def test_the_users_own_code_sees_every_token(model, how):
    ask(sp.enable(model), text(40))
    mlp, seen = model.model.layers[0].mlp, []
    if how == "hook":
        mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    else:
        mlp.forward = lambda x: seen.append(x.shape[1]) or type(mlp).forward(mlp, x)
    for _ in range(2):
        model.generate(torch.tensor([text(40)]), max_new_tokens=1)
    assert seen == [40, 40]


def test_an_edit_to_an_embedding_under_an_adapter(model):
    sp.enable(peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens"])).eval())
    assert [reused(model, text(40)) for _ in range(2)] == [0, 39]
    model.get_input_embeddings().weight.data[max(text(40)), 7] += 1e-6
    assert reused(model, text(40)) == 0


@pytest.mark.parametrize("model_type", ["llama", "gemma"])
@pytest.mark.parametrize("place", ["model.layers.0", "model.norm", "lm_head"])
def test_a_hook_that_a_processor_switches_on_and_off(model_type, place):
    model, hooks = tiny_model(model_type), []

    def steer(ids, scores):
        if ids.shape[1] == 42:
            hooks.append(model.get_submodule(place).register_forward_hook(lambda _, inputs, out: -out))
        elif ids.shape[1] == 44:
            hooks.pop().remove()
        return scores

    steered, _ = ask(sp.enable(model, None), text(40), logits_processor=[steer])
    assert kept(model).nbytes == 0
    assert steered != ask(model, text(40))[0]


@pytest.mark.parametrize("place", ["model.layers.1", "model.layers.1.input_layernorm"])
def test_a_hook_of_the_users_through_accelerate(model, place):
    class Negating(ModelHook):
        def post_forward(self, module, output):
            return -output

    before, _ = ask(sp.enable(model), text(40))
    add_hook_to_module(model.get_submodule(place), Negating())
    assert [reused(model, text(40)) for _ in range(2)] == [0, 0]
    assert ask(model, text(40))[0] != before
    assert kept(model).nbytes == 0


def test_autocast_reads_afresh(model):
    ask(sp.enable(model, kernels=False), text(40))
    with torch.autocast("cpu", torch.float16):
        model.generate(torch.tensor([text(40)]), max_new_tokens=1)
    assert (sp.last_stats(model).fallback, sp.last_stats(model).reused_tokens) == (None, 0)


def test_each_rotary_regime_has_its_own_prefixes():
    model = sp.enable(tiny_model("phi3", **LONGROPE))
    assert [reused(model, text(length)) for length in (9, 30, 9, 31)] == [0, 0, 8, 29]


# ---- Between users, and the bound


@pytest.mark.parametrize("which", ["default", "a part of it", "a call's", "loaded and unused"])
def test_resetting_a_drafter_forgets_the_prefixes(model, which):
    default, other = sp.load_drafter(model), sp.SuffixDrafter()
    sp.enable(model, default)
    unused = sp.load_drafter(model)
    ask(model, text(40), assistant_model=other if which == "a call's" else False)
    {"default": default, "a part of it": default.drafters[0], "a call's": other, "loaded and unused": unused}[
        which
    ].reset()
    assert kept(model).nbytes == 0
    assert reused(model, text(40)) == 0


@pytest.mark.parametrize("at", [40, 42])
def test_a_call_that_runs_through_a_reset_leaves_nothing(model, at):
    sp.enable(model, drafter := sp.load_drafter(model, sp.ModelDrafter(tiny_model(seed=1))))
    reset = [lambda ids, scores: (ids.shape[1] == at and drafter.reset()) or scores]
    model.generate(torch.tensor([text(40)]), max_new_tokens=NEW, logits_processor=reset)
    assert kept(model).nbytes == 0
    assert reused(model, text(40)) == 0


@pytest.mark.parametrize("limit", ["auto", 10**8])
def test_a_drafter_without_memory_neither_reads_nor_leaves_a_prefix(model, limit):
    private = sp.load_drafter(model, sp.ModelDrafter(tiny_model(seed=1)), memory=0)
    ask(sp.enable(model, prefix_cache=limit), text(40))
    before = kept(model).nbytes
    assert reused(model, text(40) + text(20, 1), assistant_model=private) == 0
    assert kept(model).nbytes == before > 0
    sp.enable(model, private, prefix_cache=limit)
    assert [reused(model, text(40), assistant_model=given) for given in (None, False, False)] == [0, 0, 0]


def test_nothing_is_kept_unless_the_model_is_enabled_with_a_prefix_cache(model):
    drafter = sp.load_drafter(model)
    assert [reused(model, text(40), assistant_model=drafter) for _ in range(2)] == [0, 0]
    sp.enable(model, prefix_cache=0)
    assert [reused(model, text(40)) for _ in range(2)] == [0, 0]
    for limit in (-1, 1.5, "all", True, None):
        with pytest.raises(ValueError, match="prefix_cache must be"):
            sp.enable(model, prefix_cache=limit)


@pytest.mark.parametrize("how", ["clear_cache", "disable", "del"])
def test_the_prefixes_are_freed_at_once(how):
    model = tiny_model()
    ask(sp.enable(model, drafter := sp.load_drafter(model)), text(40))
    buffer = weakref.ref(kept(model)._entries[0].kept.layers[0].tensors[0])
    gc.disable()
    try:
        assert buffer() is not None
        if how == "del":
            del model
        else:
            getattr(sp, how)(model)
        assert buffer() is None
    finally:
        gc.enable()
    drafter.reset()


def test_the_engine_holds_no_weights_that_the_model_has_let_go(model):
    ask(sp.enable(model), text(40))
    storages = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    assert all(storage() is not None for storage in storages)
    model.half()
    assert all(storage() is None for storage in storages)


def test_the_oldest_prefix_goes_first_and_a_long_one_is_cut_to_fit(model):
    sp.enable(model, prefix_cache=100 * TOKEN_BYTES)
    assert [reused(model, text(40, seed)) for seed in (1, 2, 1, 3, 1, 2)] == [0, 0, 39, 0, 39, 0]
    assert [reused(model, text(150)) for _ in range(2)] == [0, 99]
    assert kept(model).nbytes == 100 * TOKEN_BYTES


def test_a_large_batch_of_short_texts_does_not_push_out_a_chat(model):
    ask(sp.enable(model), text(100))
    model.generate(torch.tensor([text(3, seed) for seed in range(1, 300)]), max_new_tokens=1)
    assert len(kept(model)._entries) == prefixes._MAX_ENTRIES
    assert reused(model, text(100)) == 99


def test_an_interruption_while_a_state_grows_leaves_nothing_outside_the_bound(model, monkeypatch):
    first, _ = ask(sp.enable(model), text(100))
    state = kept(model)._entries[0].state

    def interrupt(self, length):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SequenceState, "reserve", interrupt)
        model.generate(torch.tensor([first]), max_new_tokens=NEW)
    gc.collect()
    assert state() is None


def test_auto_takes_a_share_of_free_memory_and_gives_it_back(model, monkeypatch):
    others = [0]
    monkeypatch.setattr(prefixes, "free_bytes", lambda _: 1000 * TOKEN_BYTES - others[0] - kept(model).nbytes)
    sp.enable(model)
    for seed in range(12):
        ask(model, text(40, seed), max_new_tokens=1)
    assert 200 * TOKEN_BYTES < kept(model).nbytes <= 250 * TOKEN_BYTES
    others[0] = 700 * TOKEN_BYTES
    with pytest.warns(UserWarning, match="num_beams"):  # a call that keeps nothing gives memory back too
        model.generate(torch.tensor([text(5)]), max_new_tokens=1, num_beams=2)
    assert 0 < kept(model).nbytes <= 75 * TOKEN_BYTES


@pytest.mark.parametrize(
    ("files", "statistic"), zip(memory._CONTAINER_FILES, ["inactive_file", "total_inactive_file"], strict=True)
)
def test_free_memory_ends_at_a_containers_limit(tmp_path, monkeypatch, files, statistic):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    limit, used = (tmp_path / name for name in files)
    limit.parent.mkdir(exist_ok=True)
    used.write_text("7000\n")
    used.with_name("memory.stat").write_text(f"anon 5000\n{statistic} 1000\n")
    limit.write_text("10000\n")
    assert memory.free_bytes(torch.device("cpu")) == 4000
    limit.write_text("max\n")
    assert memory.free_bytes(torch.device("cpu")) > 10**6


def test_running_out_of_device_memory_frees_the_prefixes_and_tries_again(model, monkeypatch):
    ask(sp.enable(model), text(40))
    run = Engine.run

    def short_of_memory(self, batch):
        if kept(model).nbytes:
            raise torch.OutOfMemoryError
        return run(self, batch)

    monkeypatch.setattr(Engine, "run", short_of_memory)
    assert reused(model, text(40, 1)) == 0


# ---- Random sequences of calls, edits and changes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(3))
def test_reuse_changes_no_bit(dtype, seed):
    rng = random.Random(seed)
    plain = sp.enable(family(["llama", "qwen3", "mistral"][seed], dtype=dtype), None, prefix_cache=0)
    model = sp.enable(copy.deepcopy(plain), prefix_cache=rng.choice(["auto", 400 * TOKEN_BYTES]))
    chats, total_reused, calls_with_reuse, accepted = [text(rng.randint(20, 150))], 0, 0, 0

    def next_prompt():
        chat = rng.choice(chats[-6:])[:200]
        start = chat if rng.random() < 0.6 else chat[: rng.randint(1, len(chat))]
        return start + text(rng.choice([0, 1, 5, 20]), rng.random())

    for _ in range(30):
        if rng.random() < 0.15:
            index, factor = rng.randrange(len([*model.parameters()])), rng.uniform(0.7, 0.9)
            place = slice(None) if rng.random() < 0.5 else rng.choice(chats[0]) % 12
            for one in (model, plain):
                [*one.parameters()][index].data[place] *= factor
        prompts = [next_prompt() for _ in range(rng.choice([1, 1, 3]))]
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        options = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": rng.randint(1, 10)}
        options |= rng.choice(
            [{}, {"do_sample": True}, {"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 64}]
        )
        options |= {"return_dict_in_generate": True, "output_logits": rng.random() < 0.7}
        torch.manual_seed(0)
        expected = plain.generate(**options)
        torch.manual_seed(0)
        actual = model.generate(**options, assistant_model=Scripted(expected.sequences, width), tree_size=6)
        assert actual.sequences.equal(expected.sequences)
        assert all(map(torch.equal, actual.logits or (), expected.logits or ()))
        stats = sp.last_stats(model)
        assert stats.backend.startswith("cpu-")
        assert sp.last_stats(plain).reused_tokens == 0
        total_reused, accepted = total_reused + stats.reused_tokens, accepted + stats.accepted
        calls_with_reuse += stats.reused_tokens > 0
        chats.append(actual.sequences[-1, width - len(prompts[-1]) :].tolist())
    assert calls_with_reuse >= 20
    assert total_reused > 500
    assert accepted > 30
