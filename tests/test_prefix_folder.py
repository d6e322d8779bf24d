"""Prefixes outlive the process, and a file that is not exactly right is a miss."""

import copy
import io
import os
import random
import re
import stat
import sys
from importlib import metadata

import peft
import pytest
import torch
from test_eagle3 import plain_head, target
from test_prefix_reuse import ask, kept, reused, text
from test_recent_families import family, recent
from tiny import TEXT, tiny_model

import hf_specprefill as sp
from hf_specprefill.drafters.heads.cached import CachedProposer
from hf_specprefill.engine.cache import folder as folder_module
from hf_specprefill.engine.cache.folder import PrefixFolder
from hf_specprefill.engine.engine import Engine

LOGITS = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def original():
    return tiny_model(max_position_embeddings=2048)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prefixes"


@pytest.fixture
def restarted(original, folder):
    """A model that shares nothing but the folder with the earlier ones."""
    return lambda model=original, drafter=None, **options: sp.enable(
        copy.deepcopy(model), drafter, prefix_dir=folder, **options
    )


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize(
    ("make", "options", "n_reused"),
    [
        (lambda: tiny_model(dtype=torch.bfloat16), {}, 699),
        (lambda: tiny_model("mistral", sliding_window=20, num_key_value_heads=1), {}, 699),
        (tiny_model, {"kv_format": "q8_0"}, 699),
        pytest.param(lambda: family("qwen3_5_text"), {}, 692, marks=recent),
    ],
    ids=["dense", "sliding", "8 bits", "hybrid"],
)
@pytest.mark.filterwarnings("ignore")
def test_a_restart_reads_next_to_nothing_and_gets_the_same_bits(restarted, make, options, n_reused):
    model, prompt, runs = make(), torch.tensor([[token % 200 + 1 for token in text(700)]]), []
    for _ in range(2):
        logits = (fresh := restarted(model, **options)).generate(prompt, **LOGITS | {"output_scores": False}).logits
        runs.append((logits, sp.last_stats(fresh).reused_tokens))
    assert [n for _, n in runs] == [0, n_reused] and all(map(torch.equal, runs[0][0], runs[1][0]))


def test_a_prompt_is_reused_up_to_the_token_at_which_it_differs(restarted):
    answer, _ = ask(restarted(), text(600))
    assert reused(restarted(), [*answer, 7]) == len(answer) - 2
    for length in (530, 512, 300, 20):
        assert reused(restarted(), text(length) + text(30, length)) == length - 1
    assert reused(model := restarted(), text(270)) == 269
    assert reused(model, text(600)) == 599  # from memory, and then from the folder


def test_a_heads_entries_are_stored_too(restarted, monkeypatch):
    model, prompt, lengths = target(), torch.tensor([[token % 90 + 1 for token in text(300)]]), []
    add = CachedProposer._add
    monkeypatch.setattr(CachedProposer, "_add", lambda *given: lengths.append((state := add(*given)).length) or state)
    for _ in range(2):
        (fresh := restarted(model, plain_head())).generate(prompt, max_new_tokens=2, tree_size=4)
    assert sp.last_stats(fresh).reused_tokens == 299 <= lengths[-1]


def test_another_model_or_setting_finds_nothing(original, restarted):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(original), config).eval().get_base_model()
    rescaled, edited, other_norm = copy.deepcopy(adapted), copy.deepcopy(original), copy.deepcopy(original)
    rescaled.model.layers[1].self_attn.q_proj.scaling["default"] = 3.0
    edited.lm_head.weight.data[5, 5] += 1
    other_norm.model.norm.variance_epsilon = 0.1
    for model in (original, adapted, rescaled, edited, other_norm):
        assert [reused(restarted(model), text(300)) for _ in range(2)] == [0, 299]
    assert reused(restarted(kernels=False), text(300)) == 0


def test_a_damaged_or_foreign_file_is_a_miss_and_is_written_again(restarted, folder):
    ask(restarted(), text(600, 1))
    (foreign,) = (path.read_bytes() for path in folder.glob("*.512.keys"))
    before, draw = set(folder.iterdir()), random.Random(0)
    ask(restarted(), text(600))
    (path,) = set(folder.glob("*.512.keys")) - before
    whole = path.read_bytes()
    flips = [bytearray(whole) for _ in range(4)]
    for flipped, place in zip(flips, (3, 120, draw.randrange(2000), len(whole) - 9), strict=True):
        flipped[place] ^= 1
    for content in (b"", whole[:-1], whole[:5000] + bytes(len(whole) - 5000), foreign, *flips):
        path.write_bytes(content)
        assert [reused(restarted(), text(600)) for _ in range(2)] == [255, 599]


def test_files_that_other_code_has_computed_are_replaced(restarted, monkeypatch):
    as_piece = folder_module.as_piece

    def shifted(*given):
        piece = as_piece(*given)
        return piece._replace(tensors={name: tensor + 1 for name, tensor in piece.tensors.items()})

    with monkeypatch.context() as patch:
        patch.setattr(folder_module, "as_piece", shifted)
        ask(restarted(), text(600))
    assert [reused(restarted(), text(600)) for _ in range(2)] == [0, 599]


@pytest.mark.parametrize("by_hook", [False, True], ids=["weight", "hook"])
def test_what_a_model_computed_during_a_passing_change_is_not_written(restarted, by_hook):
    model, hooks = restarted(), []
    mlp = model.model.layers[0].mlp

    def steer(ids, scores):
        if (step := ids.shape[1] - 300) in (1, 4) and not by_hook:
            mlp.down_proj.weight.mul_(64 if step == 1 else 1 / 64)
        elif step == 1:
            hooks.append(mlp.register_forward_hook(lambda module, inputs, output: 64 * output))
        elif step == 4:
            hooks.pop().remove()
        return scores

    answer = model.generate(torch.tensor([text(300)]), max_new_tokens=9, logits_processor=[steer])[0].tolist()
    assert reused(model, answer) == 255


