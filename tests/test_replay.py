"""`hf-specprefill bench replay`."""

import json

import pytest
import torch
from tiny import TEXT, tiny_model, tiny_tokenizer

from hf_specprefill.evaluation import machine, replay_setups

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}a:"
CHATS = [
    [TEXT, "the quick fox", "the lazy dog", "another dog", "jumps over the fox"],
    [TEXT, "brown dog", "watches the other", "and thinks", "over the dog"],
]
ROLES = ["system", "user", "assistant", "tool", "assistant"]


def shared(first, second):
    return max(n for n in range(min(len(first), len(second)) + 1) if first[:n] == second[:n])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A command, and the prompt and stock's answer for each turn. The end token is one that the model likes."""
    folder, tokenizer = tmp_path_factory.mktemp("replay"), tiny_tokenizer()
    model, tokenizer.chat_template = tiny_model(), TEMPLATE
    chats = [[{"role": role, "content": text} for role, text in zip(ROLES, chat, strict=True)] for chat in CHATS]
    turns = []
    for chat, index in [(chat, index) for chat in chats for index in (2, 4)]:
        ids = torch.tensor([tokenizer.encode(tokenizer.apply_chat_template(chat[:index], tokenize=False))])
        if not turns:
            model.generation_config.eos_token_id = int(model(ids).logits[0, -1].argmax())
        count = len(tokenizer.encode(chat[index]["content"]))
        answer = model.generate(ids, min_new_tokens=count, max_new_tokens=count)[0, ids.shape[1] :]
        turns.append((ids[0].tolist(), answer.tolist()))
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return ["bench", "replay", folder, folder / "chats.jsonl"], turns


def unseen(turns):
    texts = [prompt + answer for prompt, answer in turns]
    return [len(p) - max((shared(p, text) for text in texts[:n]), default=0) for n, (p, _) in enumerate(turns)]


def column(report, setup, name):
    return [run[name] for run in report["runs"][setup]]


def test_reuse_reads_only_unseen_tokens_and_changes_no_answer(run, recorded, tmp_path):
    command, turns = recorded
    text = run(*command, "--setups", "ours,ours-no-reuse", "--json", tmp_path / "out.json").out
    report = json.loads((tmp_path / "out.json").read_text())
    for setup in ("ours", "ours-no-reuse"):
        assert column(report, setup, "tokens") == [answer for _, answer in turns]
        assert column(report, setup, "fallback") == [None] * 4
    assert column(report, "ours-no-reuse", "prefilled_tokens") == [len(prompt) for prompt, _ in turns]
    # The check of a reused prefix may read its last token again.
    for prefilled, least in zip(column(report, "ours", "prefilled_tokens"), unseen(turns), strict=True):
        assert least <= prefilled <= least + 1
    assert "4 of 4 answers have the same tokens" in text


@pytest.mark.parametrize("setups", ["stock,stock-fp32", "llama.cpp,llama.cpp-lookup"])
def test_the_rivals_keep_their_caches(run, recorded, setups):
    if "llama" in setups:
        pytest.importorskip("llama_cpp")
    command, turns = recorded
    report = json.loads(run(*command, "--setups", setups, "--json", "-").out)
    for setup in setups.split(","):
        assert column(report, setup, "tokens") == [answer for _, answer in turns]
        assert column(report, setup, "prefilled_tokens") == column(report, setup, "unseen_tokens") == unseen(turns)
        figures = report["summary"][setup]
        assert figures["prompt_tokens"] == sum(len(prompt) for prompt, _ in turns) > 2 * figures["unseen_tokens"]
        assert (figures["turns"], figures["prefilled_per_unseen"]) == (4, 1)


def test_an_interrupted_replay_resumes(run, recorded, tmp_path, monkeypatch):
    command, turns = recorded
    command, path = [*command, "--setups", "stock", "--json", tmp_path / "out.json"], tmp_path / "out.json"
    answered, answer = [], replay_setups._Stock.answer

    def interrupt_the_second(setup, turn):
        answered.append(turn)
        if len(answered) == 2:
            raise KeyboardInterrupt
        return answer(setup, turn)

    monkeypatch.setattr(replay_setups._Stock, "answer", interrupt_the_second)
    run(*command, "--conversations", 1, code=130)
    (first,) = json.loads(path.read_text())["runs"]["stock"]
    assert "stock was interrupted and resumed" in run(*command).out
    report = json.loads(path.read_text())
    assert report["runs"]["stock"][0] == first
    assert column(report, "stock", "tokens") == [answer for _, answer in turns]
    assert column(report, "stock", "prefilled_tokens") == unseen(turns)
    run(*command)
    assert "differs in its dtype" in run(*command, "--dtype", "bfloat16", code=1).err
    assert "differs in its conversations" in run(*command, "--conversations", 1, code=1).err
    assert (len(answered), json.loads(path.read_text())) == (5, report)


def test_a_replay_is_not_resumed_on_another_generation_of_a_processor(run, recorded, tmp_path, monkeypatch):
    command = [*recorded[0], "--setups", "stock", "--conversations", 1, "--json", tmp_path / "out.json"]
    monkeypatch.setattr(machine, "_CPU_INFO", info := tmp_path / "cpuinfo")
    info.write_text("cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC\n")
    assert "AMD EPYC (cpu family 25, model 1, " in run(*command).out
    info.write_text("cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD EPYC\n")
    assert "differs in its hardware" in run(*command, code=1).err


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('{"prompt": "a"}', [], "chats.jsonl:1: expected an object"),
        ('{"messages": [{"role": "user", "content": "a"}]}', [], "no assistant message"),
        (json.dumps({"messages": [{"role": role, "content": TEXT * 9} for role in ROLES]}), [], "context of 256"),
        ("", ["--setups", "kernels"], "not 'kernels'"),
    ],
    ids=["no messages", "no answer", "too long", "set-up"],
)
def test_bad_replays(run, recorded, tmp_path, content, options, message):
    (path := tmp_path / "chats.jsonl").write_text(content)
    assert message in run(*recorded[0][:3], path, *options, code=1).err


def test_turns_beyond_the_context_are_left_out_and_counted(run, recorded, tmp_path):
    texts = [*CHATS[0][:3], TEXT * 9, "an answer"]
    messages = [{"role": role, "content": text} for role, text in zip(ROLES, texts, strict=True)]
    (path := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    report = json.loads(run(*recorded[0][:3], path, "--setups", "stock", "--json", "-").out)
    assert (report["turns"], report["turns_too_long"]) == (1, 1)
    assert column(report, "stock", "tokens") == [recorded[1][0][1]]


def test_another_file_is_not_overwritten(run, recorded, tmp_path):
    (path := tmp_path / "out.json").write_text('{"mine": 1}')
    assert "not in the hf_specprefill.replay format" in run(*recorded[0], "--json", path, code=1).err
    assert path.read_text() == '{"mine": 1}'
