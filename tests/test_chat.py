"""`hf-specprefill chat`."""

import json
import re
import signal

import pytest
from parity import stock
from tiny import TEXT, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_specprefill.cli import conversation
from hf_specprefill.engine.chunks import ChunkSizes
from hf_specprefill.engine.engine import Engine

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"  # noqa: E501


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("chat"), tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    for part in (tiny_model(max_position_embeddings=400), tokenizer):
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def chat(run, folder, tmp_path, monkeypatch):
    """Types the lines at a terminal, and returns the output and the saved messages. An exception is raised there."""

    def chat(*lines, options=(), is_terminal=True, code=0):
        typed = iter([*lines, EOFError])

        def read(prompt):
            if isinstance(line := next(typed), str):
                return line
            raise line

        monkeypatch.setattr("builtins.input", read)
        monkeypatch.setattr("sys.stdin.isatty", lambda: is_terminal)
        output = run("chat", folder, "--history", tmp_path / "chat.json", "--max-new-tokens", 12, *options, code=code)
        return output, None if code else json.loads((tmp_path / "chat.json").read_text())["messages"]

    return chat


def assert_answers_are_stock(folder, messages):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert answers
    for index in answers:
        inputs = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, return_tensors="pt")
        tokens = stock(model, **inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
        assert messages[index]["content"] == tokenizer.decode(tokens, skip_special_tokens=True)


def asked(messages):
    return [message["content"] for message in messages if message["role"] != "assistant"]


def test_a_conversation_about_a_file_is_saved_and_continued(chat, folder, tmp_path):
    (tmp_path / "notes.txt").write_text(TEXT, encoding="utf-16")
    options = ["--file", tmp_path / "notes.txt", "--system", "Be brief."]
    output, messages = chat("Which fox?", "", "And\\", "the dog?", "/stats", options=options)
    assert asked(messages) == ["Be brief.", f"{TEXT}\n\nWhich fox?", "And\nthe dog?"]
    assert output.out == "".join(f"{message['content']}\n" for message in messages[2::2])
    assert re.search(r"tokens per pass \(cpu-\w+\), \d\d+ prompt tokens reused\nPrompt: ", output.err)
    output, longer = chat("Why?", "/exit", "Never asked")
    assert "Continuing a conversation of 4 messages" in output.err
    assert (longer[:5], asked(longer[5:])) == (messages, ["Why?"])
    assert_answers_are_stock(folder, longer)


def test_commands(chat, folder, tmp_path):
    (tmp_path / "a b.txt").write_text("A note.")
    lines = ["/undo", "One", "/clear", "Two", "Three", "/undo", "/hlep", f"/file '{tmp_path}/a b.txt'", "/etc is what?"]
    output, messages = chat(*lines, "/file absent.txt", "\ud800", KeyboardInterrupt, options=["--system", "Be brief."])
    assert asked(messages) == ["Be brief.", "Two", "A note.\n\n/etc is what?"]
    for note in ("nothing to take back", "/undo  ", "absent.txt", "not valid Unicode", "To leave"):
        assert note in output.err
    assert_answers_are_stock(folder, messages)


def test_ctrl_c_stops_an_answer_and_not_the_program(chat, folder, monkeypatch):
    put, before = conversation._Printer.put, signal.getsignal(signal.SIGINT)

    def interrupt_once(self, value):
        put(self, value)
        if len(self.tokens) == 4:
            monkeypatch.setattr(conversation._Printer, "put", put)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(conversation._Printer, "put", interrupt_once)
    output, messages = chat(TEXT, "Go on", "/stats")
    assert "Stopped.\n12 tokens" in output.err
    assert "prompt tokens reused" in output.err
    assert output.out == f"{messages[1]['content']}\n{messages[3]['content']}\n"
    assert signal.getsignal(signal.SIGINT) is before
    _, whole = chat("/clear", TEXT)
    assert whole[1]["content"].startswith(messages[1]["content"].rstrip("\N{REPLACEMENT CHARACTER}"))
    assert 0 < len(messages[1]["content"]) < len(whole[1]["content"])


def test_ctrl_c_while_the_prompt_is_read_keeps_the_file_for_the_next_message(chat, folder, tmp_path, monkeypatch):
    run_pass, interrupted = Engine.run, []

    def interrupt_once(self, batch):
        if batch.is_prefill and batch.segments[0].past == 32 and not interrupted:
            interrupted.append(len(batch.tokens))
            signal.raise_signal(signal.SIGINT)
        return run_pass(self, batch)

    monkeypatch.setattr(Engine, "run", interrupt_once)
    monkeypatch.setattr(ChunkSizes, "size", lambda self, past, n_unread, seconds: (min(n_unread, 16), seconds))
    (tmp_path / "notes.txt").write_text(TEXT)
    output, messages = chat("One", "Two", options=["--file", tmp_path / "notes.txt"])
    assert interrupted == [16]
    assert "Stopped before the answer began" in output.err
    assert "31 prompt tokens reused" in output.err
    assert asked(messages) == [f"{TEXT}\n\nTwo"]
    assert_answers_are_stock(folder, messages)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_command_shows_on_a_terminal_how_much_it_has_read(chat, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(ChunkSizes, "size", lambda self, past, n_unread, seconds: (min(n_unread, 16), seconds))
    monkeypatch.setattr("hf_specprefill.progress._DELAY", 0)
    monkeypatch.setattr("hf_specprefill.progress.ReadingBar.is_always_shown", False)  # so that it is put back
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    assert ("Reading the prompt" in chat(TEXT)[0].err) == is_terminal


def test_a_conversation_beyond_the_window_is_compressed_with_a_notice_and_saved_whole(chat, folder, tmp_path):
    (tmp_path / "long.txt").write_text(document := "".join(f"{n}: {TEXT}.\n\n" for n in range(30)))
    output, messages = chat(
        "Which fox?", "Which dog?", "/stats", options=["--file", tmp_path / "long.txt", "--scorer", folder]
    )
    assert output.err.count("the model will not see all of it") == 1
    assert "cut by compression" in output.err
    assert asked(messages) == [f"{document}\n\nWhich fox?", "Which dog?"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("My diary", "not valid JSON"),
        ('[{"role": "user", "content": "Hi"}]', "not in the hf_specprefill.chat format"),
        ('{"format": "hf_specprefill.chat", "format_version": 2, "messages": []}', "upgrade"),
        ('{"format": "hf_specprefill.chat", "format_version": 1, "messages": [5]}', "needs a role"),
    ],
)
def test_another_file_is_not_overwritten(chat, tmp_path, content, cause):
    (tmp_path / "chat.json").write_text(content)
    assert cause in chat("Hello", code=1)[0].err
    assert (tmp_path / "chat.json").read_text() == content


def test_an_error_ends_a_chat_that_is_read_from_a_pipe(chat):
    assert "absent.txt" in chat("/file absent.txt", "Hello", is_terminal=False, code=1)[0].err