def test_a_draft_model_whose_window_has_moved_files_its_text_under_the_right_names(restarted):
    drafter = sp.ModelDrafter(small := tiny_model(seed=1, max_position_embeddings=2048), depth=2, window=1200)
    (model := restarted(drafter=drafter)).generate(torch.tensor([text(1196)]), max_new_tokens=8, tree_size=3)
    (moved,) = (one.kept.token_keys for one in kept(model)._entries if one.kept.length < 700)
    assert reused(restarted(small), (moved & 0xFFFFFFFF).tolist()) == len(moved) - 1


def test_a_next_turn_reads_no_file_that_adds_nothing(restarted, monkeypatch):
    answer, _ = ask(model := restarted(), text(600))
    monkeypatch.setattr(PrefixFolder, "read", lambda *_: pytest.fail("a file was read"))
    assert reused(model, [*answer, 7]) == len(answer) - 2


def test_a_header_with_a_number_that_is_too_large_is_a_miss(restarted, folder):
    ask(restarted(), text(300))
    (path,) = folder.glob("*.3??.keys")
    path.write_bytes(re.sub(rb"(\d{12}), ", rb"\g<1>99", path.read_bytes(), count=1))
    assert reused(restarted(), text(300)) == 255


def test_a_package_that_runs_from_its_sources_keeps_prefixes(restarted, monkeypatch):
    def not_installed(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", not_installed)
    assert [reused(restarted(), text(300)) for _ in range(2)] == [0, 299]


def test_autocast_to_another_type_finds_nothing(restarted):
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            (model := restarted()).generate(torch.tensor([text(300)]), max_new_tokens=1)
        assert (sp.last_stats(model).fallback, sp.last_stats(model).reused_tokens) == (None, 0)


def test_a_prompt_is_saved_while_it_is_read(restarted, monkeypatch):
    """A killed process gets no chance to close anything."""
    run = Engine.run
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("hf_specprefill.engine.prefill.Prefill.close", lambda self: None)
        patch.setattr(Engine, "run", lambda engine, batch: run(engine, batch) if batch.positions[0] < 600 else 1 / 0)
        ask(restarted(), text(900), prefill_chunk_size=200)
    assert reused(restarted(), text(900)) == 511


def test_the_folder_is_private_and_bounded_and_loses_the_oldest_ends_first(restarted, folder, monkeypatch):
    ask(restarted(), text(1020))
    assert sys.platform == "win32" or {stat.S_IMODE(one.stat().st_mode) for one in (folder, *folder.iterdir())} == {
        0o700,
        0o600,
    }
    monkeypatch.setattr(folder_module, "MAX_BYTES", limit := int(1.6 * size_of(folder)))
    (folder / "notes.txt").touch()
    (abandoned := folder / f"{'0' * 32}-{'0' * 32}.256.keys.abc.tmp").write_bytes(bytes(1000))
    os.utime(abandoned, (0, 0))
    ask(restarted(), text(1020, 1))
    assert size_of(folder) <= limit and (folder / "notes.txt").exists() and not abandoned.exists()
    assert (reused(restarted(), text(1020, 1)), reused(restarted(), text(1020))) == (1019, 511)


def test_nothing_stays_of_a_private_call_or_after_a_reset(original, restarted, folder):
    ask(restarted(drafter=sp.SuffixDrafter(memory=0)), text(600))
    assert not size_of(folder)
    ask(model := restarted(drafter=(drafter := sp.SuffixDrafter())), text(600))
    sp.clear_cache(model)
    assert reused(model, text(600)) == 599
    drafter.reset()
    assert not size_of(folder)
    with pytest.raises(ValueError, match="no prefix_dir"):
        restarted(prefix_cache=0)


def test_a_folder_that_cannot_be_written_is_named_and_costs_no_answer(restarted, folder, caplog):
    model = restarted()
    folder.rmdir()
    folder.write_text("in the way")
    assert [reused(model, text(600)) for _ in range(2)] == [0, 599]
    assert caplog.text.count("could not be written") == 1 and folder.read_text() == "in the way"
    with pytest.raises(OSError, match="cannot keep prefixes in"):
        PrefixFolder(folder)


def test_a_chat_keeps_its_prefixes_beside_its_history_until_it_is_cleared(
    original, tokenizer, run, tmp_path, monkeypatch
):
    for part in (original, tokenizer):
        part.save_pretrained(tmp_path / "model")

    def chat(typed):
        monkeypatch.setattr(sys, "stdin", io.StringIO(f"{typed}\n"))
        return run("chat", tmp_path / "model", "--history", tmp_path / "chat.json", "--max-new-tokens", 2).err

    assert "reused" not in chat(TEXT * 10)
    assert "prompt tokens reused" in chat("Go on.") and size_of(tmp_path / "chat.json.prefixes")
    chat("/undo")
    assert not size_of(tmp_path / "chat.json.prefixes")
    chat("Go on.\n/clear")
    assert not size_of(tmp_path / "chat.json.prefixes")
    (tmp_path / "chat.json.prefixes").rmdir()
    (tmp_path / "chat.json.prefixes").write_text("in the way")
    assert "cannot keep prefixes" in chat("Go on.\n/undo")
